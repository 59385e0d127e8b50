"""Says which run of a comparison is faster, by how much, and why."""

from collections.abc import Sequence

from ..diagnose.baseline import SCALES_WELL
from ..diagnose.catalogue import rule_of
from ..records import wording
from .comparison import REPEATED, ComparedRun
from .differences import Difference
from .run_names import RunName
from .workload import NOISE

KINDS = {
    "weak": " with the same batch per rank (weak scaling)",
    "strong": " with the same global batch (strong scaling)",
    "mixed": " with another batch per rank and another global batch",
    "unknown": "",
}
# A finding is the cause of a loss if it accounts for this share of it.
EXPLAINS = 1 / 3


def verdict(
    runs: Sequence[ComparedRun],
    names: Sequence[RunName],
    reference: int,
    chosen: Sequence[int],
    alike: bool,
    differences: Sequence[Difference],
) -> tuple[str, tuple[int, int] | None]:
    """The verdict on the `chosen` runs, and the two runs that its first sentence compares.

    `alike` says that those runs did the same kind of work as the reference.
    """
    if not chosen:
        return f"No scaling was measured: there is only {names[reference].subject()}.", None
    if all(runs[at].scaling == "same size" for at in chosen):
        slow, *_, fast = sorted([reference, *chosen], key=lambda at: runs[at].speedup)
        differing = [row.setting for row in differences if row.values[slow] != row.values[fast]]
        text = _same_size(runs[slow], runs[fast], names[slow], names[fast], differing, alike)
        return text if alike else f"Not like for like: {text}", (slow, fast)
    sentences, spoken = [], []
    for kind in KINDS:
        if of_kind := [at for at in chosen if runs[at].scaling == kind]:
            spoken.append(at := max(of_kind, key=lambda at: (runs[at].world_size, -runs[at].speedup)))
            sentences.append(_scaling(runs[at], runs[reference], names[at], names[reference], alike))
    fastest = max(chosen, key=lambda at: runs[at].speedup)
    if runs[fastest].speedup > max(1, *(runs[at].speedup for at in spoken)) * (1 + NOISE):
        sentences.append(f"The fastest is {names[fastest].subject()}, at {runs[fastest].speedup:.2f} times.")
    return " ".join(sentences), (reference, spoken[0])


def cause(slow: ComparedRun, fast: ComparedRun) -> tuple[str, str] | None:
    """The part in which `slow` loses most against `fast`, and why. It is None where little is lost."""
    lost = 1 - slow.efficiency / max(fast.efficiency, 1e-9)
    if lost < NOISE:
        return None
    part = max(slow.loss, key=lambda part: slow.loss[part] - (1 - lost) * fast.loss[part])
    before = {finding.rule: finding.cost or 0 for finding in reversed(fast.findings)}
    new = [
        finding
        for finding in slow.findings
        if finding.severity != "info" and finding.explained_by is None and rule_of(finding).names_a_cause
        if (finding.cost or 0) - (1 - lost) * before.get(finding.rule, 0) >= EXPLAINS * lost
    ]
    if not (found := max(new, key=lambda finding: finding.cost or 0, default=None)):
        return part, _in_phase(part, slow, fast)
    part, ranks = (
        found.phase if found.phase and found.phase in slow.loss else part,
        wording.ranks(found.ranks),
    )
    brief = rule_of(found).in_brief
    why = brief.format(ranks=ranks, are=wording.agree(found.ranks, "is", "are"), phase=part)
    on_ranks = f" on {ranks}" if found.ranks and "{ranks}" not in brief else ""
    return part, f"{why or _in_phase(part, slow, fast)} ({found.rule}{on_ranks})"


def _in_phase(part: str, slow: ComparedRun, fast: ComparedRun) -> str:
    if part == REPEATED:
        return "ranks or workers train on the same samples"
    ms, before_ms = slow.phases_ms.get(part) or 0.0, fast.phases_ms.get(part)
    doing = {"comm": "communication", "wait": "waiting for other ranks", "data": "loading data"}.get(
        part, part
    )
    text = f"{doing} takes {wording.milliseconds(ms)} a step"
    if before_ms:
        text += f", against {wording.milliseconds(before_ms)}"
        if fast.batch_size and slow.batch_size and fast.batch_size != slow.batch_size:
            text += f" for a batch of {fast.batch_size:g}"
    return text


def _why(slow: ComparedRun, fast: ComparedRun, whose: str = "The") -> str:
    if not (found := cause(slow, fast)):
        return ""
    part, why = found
    if why.startswith(f"{part} takes"):
        why = f"it{why.removeprefix(part)}"
    return f" {whose} largest loss is in {part}: {why}."


def _same_size(
    slow: ComparedRun,
    fast: ComparedRun,
    slower: RunName,
    faster: RunName,
    differing: list[str],
    opening: bool,
) -> str:
    ratio = fast.speedup / max(slow.speedup, 1e-6)
    if ratio < 1 + NOISE:
        return f"{'The' if opening else 'the'} runs are equally fast, within {wording.percent(NOISE)}."
    text = f"{faster.subject(opening)} is {ratio:.2f} times as fast as {slower.subject()}."
    text += _why(slow, fast, "The slower run's")
    if (
        slow.padding is not None
        and fast.padding is not None
        and 1 - fast.padding > (1 + NOISE) * (1 - slow.padding)
    ):
        text += (
            f" Its batches are {wording.percent(slow.padding)} padding, against "
            f"{wording.percent(fast.padding)}."
        )
    return text + (f" They differ in {wording.listed(differing)}." if differing else "")


def _scaling(run: ComparedRun, base: ComparedRun, name: RunName, base_name: RunName, same_job: bool) -> str:
    opening = "Scales well" if run.efficiency >= SCALES_WELL else "Scales poorly"
    is_slower = run.speedup < 1 - NOISE
    if run.speedup < 1 + NOISE and run.efficiency < SCALES_WELL:
        opening = "More ranks are slower" if is_slower else "More ranks are no faster"
    opening = opening + KINDS[run.scaling] if same_job else "Not like for like"
    if name.is_size and base_name.is_size:
        who, whom = f"{run.world_size:,} ranks {'take' if is_slower else 'are'}", f"{base.world_size:,}"
    else:
        who, whom = f"{_sized(name, run)} {'takes' if is_slower else 'is'}", _sized(base_name, base)
    pace = (
        f"{1 / max(run.speedup, 1e-6):.2f} times as long" if is_slower else f"{run.speedup:.2f} times as fast"
    )
    return (
        f"{opening}: {who} {pace} as {whom}, an efficiency of {wording.percent(run.efficiency)}."
        f"{_why(run, base)}"
    )


def _sized(name: RunName, run: ComparedRun) -> str:
    return name.subject() + ("" if name.ranks else f" on {wording.count(run.world_size, 'rank')}")

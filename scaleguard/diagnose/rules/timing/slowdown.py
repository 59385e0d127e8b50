"""Reports a job that became lastingly slower while it ran, at one step or steadily."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from ....analyse.run import Run
from ....records import wording
from ....records.phases import CALLBACKS, PHASES
from ...chance import is_computing, slower_cores_ms
from ...code import Functions, functions_beside_the_past, functions_in, is_on_device
from ...model.claims import Label, Loss, Symptom
from ...model.past import Rise, rises
from ...rule import Rule, culprits, where


class Slowdown(Rule):
    name = "slowdown"
    names_a_cause = False
    detects = (
        "Steps became at least a quarter slower and stayed so, either from one step on or by a steady creep. "
        "It gives the step or the slope, the ranks, the phase and, for a callback or logger, its name. "
        "Validation and checkpoints are left out, and so is a change that larger inputs account for. "
        "One that has passed is information, if it cost a tenth of the run."
    )
    matters = "A mean over the run hides it, and the way that it came about is the best clue to its cause."
    fix = (
        "After a jump, find what changed at that step on those machines: another job, heat, memory, or "
        "storage. For a creep, find what grows on every step: a list, a graph, or hooks."
    )
    false_alarms = (
        "Planned changes, such as unfreezing layers. Where everything in a CPU job slows alike, or forward "
        "and backward slow alike to at most twice their time, as on a shared machine, the first 3 s that "
        "it loses do not count towards a warning."
    )

    def check(self, run: Run) -> Iterator[Symptom]:
        for rise in rises(run.rounds):
            label = partial(_label, run, rise)
            yield Symptom(
                lost_ms=rise.lost_ms,
                grown_ms=rise.grown_ms(run.rounds),
                label=label,
                start=rise.start,
                stop=rise.stop,
                trend_ms=rise.trend_ms,
            )


def _label(run: Run, rise: Rise, loss: Loss) -> Label:
    phase, ranks = rise.place
    before, after = rise.before[ranks].mean(axis=0), rise.after[ranks].mean(axis=0)
    evidence: dict[str, Any] = {"before_ms": rise.before_ms, "after_ms": rise.after_ms}
    place, on_ranks, functions = PHASES[phase], where(run, ranks), Functions()
    if phase == CALLBACKS and (name := _grown_callback(run, ranks, loss.since_step)):
        evidence["callback"], place = name, f"{place}, mostly {name}{',' if on_ranks else ''}"
    if rise.steps:
        evidence["slope_ms_per_step"] = slope_ms = float(after[phase] - before[phase]) / rise.steps
        opening = _of_a_creep(rise, loss, PHASES[phase], slope_ms)
        fix = (
            f"Find what grows on every step in {evidence.get('callback', PHASES[phase])}{on_ranks}: a list "
            "that is gone through again, a graph that is kept, or hooks that are added each time."
        )
        if not loss.is_explained:
            functions = functions_in(loss, ranks, phase, run.steps // 2)
    else:
        evidence["from_step"], opening = loss.since_step, _of_a_jump(rise, loss)
        fix = (
            f"Find what changed around step {loss.since_step:,}{on_ranks}: another job on the machine or the "
            "network, heat, memory running short, or slower storage."
        )
        if not loss.is_explained and not is_on_device(run, phase):
            functions = functions_beside_the_past(loss, ranks, phase)
    may_be_cores = functions.at_fault != "code" and is_computing(loss.run, ranks)
    chance_ms = slower_cores_ms(loss, before, after, has_changed=True) if may_be_cores else 0
    return Label(
        ranks=culprits(run, ranks),
        phase=PHASES[phase],
        message=f"{opening} The time went into {place}{on_ranks}: "
        f"{wording.milliseconds(float(after[phase]))}, up from {wording.milliseconds(float(before[phase]))}.",
        details=[functions.sentence],
        code=functions.code,
        chance_ms=chance_ms,
        doubt="the machine's cores seem to have slowed, and it is not known whether that will last"
        if chance_ms
        else None,
        evidence=evidence | functions.evidence,
        fix=functions.fix("" if functions.at_fault == "code" else fix),
    )


def _of_a_creep(rise: Rise, loss: Loss, phase: str, slope_ms: float) -> str:
    per = next((count for count in (1, 100, 1000, 10_000, 100_000) if slope_ms * count >= 1), 1_000_000)
    since = f" from about step {loss.since_step:,} on" if loss.since_step > 1 else ""
    return (
        f"Steps grow steadily{since}, from {wording.milliseconds(rise.before_ms)} to "
        f"{wording.milliseconds(rise.after_ms)} so far: {phase} gains {wording.milliseconds(slope_ms * per)} "
        f"{f'every {per:,} steps' if per > 1 else 'on every step'}."
    )


def _of_a_jump(rise: Rise, loss: Loss) -> str:
    change = f"{wording.milliseconds(rise.after_ms)} instead of {wording.milliseconds(rise.before_ms)}"
    if loss.until_step:
        spells = f", in {rise.spells} spells" if rise.spells > 1 else ""
        return f"From about step {loss.since_step:,} to {loss.until_step:,}{spells}, a step took {change}."
    is_exact = loss.measured.weight[0] * loss.measured.steps[0] == 1
    return f"From {'' if is_exact else 'about '}step {loss.since_step:,} on, a step takes {change}."


def _grown_callback(run: Run, ranks: list[int], first: int) -> str | None:
    """The callback or logger whose recent time exceeds its mean over the run by the most."""
    lately, whole = run.totals_between(max(first - 1, run.steps * 3 // 4)), run.totals
    grown = {
        label: float(
            (lately.per_step(sums) - whole.per_step(whole.spans_ms.get(label, 0 * sums)))[ranks].mean()
        )
        for label, sums in lately.spans_ms.items()
    }
    return run.name(max(grown, key=grown.__getitem__)) if grown else None

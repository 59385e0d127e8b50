"""Reports ranks that are late step after step, or that alone are late again and again."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ....analyse.device_use import stalling_phase, waits_for_host
from ....analyse.growth import steady_growth
from ....analyse.run import Run
from ....records import wording
from ....records.phases import (
    CALLBACKS,
    CHECKPOINT,
    COMPUTE,
    DATA,
    OTHER,
    PHASES,
    TO_DEVICE,
    VALIDATION,
)
from ...chance import background_ms, is_computing, slower_cores_ms
from ...code import (
    Functions,
    functions_beside_peers,
    is_on_device,
)
from ...evidence import (
    busy_gpu_note,
    other_findings_note,
    run_less_often,
    slowest_span,
)
from ...grading import least_cost
from ...model.claims import Claim, Label, Loss
from ...model.judging import RESOLUTION_MS
from ...model.peers import Late, late_ranks, may_be_late
from ...rule import Rule, Stage, who

# A rank that is late on fewer of its steps than this is late only now and then.
ALWAYS = 0.9
# Inputs this much larger than the peers' are worth pointing out.
LARGER_INPUT = 1.15
# From this share of the cost on, another reason for it is worth a word.
NOTABLE = 1 / 3
FIXES = {
    DATA: "Check that rank's storage, its loader workers and the shard it reads.",
    TO_DEVICE: "Check what that rank does to a batch before the model sees it, and its link to the device "
    "(pin_memory=True, PCIe width, NUMA node).",
    CALLBACKS: run_less_often("it"),
    VALIDATION: "Share validation among all ranks, or validate less often.",
    CHECKPOINT: "Save less often, to faster storage, or asynchronously.",
    OTHER: "Look for code that only that rank runs, outside the model and the callbacks.",
}
COMPUTE_FIX = "Check that machine and its device (clocks, cooling, other processes), or exclude it."
HOST_FIX = "Check that rank's Python and its CPU (code that only it runs, other processes), not its GPU."
SAME_HOST_FIX = "Check that rank's device or cores (clocks, cooling, other processes)."
UNDECIDED_FIX = (
    "There are too few stack samples yet to tell that rank's code from its machine. The report of a longer "
    "run says which it is."
)


class Straggler(Rule):
    name = "straggler"
    stage = Stage.PEERS
    in_brief = "{ranks} {are} slow in {phase}"
    detects = (
        "The same rank, or ranks, spend longer in a phase than their peers, and the peers are seen waiting "
        "for them. For `callbacks` it names the callback or handler. It names a function that only those "
        "ranks run, and otherwise says that the same code is slower there. Of stragglers that hide behind "
        "each other, each costs what fixing it adds once the worse ones are fixed, or they share the gain "
        "where they are about equally late; `cost_alone` in the evidence is the gain of fixing only the one."
    )
    matters = "Ranks meet at every gradient reduction, so the whole job runs at the pace of the slowest."
    fix = "Start at the function or callback that it names. Otherwise check the machine or its storage."
    false_alarms = (
        "Ranks that are meant to do different work, such as unequal pipeline stages. The cores of a shared "
        "machine differ for seconds at a time. So where a CPU rank on its peers' machine is slower as such "
        "a core would be, the first 3 s that it loses do not count towards a warning. Nor does the time that "
        "ScaleGuard's own threads take from it."
    )

    def check(self, run: Run) -> Iterator[Claim]:
        if may_be_late(run.rounds, least_cost(run.meta.thresholds)):
            for late in late_ranks(run.rounds):
                yield Claim(late.ms, partial(_label, late), error_ms=late.error_ms)


def _label(late: Late, loss: Loss) -> Label:
    run, ranks = loss.run, late.ranks
    peers, late_share = late.compared(run.rounds)
    on_host = waits_for_host(run, ranks, peers, list(late.ms))
    phase, means = (
        stalling_phase(run, ranks, peers, late.phase, loss.step_ms) if on_host else (late.phase, None)
    )
    means = loss.measured.means if means is None else means
    own_ms, peers_ms = float(means[ranks, phase].mean()), float(means[peers, phase].mean())
    evidence: dict[str, Any] = {
        "hosts": sorted({run.facts(rank).host for rank in ranks}),
        "rank_ms": own_ms,
        "peers_ms": peers_ms,
        "late_share": late_share,
        "cost_alone": loss.cost_alone,
        **({"idle_in": PHASES[late.phase]} if phase != late.phase else {}),
    }
    their, them, they_are = ("its", "it", "It is") if len(ranks) == 1 else ("their", "them", "They are")
    details = [f"{they_are} late on {wording.percent(late_share)} of steps."]
    if along := [
        PHASES[one]
        for one in late.ms
        if one not in (*COMPUTE, late.phase) and loss.means[ranks, one].mean() >= RESOLUTION_MS
    ]:
        details.append(f"The cost includes {wording.listed(along)}, where the slowing is alike.")
    if loss.cost_alone < (1 - NOTABLE) * loss.price.cost:
        details.append(
            f"Another rank is late too, so fixing only this wins {wording.percent(loss.cost_alone)}."
        )
    place, functions = PHASES[phase], Functions()
    if on_host or not is_on_device(run, phase):
        functions = functions_beside_peers(loss, ranks, phase, float(loss.means[ranks].sum(axis=1).mean()))
    fix = FIXES.get(phase, COMPUTE_FIX if len(run.hosts) > 1 else SAME_HOST_FIX)
    inputs = run.rounds.per_step(run.rounds.input_size)
    if phase in COMPUTE and inputs[ranks].mean() > LARGER_INPUT * inputs[peers].mean() > 0:
        evidence["input_ratio"] = ratio = float(inputs[ranks].mean() / inputs[peers].mean())
        details.append(f"{their.capitalize()} inputs are {ratio:.1f} times as large as the peers'.")
        fix, functions = (
            "Give every rank the same amount of input: balance the shards by size, not by count.",
            Functions(),
        )
    elif phase == CALLBACKS and (span := slowest_span(run, ranks, peers)):
        place, fix, evidence["callback"] = f"{place}, mostly in {span[0]}", run_less_often(span[0]), span[0]
    elif phase in COMPUTE and on_host:
        place, fix, evidence["on_host"] = f"{place}, with the GPU waiting for the host", HOST_FIX, True
    elif functions.at_fault == "code":
        fix *= phase not in (*COMPUTE, TO_DEVICE, OTHER)  # The general advice there is about hardware.
    elif phase in COMPUTE and _leaks(run, ranks):
        details.append(f"{their.capitalize()} memory also keeps growing, and fresh pages take time.")
        fix, functions, evidence["memory_grows"] = (
            "Stop that growth first, and only then check the machine.",
            Functions(),
            True,
        )
    elif functions.at_fault == "unknown":
        fix = UNDECIDED_FIX
    is_of_the_work = "input_ratio" in evidence or functions.at_fault == "code"
    chance_ms, doubt = _chance(
        loss, ranks, peers, late_share, may_be_cores=phase in COMPUTE and not is_of_the_work
    )
    return Label(
        ranks=ranks,
        phase=PHASES[phase],
        message=f"{who(run, ranks)} {wording.agree(ranks, 'spends')} {wording.milliseconds(own_ms)} a step "
        f"in {place}; {their} peers spend {wording.milliseconds(peers_ms)} and then wait for {them}."
        f"{other_findings_note(loss, ranks, phase)}",
        details=[*details, busy_gpu_note(run), functions.sentence],
        code=functions.code,
        chance_ms=chance_ms,
        doubt=doubt,
        evidence=evidence | functions.evidence,
        fix=functions.fix(fix),
    )


def _leaks(run: Run, ranks: list[int]) -> bool:
    """Whether `ranks` compute on a CPU, and they alone hold ever more of its memory."""
    growth = steady_growth(run.series, "memory_bytes") if is_computing(run, ranks) else None
    return bool(growth and np.flatnonzero(growth.per_step).tolist() == ranks)


def _chance(
    loss: Loss, ranks: list[int], peers: list[int], late_share: float, may_be_cores: bool
) -> tuple[float, str | None]:
    """How much of the loss may not be the ranks' own doing, and the doubt that this leaves."""
    run, means, reasons = loss.run, loss.run.rounds.means, {"": 0.0}
    if is_computing(run, ranks, peers):
        ours = f"ScaleGuard's own threads and sinks took part of that from {wording.ranks(ranks)}"
        reasons[ours] = background_ms(run, ranks, peers)
        if may_be_cores and run.on_one_cpu_machine:
            cores = "the machine's cores are not equally fast, and it is not known whether that will last"
            has_changed = late_share < ALWAYS or run.whole is not None
            reasons[cores] = slower_cores_ms(
                loss, means[peers].mean(axis=0), means[ranks].mean(axis=0), has_changed
            )
    if (chance_ms := sum(reasons.values())) > NOTABLE * loss.step_ms:
        return chance_ms, max(reasons, key=reasons.__getitem__)
    return (
        chance_ms,
        "ranks wait for each other now and then, for no known reason" if loss.price.is_vague else None,
    )

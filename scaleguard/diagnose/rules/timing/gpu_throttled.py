"""Reports a GPU whose clock is lowered because of heat or power."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ....analyse.run import Run
from ....records import wording
from ....records.facts import GpuCounters
from ....records.phases import COMPUTE, PHASES, WAIT
from ....records.report import Bound
from ....records.steps import Array
from ...evidence import mask, time_over_peers
from ...model.claims import Claim, Label, Loss, by_stretch
from ...rule import Rule, Stage, culprits, who

# A clock is slow below this share of the one that it is compared with.
SLOWER = 0.9
# With nothing to compare with, a clock must be below this share of the highest.
FAR_BELOW = 0.7
# Throttled in at least this share of the readings, and of at least this many.
MIN_SHARE, MIN_SAMPLES = 0.25, 3


@dataclass(frozen=True)
class _Slowed:
    ranks: list[int]
    against: str  # what the clock is compared with, as part of a sentence
    removed: Array  # [round, rank]
    bound: Bound | None = None


class GpuThrottled(Rule):
    name = "gpu-throttled"
    may_be_the_host = True
    stage = Stage.COUNTED
    detects = (
        "NVML reports thermal, power or hardware slowdown on a GPU, whose clock is below that of the "
        "same model on other ranks, or below its own earlier one. With neither to compare with, a power cap "
        "is no fault, and heat gets an upper bound for a price."
    )
    matters = "One hot GPU sets the pace of the whole job."
    fix = (
        "Check the cooling, the power supply and the power limit (`nvidia-smi -q -d PERFORMANCE`), or "
        "exclude the host."
    )
    false_alarms = "A power limit that the site has set on purpose."
    unseen_on_hardware = "All of it."

    def check(self, run: Run) -> Iterator[Claim]:
        if not any(one.gpu and one.gpu.throttled for one in run.meta.counters.values()):
            return iter(())
        return by_stretch(run, partial(_claim, run.part(run.rounds.stretches[0])))


def _claim(earliest: Run, run: Run) -> Claim | None:
    gpus = _gpus(run)
    if not (throttled := {rank: gpu for rank, gpu in gpus.items() if _reasons(gpu)}):
        return None
    slowed = (
        _below_peers(run, gpus, throttled)
        or _below_own_past(run, earliest, throttled)
        or _overheated(run, throttled)
    )
    if not slowed:
        return None
    return Claim(run.rounds.in_phases(slowed.removed, COMPUTE), partial(_label, slowed, gpus))


def _label(slowed: _Slowed, gpus: dict[int, GpuCounters], loss: Loss) -> Label:
    ranks = slowed.ranks
    reasons = sorted({reason for rank in ranks for reason in _reasons(gpus[rank])})
    clock_share = min(gpus[rank].clock_share for rank in ranks)
    return Label(
        ranks=culprits(loss.run, ranks),
        phase=PHASES[loss.phase],
        bound=slowed.bound,
        message=f"{who(loss.run, ranks)} {wording.agree(ranks, 'runs')} at {wording.percent(clock_share)} of "
        f"the GPU's highest clock{slowed.against}, throttled by {wording.listed(reasons)}.",
        evidence={"reasons": reasons, "clock_share": clock_share},
        fix="Check that GPU's cooling and power (nvidia-smi -q -d PERFORMANCE), or exclude the host.",
    )


def _gpus(run: Run) -> dict[int, GpuCounters]:
    counters = sorted(run.meta.counters.items())
    return {rank: one.gpu for rank, one in counters if one.gpu and one.gpu.samples >= MIN_SAMPLES}


def _reasons(gpu: GpuCounters) -> list[str]:
    return [reason for reason, samples in gpu.throttled.items() if samples >= MIN_SHARE * gpu.samples]


def _below_peers(run: Run, gpus: dict[int, GpuCounters], throttled: dict[int, GpuCounters]) -> _Slowed | None:
    """Finds throttled GPUs whose clock is below that of the same model on other ranks.

    Different models are not compared, since each has its own usual clock under load.
    """
    waiting = np.minimum(run.phases_ms[:, WAIT] / np.maximum(run.phases_ms.sum(axis=1), 1e-9), 0.9)
    fastest: dict[str, float] = {}
    for rank, gpu in gpus.items():
        # A card that is capped while it computes runs at its highest clock while it waits for its peers.
        share = waiting[rank] * any(gpu.throttled.values())
        name = run.facts(rank).device.name
        fastest[name] = max(fastest.get(name, 0), (gpu.clock_share - share) / (1 - share))
    usual = {rank: fastest[run.facts(rank).device.name] for rank in throttled}
    ranks = [rank for rank, gpu in throttled.items() if gpu.clock_share < SLOWER * usual[rank]]
    if not culprits(run, ranks):
        return None
    explained = np.zeros(run.world_size)  # the share of a rank's computing that its clock accounts for
    explained[ranks] = [1 - gpus[rank].clock_share / usual[rank] for rank in ranks]
    removed = np.minimum(time_over_peers(run, ranks, COMPUTE), run.rounds.of(COMPUTE) * explained)
    against = f", against {wording.percent(usual[ranks[0]])} on the same model elsewhere"
    return _Slowed(ranks, against, removed)


def _below_own_past(run: Run, earliest: Run, throttled: dict[int, GpuCounters]) -> _Slowed | None:
    """Finds throttled GPUs whose clock is below their own in the run's first stretch.

    The loss is how much longer their computing takes than it did then.
    """
    then = {rank: gpu.clock_share for rank, gpu in _gpus(earliest).items()}
    if not (
        ranks := [rank for rank, gpu in throttled.items() if gpu.clock_share < SLOWER * then.get(rank, 0)]
    ):
        return None
    usual = earliest.rounds.means[:, COMPUTE].sum(axis=1) * run.rounds.steps[:, None]
    removed = np.maximum(run.rounds.of(COMPUTE) - usual, 0) * mask(run, ranks)
    return _Slowed(ranks, f", down from {wording.percent(then[ranks[0]])}", removed)


def _overheated(run: Run, throttled: dict[int, GpuCounters]) -> _Slowed | None:
    """Finds GPUs that are throttled far below their highest clock by something other than a power cap.

    Cards such as the T4 run at their power cap by design.
    """
    ranks = [
        rank
        for rank, gpu in throttled.items()
        if gpu.clock_share < FAR_BELOW and not all(reason.endswith("cap") for reason in _reasons(gpu))
    ]
    if not ranks:
        return None
    clock_share = min(throttled[rank].clock_share for rank in ranks)
    return _Slowed(ranks, "", run.rounds.of(COMPUTE) * mask(run, ranks) * (1 - clock_share), "at most")

"""A GPU runs below its clocks because of heat or power."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...analyse.run import Run
from ...records import wording
from ...records.facts import GpuCounters
from ...records.phases import COMPUTE, PHASES, WAIT
from ...records.report import Bound
from ...records.steps import Array
from ..evidence import main_phase, mask, time_over_peers
from ..rule import Cause, Rule, Stage, costs, culprits, timed, who

# A clock is slow below this share of the one that it is compared with.
SLOWER = 0.9
# With nothing to compare with, a clock must be below this share of the highest.
FAR_BELOW = 0.7
# Throttled in at least this share of the readings, and of at least this many.
MIN_SHARE, MIN_SAMPLES = 0.25, 3


@dataclass(frozen=True)
class _Slowed:
    ranks: list[int]
    clock_share: float
    against: str  # what that is compared with, as part of a sentence
    removed: Array  # [round, rank]
    bound: Bound | None = None


class GpuThrottled(Rule):
    name = "gpu-throttled"
    stage = Stage.SPECIFIC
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

    def check(self, run: Run) -> Iterator[Cause]:
        gpus = {
            rank: c.gpu
            for rank, c in sorted(run.meta.counters.items())
            if c.gpu and c.gpu.samples >= MIN_SAMPLES
        }
        throttled = {rank: gpu for rank, gpu in gpus.items() if _reasons(gpu)}
        if not throttled or not timed(run):
            return
        slowed = (
            _below_peers(run, gpus, throttled)
            or _below_own_past(run, throttled)
            or _overheated(run, throttled)
        )
        if not slowed:
            return
        rounds, ranks = run.rounds, slowed.ranks
        cost, spread = rounds.price(slowed.removed), rounds.in_phases(slowed.removed, COMPUTE)
        reasons = sorted({reason for rank in ranks for reason in _reasons(gpus[rank])})
        yield Cause(
            ranks=culprits(run, ranks),
            phase=PHASES[main_phase(run, spread)],
            cost=cost,
            bound=slowed.bound,
            message=f"{who(run, ranks)} {wording.agree(ranks, 'runs')} at "
            f"{wording.percent(slowed.clock_share)} of the GPU's highest clock{slowed.against}, throttled by "
            f"{wording.listed(reasons)}. {costs(run, cost, slowed.bound)}",
            evidence={"reasons": reasons, "clock_share": slowed.clock_share},
            fix="Check that GPU's cooling and power (nvidia-smi -q -d PERFORMANCE), or exclude the host.",
            removed=spread,
        )


def _reasons(gpu: GpuCounters) -> list[str]:
    return [reason for reason, samples in gpu.throttled.items() if samples >= MIN_SHARE * gpu.samples]


def _below_peers(run: Run, gpus: dict[int, GpuCounters], throttled: dict[int, GpuCounters]) -> _Slowed | None:
    """Only cards of one model compare, since each model has a usual clock of its own under load."""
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
    return _Slowed(ranks, min(gpus[rank].clock_share for rank in ranks), against, removed)


def _below_own_past(run: Run, throttled: dict[int, GpuCounters]) -> _Slowed | None:
    """The price is what computing has taken longer since the clock fell."""
    samples, clocks, steps = (
        np.nan_to_num(run.series[name]) for name in ("gpu.samples", "gpu.clock_share", "step")
    )
    rounds, whole, fallen = run.rounds, (run.whole or run).rounds, {}
    removed = np.zeros(rounds.own.shape)
    for rank in throttled if len(run.series) else ():
        counted, summed = samples[:, rank], clocks[:, rank]
        splits = np.flatnonzero((counted >= MIN_SAMPLES) & (counted[-1] - counted >= MIN_SAMPLES))
        if not len(splits):
            continue
        before, after = (
            summed[splits] / counted[splits],
            (summed[-1] - summed[splits]) / (counted[-1] - counted[splits]),
        )
        best = int(((before - after) * np.sqrt(counted[splits] * (counted[-1] - counted[splits]))).argmax())
        earlier = whole.first_step < (step := steps[splits[best], rank])
        if after[best] < SLOWER * before[best] and earlier.any():
            usual_ms = np.median(whole.of(COMPUTE)[earlier, rank] / whole.steps[earlier])
            over = np.maximum(rounds.of(COMPUTE)[:, rank] - usual_ms * rounds.steps, 0)
            removed[:, rank], fallen[rank] = over * (rounds.first_step >= step), (after[best], before[best])
    if not fallen:
        return None
    now, then = min(fallen.values())
    return _Slowed(list(fallen), float(now), f", down from {wording.percent(then)}", removed)


def _overheated(run: Run, throttled: dict[int, GpuCounters]) -> _Slowed | None:
    """Cards such as the T4 sit at their power cap by design, but no card is meant to be held back by heat."""
    ranks = [
        rank
        for rank, gpu in throttled.items()
        if gpu.clock_share < FAR_BELOW and not all(reason.endswith("cap") for reason in _reasons(gpu))
    ]
    if not ranks:
        return None
    clock_share = min(throttled[rank].clock_share for rank in ranks)
    return _Slowed(
        ranks, clock_share, "", run.rounds.of(COMPUTE) * mask(run, ranks) * (1 - clock_share), "at most"
    )

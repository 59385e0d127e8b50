"""A GPU runs below its clocks because of heat or power."""

from collections.abc import Iterator

from ...analyse.run import Run
from ...records import wording
from ...records.phases import COMPUTE, PHASES
from ..evidence import main_phase, mask, time_over_peers
from ..rule import Cause, Rule, Stage, costs, culprits, timed, who

# A GPU under full load touches its power cap routinely, at clocks above this share of the highest.
NORMAL_CLOCK_SHARE = 0.7
# Throttled in at least this share of the readings, and of at least this many.
MIN_SHARE, MIN_SAMPLES = 0.25, 3


class GpuThrottled(Rule):
    name = "gpu-throttled"
    stage = Stage.SPECIFIC
    detects = (
        "NVML reports thermal, power or hardware slowdown on a GPU, and its rank computes more slowly than "
        "the others, or all clocks are far below their highest."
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
            rank: gpu
            for rank, counters in sorted(run.meta.counters.items())
            if (gpu := counters.gpu)
            and gpu.samples >= MIN_SAMPLES
            and max(gpu.throttled.values(), default=0) >= MIN_SHARE * gpu.samples
        }
        if not gpus or not timed(run):
            return
        fastest = max(c.gpu.clock_share for c in run.meta.counters.values() if c.gpu and c.gpu.samples)
        rounds = run.rounds
        ranks = [rank for rank, gpu in gpus.items() if gpu.clock_share < 0.9 * fastest]
        if ranks:
            removed = time_over_peers(run, ranks, COMPUTE)
        else:
            ranks = [rank for rank, gpu in gpus.items() if gpu.clock_share < NORMAL_CLOCK_SHARE]
            removed = rounds.of(COMPUTE) * mask(run, ranks) * (1 - fastest)
        if not ranks:
            return
        cost, spread = rounds.price(removed), rounds.in_phases(removed, COMPUTE)
        reasons = sorted({reason for rank in ranks for reason in gpus[rank].throttled})
        clock_share = min(gpus[rank].clock_share for rank in ranks)
        yield Cause(
            ranks=culprits(run, ranks),
            phase=PHASES[main_phase(run, spread)],
            cost=cost,
            message=f"{who(run, ranks)} {wording.agree(ranks, 'runs')} at {wording.percent(clock_share)} of "
            f"the GPU's highest clock, throttled by {wording.listed(reasons)}. {costs(run, cost)}",
            evidence={"reasons": reasons, "clock_share": clock_share},
            fix="Check that GPU's cooling and power (nvidia-smi -q -d PERFORMANCE), or exclude the host.",
            removed=spread,
        )

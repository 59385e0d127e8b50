"""What one rank does in a step, from a run or from plain numbers: the forecast's input."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ..analyse.host_cores import CoreUse
from ..analyse.run import Run
from ..errors import ScaleGuardError
from ..records.phases import BACKWARD, COMM, OPTIMIZER, OWN, WAIT
from ..records.steps import Array, Purpose
from .spread import Spread, measured_spread, normal_spread

# DDP's defaults.
FIRST_BUCKET_BYTES, BUCKET_BYTES = 2**20, 25 * 2**20
MAX_BUCKETS = 10_000
# Backward takes about twice the arithmetic of forward.
BACKWARD_SHARE = 2 / 3
# Two runs of one job differ by this much without any cause.
NOISE = 0.05


@dataclass(frozen=True)
class Workload:
    """Times are per step, and leave out comm and wait."""

    own_ms: float  # of one rank alone
    backward_ms: float
    optimizer_ms: float  # the part of `own_ms` that a larger batch does not lengthen
    batch_size: float | None
    accumulation: float  # steps for each reduction
    buckets: Array  # bytes, in the order they are reduced
    ready: Array  # the share of backward that has passed when each is complete
    ready_measured: bool
    spread: Spread
    steady_scale: float = 1.0  # of the spread's two waits, after a change of batch size or accumulation
    chance_scale: float = 1.0
    # What a run of several ranks showed besides: waits such as for rank 0's logging, and other collectives.
    other_wait_ms: float = 0.0
    other_comm_ms: float = 0.0  # for each doubling of the ranks
    lag_ms: float = 0.0  # what ranks that are always slower add to the mean rank's own time
    passes: float = 1.0  # the backward passes that share `backward_ms` and `buckets`, each with a reduction
    cores: CoreUse | None = None
    ranks_per_host: int = 1  # the most with which the job has been measured
    # By world size, this is what runs of the job took beyond the model.
    corrections: tuple[tuple[int, float], ...] = ()
    scatter: float = NOISE  # the share by which another run of the job may differ
    can_accumulate: bool = True
    is_16_bit: bool = False

    @property
    def gradient_bytes(self) -> float:
        return float(self.buckets.sum())

    def slow_ranks_ms(self, ranks: int) -> float:
        """What ranks that are always slower cost a job of this size."""
        return self.steady_scale * (self.spread.steady_wait_ms(ranks) + self.lag_ms * (ranks > 1))

    def correction_ms(self, ranks: int) -> float:
        """The time to add to the model at this size.

        It is interpolated between the measured sizes, and extrapolated beyond them if it was growing.
        """
        doublings, ms = (
            np.log2([1, *(size for size, _ in self.corrections)]),
            [0, *(c[1] for c in self.corrections)],
        )
        # The step from one rank to two also brings DDP's own work, which does not grow further.
        growth = (ms[-1] - ms[-2]) / (doublings[-1] - doublings[-2]) if len(ms) > 2 else 0
        beyond_ms = max(growth, 0) * max(math.log2(ranks) - doublings[-1], 0)
        return self.steady_scale * float(np.interp(math.log2(ranks), doublings, ms) + beyond_ms)

    def with_batch(self, factor: float) -> "Workload":
        """The workload with a batch `factor` times as large.

        Compute grows in proportion, and chance differences with the square root.
        """
        return replace(
            self,
            own_ms=self.optimizer_ms + (self.own_ms - self.optimizer_ms) * factor,
            backward_ms=self.backward_ms * factor,
            batch_size=self.batch_size and self.batch_size * factor,
            cores=self.cores and self.cores.scaled(factor),
            steady_scale=self.steady_scale * factor,
            chance_scale=self.chance_scale * math.sqrt(factor),
        )

    def with_accumulation(self, steps: float) -> "Workload":
        optimizer_ms = self.optimizer_ms * min(self.accumulation / steps, self.accumulation)
        return replace(
            self,
            own_ms=self.own_ms - self.optimizer_ms + optimizer_ms,
            optimizer_ms=optimizer_ms,
            accumulation=steps,
            chance_scale=self.chance_scale * math.sqrt(self.accumulation / steps),
        )

    def with_gradients(self, bytes_: float) -> "Workload":
        return replace(self, buckets=self.buckets * (bytes_ / self.gradient_bytes))


def plain_workload(step_ms: float, gradient_bytes: float, batch_size: float | None) -> Workload:
    buckets = default_buckets(gradient_bytes)
    return Workload(
        own_ms=step_ms,
        backward_ms=BACKWARD_SHARE * step_ms,
        optimizer_ms=0.0,
        batch_size=batch_size,
        accumulation=1,
        buckets=buckets,
        ready=np.cumsum(buckets) / buckets.sum(),
        ready_measured=False,
        spread=normal_spread(0),
    )


def run_workload(run: Run, gradient_bytes: float | None = None) -> Workload:
    """The workload that `run` measured. `gradient_bytes` is used only if the run recorded none."""
    if not run.step_ms:
        raise ScaleGuardError("the run has no steps to forecast from")
    if run.mesh.splits_the_model:
        raise ScaleGuardError(
            f"a forecast does not model this run's layout ({run.mesh.report().name}); it covers data "
            "parallelism only. `scaleguard scale` measures the job at other sizes"
        )
    moved = _all_reduced_bytes(run) or gradient_bytes
    if not moved:
        raise ScaleGuardError("the run did not record the size of its gradients: give --gradient-size")
    steps = float(run.totals.steps.sum())
    phases_ms = run.totals.phases_ms.sum(axis=0) / steps
    own_ms = max(float(run.pace.alone_ms(run.phases_ms, run.totals.job_steps)), 1e-6)
    cores, widest = run.core_use, max(map(len, run.hosts.values()), default=1)
    queued_ms = cores.queued_ms if cores else 0.0
    backward_ms = float(phases_ms[BACKWARD])
    if "backward" in run.facts().unmeasured:
        backward_ms = BACKWARD_SHARE * own_ms
    buckets, ready, ready_measured = _buckets(run, moved, backward_ms)
    work = Workload(
        own_ms=own_ms,
        backward_ms=backward_ms,
        optimizer_ms=float(phases_ms[OPTIMIZER]),
        batch_size=None if run.count_disagreement else float(run.totals.samples.sum()) / steps or None,
        accumulation=1 / run.reductions_per_step if run.reductions_per_step else run.work.accumulation,
        buckets=buckets,
        ready=ready,
        ready_measured=ready_measured,
        spread=measured_spread(run.rounds),
        lag_ms=max(float(phases_ms[OWN].sum()) - own_ms - queued_ms, 0.0),
        passes=run.backward_passes,
        cores=cores,
        ranks_per_host=widest,
        scatter=max(NOISE, 2 * _standard_error(run)),
        can_accumulate=not run.facts().batching.manual_optimization,
        is_16_bit=run.sends_16_bit,
    )
    if not (run.reductions_per_step and run.communication_measured):
        # These rounds are single steps, while ranks would meet only once for each reduction.
        return replace(work, chance_scale=1 / math.sqrt(work.accumulation))
    explained_ms = work.spread.steady_wait_ms(run.world_size) + work.spread.chance_wait_ms(run.world_size)
    # Of the time that sharing the cores adds, the run has shown a part as own time and the rest as wait.
    explained_ms += cores.added_ms(widest, own_ms) - queued_ms if cores else 0.0
    other_comm_ms = float(phases_ms[COMM]) - exposed_ms(run) / work.accumulation
    return replace(
        work,
        other_wait_ms=float(phases_ms[WAIT]) - explained_ms,
        other_comm_ms=max(other_comm_ms, 0.0) / math.log2(max(run.world_size, 2)),
    )


def exposed_ms(run: Run) -> float:
    """How long gradients and sharded weights held the run up, for each reduction."""
    if not run.exposed_reduction_ms:
        return 0.0
    gathering_ms = sum(source.comm_ms for source in run.sources(Purpose.PARAMETERS).values())
    return run.exposed_reduction_ms + gathering_ms / (run.reductions_per_step * run.totals.job_steps)


def _standard_error(run: Run) -> float:
    """The standard error of the run's mean step, as a share of that step."""
    rounds = run.rounds
    if len(rounds) < 2 or not rounds.step_ms:
        return 0.0
    training_ms = rounds.training_ms / rounds.steps
    return min(float(training_ms.std()) / math.sqrt(len(rounds)) / rounds.step_ms, 0.25)


def default_buckets(gradient_bytes: float) -> Array:
    step = max(BUCKET_BYTES, gradient_bytes / MAX_BUCKETS)
    return np.diff(np.arange(FIRST_BUCKET_BYTES, gradient_bytes, step), prepend=0, append=gradient_bytes)


def _all_reduced_bytes(run: Run) -> float | None:
    """The size of the all-reduce that would move as much as the run does for each reduction."""
    if not (
        run.gradient_bytes and run.reductions_per_step and run.facts().model.parallelism.startswith("fsdp")
    ):
        return run.gradient_bytes
    gathered = sum(source.bytes for source in run.sources(Purpose.PARAMETERS).values())
    gathered /= run.reductions_per_step * run.totals.job_steps
    # A reduce-scatter and an all-gather are half an all-reduce each. If no gathers were recorded, FSDP is
    # assumed to gather the weights twice.
    return (run.gradient_bytes + (gathered or 2 * run.gradient_bytes)) / 2


def _buckets(run: Run, gradient_bytes: float, backward_ms: float) -> tuple[Array, Array, bool]:
    counters = run.counters()
    recorded = np.array(counters.bucket_bytes, np.float64)
    if not len(recorded) or recorded.min() <= 0:
        recorded = default_buckets(gradient_bytes)
    buckets = recorded * (gradient_bytes / recorded.sum())
    if len(counters.bucket_ready) == len(buckets):
        return buckets, np.maximum.accumulate(np.clip(counters.bucket_ready, 0, 1)), True
    ready = np.cumsum(buckets) / buckets.sum()
    if run.overlap_ms is None or len(buckets) == 1 or not backward_ms:
        return buckets, ready, len(buckets) == 1 and bool(counters.bucket_bytes)
    first = float(np.clip(1 - run.overlap_ms / backward_ms, 0, 1))
    return buckets, np.interp(ready, [ready[0], 1], [first, 1]), True

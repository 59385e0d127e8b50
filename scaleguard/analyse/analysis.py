"""Takes in blocks, live or from a run folder, and gives the `Run` that rules and figures read."""

from dataclasses import replace

import numpy as np

from ..records.meta import RunMeta
from ..records.steps import Array, Block, Flag, has
from .cutting import CHANNELS, INFO, RoundCutter, as_rounds
from .mesh import Mesh
from .recent_steps import RecentStepsBuilder
from .rounds import Rounds
from .run import Run
from .sample import Sample
from .series import Series
from .stages import NO_STAGES, Stages
from .stretches import numbered_stretches
from .timeline import TimelineBuilder
from .totals import Totals

# Under accumulation, warm-up lasts through the first optimizer step, where the ranks first meet and the
# optimizer allocates its state. Warm-up is extended to at most this many steps.
MAX_WARMUP_STEPS = 32
SAMPLE_CELLS = 65_536  # rounds times ranks
MIN_ROUNDS, MAX_ROUNDS = 32, 1024
# The recent samples reach back at least about this far, and further where rounds are long.
RECENT_MS = 30_000


class _SampledRounds:
    def __init__(self, capacity: int, world_size: int, reach_ms: float | None = None) -> None:
        self.sample = Sample(capacity, reach_ms)
        self._info = np.zeros(capacity, INFO)
        self._values = np.zeros((capacity, world_size, CHANNELS), np.float32)

    def add(self, info: Array, values: Array) -> None:
        kept, places = self.sample.add(info["first_step"], info["wall"], info["weight"])
        self._info[places], self._values[places] = info[kept], values[kept]

    def items(self, before_step: float = np.inf) -> tuple[Array, Array]:
        """The INFO of the rounds in order, with the weights of the sample, and their places."""
        places, weights = self.sample.items()
        info = self._info[places]
        info["weight"] = weights
        count = np.searchsorted(info["first_step"], before_step)
        return info[:count], places[:count]

    def copy_values(self, places: Array, into: Array) -> None:
        """Unlike other ways to copy, this one releases the GIL and needs no buffer."""
        self._values.take(places, axis=0, out=into, mode="clip")


class Analysis:
    def __init__(self, world_size: int, warmup_steps: int) -> None:
        self._steps = self._reached = 0
        self._warmup_steps = warmup_steps
        self._updated = warmup_steps == 0
        self._warmup = Totals(world_size)
        self._totals = Totals(world_size)
        self._cutter = RoundCutter(world_size)
        self._world_size = world_size
        capacity = int(np.clip(SAMPLE_CELLS // world_size, MIN_ROUNDS, MAX_ROUNDS))
        self._rounds = _SampledRounds(capacity, world_size)
        self._recent_rounds = _SampledRounds(max(capacity // 2, MIN_ROUNDS), world_size, RECENT_MS)
        self._recent_steps = RecentStepsBuilder(max(capacity // 2, MIN_ROUNDS), RECENT_MS)
        self._timeline = TimelineBuilder(world_size)
        self._first_trainer_step = self._trainer_step = 0

    @property
    def warmed_up(self) -> bool:
        return self._totals.job_steps > 0

    @property
    def done(self) -> tuple[float, float]:
        """The steps since warm-up and their milliseconds, both summed over the ranks."""
        return float(self._totals.steps.sum()), float(self._totals.phases_ms.sum())

    def add(self, block: Block, stages: Stages = NO_STAGES) -> None:
        if not self._steps:
            self._first_trainer_step = int(block.rows["trainer_step"][0].max())
        self._steps += block.stands_for
        self._reached = block.first_step + block.stands_for
        self._trainer_step = int(block.rows["trainer_step"][-1].max()) or self._trainer_step
        if early := self._warmup_rows(block):
            # A thinned block stands for later steps too, and those were not warm-up.
            warmup = replace(block.part(0, early), stands_for=early)
            self._warmup.add(warmup)
            self._cutter.cut(warmup, warming_up=True)
            block = replace(block.part(early, len(block.rows)), stands_for=block.stands_for - early)
        if len(block.rows):
            self._totals.add(block)
            self._timeline.add(block, stages)
            self._recent_steps.add(block)
            info, values = self._cutter.cut(block, stages)
            self._rounds.add(info, values)
            self._recent_rounds.add(info, values)

    def run(self, meta: RunMeta, series: Series | None = None) -> Run:
        warmup, mesh = self._warmup.snapshot(), Mesh.of(meta)
        microbatches = min((counters.microbatches for counters in meta.counters.values()), default=0)
        return Run(
            meta=meta,
            mesh=mesh,
            steps=self._steps,
            steps_without_records=self._reached - self._steps,
            warmup=warmup,
            totals=self._totals.snapshot() if self.warmed_up else warmup,
            rounds=self._sampled_rounds(replace(mesh.stages, microbatches=microbatches)),
            timeline=self._timeline.timeline(),
            first_trainer_step=self._first_trainer_step,
            trainer_step=self._trainer_step,
            series=Series() if series is None else series,
            recent_steps=self._recent_steps.recent(),
        )

    def _sampled_rounds(self, stages: Stages) -> Rounds:
        """The sampled rounds of the whole run. The latest come from the recent sample if that is denser."""
        is_finer = self._recent_rounds.sample.is_finer_than(self._rounds.sample)
        recent, recent_places = self._recent_rounds.items(np.inf if is_finer else 0)
        older, older_places = self._rounds.items(recent["first_step"][0] if len(recent) else np.inf)
        info = np.concatenate([older, recent])
        values = np.empty((len(info), self._world_size, CHANNELS), np.float32)
        self._rounds.copy_values(older_places, values[: len(older)])
        self._recent_rounds.copy_values(recent_places, values[len(older) :])
        if self._rounds.sample.is_complete:
            self._cutter.add_last_pause(info, values)
        rounds = as_rounds(info, values, stages)
        return replace(rounds, stretch=numbered_stretches(rounds))

    def _warmup_rows(self, block: Block) -> int:
        stop = self._warmup_steps
        if not self._updated:
            # Steps without a backward pass are not accumulating towards anything.
            done = np.flatnonzero(
                (has(block.rows, Flag.UPDATED | Flag.REDUCED) | ~has(block.rows, Flag.BACKWARD)).all(axis=1)
            )
            self._updated = bool(len(done))
            reached = block.first_step + int(done[0]) + 1 if len(done) else MAX_WARMUP_STEPS
            stop = max(stop, min(reached, MAX_WARMUP_STEPS))
        return int(np.clip(stop - block.first_step, 0, len(block.rows)))

"""Takes in blocks, live or from a run folder, and gives the `Run` that rules and figures read."""

from dataclasses import replace

import numpy as np

from ..records.meta import RunMeta
from ..records.steps import Array, Block, Flag, has, merged
from .arrays import packed
from .cutting import CHANNELS, INFO, RoundCutter, as_rounds
from .mesh import Mesh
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

_Round = tuple[tuple[float, ...], Array]  # its INFO and its values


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
        self._rounds: Sample[_Round] = Sample(capacity)
        self._recent_rounds: Sample[_Round] = Sample(max(capacity // 2, MIN_ROUNDS), RECENT_MS)
        # Single steps are kept for data that rounds lack, such as the names of callbacks.
        self._recent_steps: Sample[Block] = Sample(max(capacity // 2, MIN_ROUNDS), RECENT_MS)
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
            self._sample(block, *self._cutter.cut(block, stages))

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
            recent_steps=tuple(zip(*self._recent_steps.items(), strict=True)),
        )

    def _sample(self, block: Block, info: Array, values: Array) -> None:
        for sample in (self._rounds, self._recent_rounds):
            sample.add(
                info["first_step"],
                info["wall"],
                info["weight"],
                lambda at: (info[at].item(), values[at].copy()),
            )
        steps = block.first_step + np.arange(len(block.rows))
        ms = np.einsum("srp->s", packed(block.rows, "phases")) / np.maximum(block.present.sum(axis=1), 1)
        self._recent_steps.add(
            steps, ms, np.full(len(ms), block.weight), lambda at: merged([block.part(at, at + 1)])
        )

    def _sampled_rounds(self, stages: Stages) -> Rounds:
        """The sampled rounds of the whole run. The latest come from the recent sample if that is denser."""
        held, weights = self._rounds.items()
        if self._recent_rounds.is_finer_than(self._rounds):
            recent, recent_weights = self._recent_rounds.items()
            older = sum(info[0] < recent[0][0][0] for info, _ in held) if recent else len(held)
            held, weights = [*held[:older], *recent], np.r_[weights[:older], recent_weights]
        info = np.array([info for info, _ in held], INFO)
        values = np.array([values for _, values in held], np.float32).reshape(-1, self._world_size, CHANNELS)
        info["weight"] = weights
        if self._rounds.is_complete:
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

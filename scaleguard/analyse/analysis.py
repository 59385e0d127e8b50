"""Takes in blocks, live or from a run folder, and gives the `Run` that rules and figures read."""

from dataclasses import replace

import numpy as np

from ..records.meta import RunMeta
from ..records.steps import Block, Flag, has
from .run import Run
from .sample import RoundSample
from .timeline import TimelineBuckets
from .totals import Totals

# Under accumulation, warm-up lasts through the first optimizer step, where the ranks first meet and the
# optimizer allocates its state. It is given up on after this many steps.
MAX_WARMUP_STEPS = 32


class Analysis:
    def __init__(self, world_size: int, warmup_steps: int) -> None:
        self._steps = 0
        self._warmup_steps = warmup_steps
        self._updated = warmup_steps == 0
        self._warmup = Totals(world_size)
        self._totals = Totals(world_size)
        self._sample = RoundSample(world_size)
        self._buckets = TimelineBuckets(world_size)

    def add(self, block: Block) -> None:
        self._steps += block.stands_for
        if early := self._warmup_rows(block):
            # A thinned block stands for later steps too, and those were not warm-up.
            warmup = replace(block.part(0, early), stands_for=early)
            self._warmup.add(warmup)
            self._sample.add(warmup, keep=False)
            block = replace(block.part(early, len(block.rows)), stands_for=block.stands_for - early)
        if len(block.rows):
            for summary in (self._totals, self._sample, self._buckets):
                summary.add(block)

    def run(self, meta: RunMeta) -> Run:
        warmup = self._warmup.snapshot()
        return Run(
            meta=meta,
            steps=self._steps,
            warmup=warmup,
            totals=self._totals.snapshot() if self._totals.job_steps else warmup,
            rounds=self._sample.rounds(),
            timeline=self._buckets.timeline(),
        )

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

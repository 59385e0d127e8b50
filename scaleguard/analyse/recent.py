"""The present of a run: a sample of its last steps, and the choice of how far back "now" reaches."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from ..records.phases import CHECKPOINT, VALIDATION
from ..records.steps import Array, Block
from .arrays import packed
from .rounds import Rounds
from .sample import priority
from .totals import Totals

# A serious fault is to be announced within 20 s or 30 steps. The window is a little shorter than both.
WINDOW_MS, WINDOW_ROUNDS = 15_000, 24
# It starts later if the pace has changed since: by this share, for this many rounds, adding up to this much
# time, and by this many standard errors.
MIN_CHANGE, MIN_ROUNDS, MIN_CHANGE_MS, MIN_Z = 0.08, 4, 500.0, 5.0


@dataclass(frozen=True)
class SampledSteps:
    """Some steps of one block, and how many steps each stands for."""

    block: Block
    numbers: Array  # counted from 0
    weights: Array


class RecentSteps:
    """A priority sample of the last steps, for what rounds do not hold, such as the names of callbacks."""

    def __init__(self, capacity: int, threshold: float) -> None:
        self.sampled: deque[SampledSteps] = deque()
        self._capacity, self._threshold = capacity, threshold
        self._held = 0

    def add(self, block: Block) -> None:
        numbers = block.first_step + np.arange(len(block.rows))
        ms = np.einsum("srp->s", packed(block.rows, "phases")) / np.maximum(block.present.sum(axis=1), 1)
        chosen = np.flatnonzero(priority(ms * block.weight, numbers) > self._threshold)[-self._capacity :]
        if len(chosen):
            weights = np.maximum(block.weight, self._threshold / ms[chosen])
            self.sampled.append(SampledSteps(_rows_of(block, chosen), numbers[chosen], weights))
            self._held += len(chosen)
        while (surplus := self._held - self._capacity) > 0:
            oldest = self.sampled.popleft()
            self._held -= min(surplus, len(oldest.numbers))
            if surplus < len(oldest.numbers):
                rest = oldest.block.part(surplus, len(oldest.numbers))
                self.sampled.appendleft(
                    SampledSteps(rest, oldest.numbers[surplus:], oldest.weights[surplus:])
                )


def totals_since(sampled: tuple[SampledSteps, ...], step: int, world_size: int) -> Totals:
    """An estimate of the sums from `step` on, or from as far back as the sample reaches."""
    totals = Totals(world_size)
    for part in sampled:
        if part.numbers[-1] >= step:
            totals.add(part.block, part.weights * (part.numbers >= step))
    return totals


def window_start(recent: Rounds) -> int:
    """The index of the first of the rounds that count as the present."""
    left_ms = np.cumsum((recent.wall_ms * recent.weight)[::-1])[::-1]
    usual = max(min(int((left_ms >= WINDOW_MS).sum()) - 1, len(recent) - WINDOW_ROUNDS), 0)
    # Validation and checkpoints come and go without any change to the job.
    pace = (recent.wall_ms - recent.of([VALIDATION, CHECKPOINT]).max(axis=1)) / recent.steps
    start = max(2 * usual - len(recent), 0)
    while at := _change_in(np.maximum(pace[start:], 1e-6), (recent.weight * recent.steps)[start:]):
        start += at
    return max(start, usual)


def _change_in(pace: Array, steps: Array) -> int:
    """The index from which `pace` is clearly higher or lower than before, or 0."""
    if len(pace) < 2 * MIN_ROUNDS:
        return 0
    ordered = np.sort(pace)
    level = np.log(np.clip(pace, ordered[MIN_ROUNDS - 1], ordered[-MIN_ROUNDS]))
    before = np.arange(MIN_ROUNDS, len(level) - MIN_ROUNDS + 1)
    after, summed = len(level) - before, np.cumsum(level)[before - 1]
    rise = (level.sum() - summed) / after - summed / before
    best = int((np.abs(rise) * np.sqrt(before * after)).argmax())
    at = int(before[best])
    noise = np.sqrt(level[:at].var() / at + level[at:].var() / after[best])
    gap_ms = abs(np.exp(level[at:].mean()) - np.exp(level[:at].mean())) * steps[at:].sum()
    return at if abs(rise[best]) >= max(MIN_CHANGE, MIN_Z * noise) and gap_ms >= MIN_CHANGE_MS else 0


def _rows_of(block: Block, chosen: Array) -> Block:
    places = np.full(len(block.rows), -1)
    places[chosen] = np.arange(len(chosen))
    syncs = block.syncs[places[block.syncs["row"]] >= 0]
    syncs["row"] = places[syncs["row"]]
    # NumPy copies opaque rows much faster than structured ones.
    rows = block.rows.view((np.void, block.rows.itemsize))[chosen].view(block.rows.dtype)
    return Block(0, rows, syncs, len(chosen))

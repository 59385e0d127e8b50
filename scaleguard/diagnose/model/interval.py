"""Gives a loss its price, with an interval from resampling blocks of rounds."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ...analyse.rounds import PRESENT_ROUNDS, Rounds
from ...records.steps import Array

# Neighbouring rounds share their noise, so they are drawn together, in this many blocks.
BLOCKS, RESAMPLES = 16, 4000
# So few blocks give too narrow an interval. This is the factor that Student's t has for them.
WIDER = 1.2
# These are the probabilities that the true cost is below `Price.low` and below `Price.sure`. A live run is
# tested repeatedly, so the bound that decides on a warning is 25 times as strict.
BELOW_LOW, BELOW_SURE = 0.025, 0.001
# This many blocks may hold a stall that says nothing about the rest of the run.
STALLED_BLOCKS = 2
# A round that takes this many times as long as usual holds a pause.
PAUSE = 1.5
# A loss comes in episodes if the affected rounds are under RARE of the steps, or hold NEARLY_ALL of the loss.
# From MIN_EPISODES on, episodes are resampled instead of equal blocks.
RARE, NEARLY_ALL, MIN_EPISODES = 0.25, 0.95, 5


@dataclass(frozen=True)
class Price:
    """The cost of a loss and its bounds, as shares of wall time."""

    cost: float
    low: float  # With `high`, this is the 95% interval.
    high: float
    sure: float  # A warning needs this to pass its threshold.
    steady: float  # the cost without the worst stalls

    @property
    def is_vague(self) -> bool:
        return self.low < self.cost / 2

    @property
    def is_mostly_stalls(self) -> bool:
        return self.steady < self.cost / 2

    def less(self, chance: float) -> "Price":
        """The price where `chance` of the wall time may have been lost for another reason."""
        return Price(self.cost, max(self.low - chance, 0), self.high, max(self.sure - chance, 0), self.steady)

    def within(self, share: float, elsewhere: float) -> "Price":
        """The price over a longer period, of which this one is `share`. The rest of it adds `elsewhere`."""
        return Price(*(share * value + elsewhere for value in vars(self).values()))


def price_of(rounds: Rounds, lost_ms: Array, error_ms: Array | None = None, episodes: int = 0) -> Price:
    """The cost of `lost_ms`, with a bootstrap interval.

    The arrays are by round. For a loss that recurs by design, `episodes` replaces MIN_EPISODES.
    """
    if (cost := rounds.share(lost_ms)) <= 0:
        return Price(0, 0, 0, 0, 0)
    # A long pause for another reason says nothing about this loss, so its time is spread over all rounds.
    other_ms = rounds.wall_ms - lost_ms
    pause_ms = np.maximum(other_ms - PAUSE * np.median(other_ms / rounds.steps) * rounds.steps, 0)
    wall_ms = rounds.wall_ms - pause_ms + rounds.per_step(pause_ms) * rounds.steps
    block = _blocks(rounds, lost_ms, episodes)
    noisy_ms = lost_ms if error_ms is None else lost_ms + error_ms
    noisy_ms = noisy_ms - _levels(rounds, noisy_ms) * wall_ms
    lost_ms = noisy_ms + (cost - rounds.share(noisy_ms)) * wall_ms
    lost, wall = (np.bincount(block, rounds.weight * ms) for ms in (lost_ms, wall_ms))
    lost, wall = lost[wall > 0], wall[wall > 0]
    drawn = _draws(len(wall))
    costs = np.sort(np.einsum("db,b->d", drawn, lost) / np.einsum("db,b->d", drawn, wall))
    steady = min(_without_stalls(lost, wall), cost)

    def lower_end(chance: float) -> float:
        end = max(float(costs[round(chance * RESAMPLES)]), 0.0)
        widened = steady * (end / steady) ** WIDER if end < steady else end
        # A few steps that all show a loss do not prove that most steps would.
        return float(min(widened, cost * chance ** (1 / rounds.steps.sum())))

    high = cost + WIDER * max(float(costs[-round(BELOW_LOW * RESAMPLES)]) - cost, 0)
    return Price(cost, lower_end(BELOW_LOW), min(high, 1), lower_end(BELOW_SURE), max(steady, 0))


def _levels(rounds: Rounds, lost_ms: Array) -> Array:
    """By round, the median share of time that is lost in its stretch.

    The caller subtracts it, so that differences between long stretches do not count as noise.
    """
    shares = lost_ms / np.maximum(rounds.wall_ms, 1e-9)
    levels = np.full(len(rounds), np.median(shares))
    for part in rounds.stretches:
        if part.stop - part.start >= PRESENT_ROUNDS:
            levels[part] = np.median(shares[part])
    return levels


def _without_stalls(lost: Array, wall: Array) -> float:
    """The cost, with the worst blocks taken to be like the next worst."""
    order = np.argsort(lost / wall)
    if len(order) > 2 * STALLED_BLOCKS:
        order[-STALLED_BLOCKS:] = order[-STALLED_BLOCKS - 1]
    return float(lost[order].sum() / wall[order].sum())


def _blocks(rounds: Rounds, lost_ms: Array, episodes: int) -> Array:
    """For each round, the number of its block."""
    is_hit = lost_ms > rounds.per_step(lost_ms) * rounds.steps
    ends = is_hit & ~np.r_[is_hit[1:], False]
    is_rare = rounds.per_step(is_hit * rounds.steps) < RARE
    if not episodes and (is_rare or rounds.share(lost_ms * is_hit) > NEARLY_ALL * rounds.share(lost_ms)):
        episodes = MIN_EPISODES
    if 0 < episodes <= (count := int(ends.sum())) <= 2 * BLOCKS:
        return np.minimum(np.cumsum(ends) - ends, count - 1)  # type: ignore[no-any-return]
    steps = rounds.weight * rounds.steps
    return ((np.cumsum(steps) - steps / 2) * BLOCKS / steps.sum()).astype(int)  # type: ignore[no-any-return]


@lru_cache(maxsize=8)
def _draws(blocks: int) -> Array:
    """How often each resample draws each block. It is fixed, so that a stored run reads as it did live."""
    random, draws = np.random.default_rng(0), np.empty((RESAMPLES, blocks), np.uint8)
    for part in np.split(draws, 8):  # They come as 64-bit numbers, so all at once would take much memory.
        part[:] = random.multinomial(blocks, np.full(blocks, 1 / blocks), len(part))
    return draws

"""The wait that unequal step times bring: every step lasts as long as the slowest of its ranks."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from ..analyse.rounds import Rounds
from ..records.phases import BACKWARD, DATA, FORWARD, TO_DEVICE
from ..records.steps import Array

# The optimizer, callbacks, validation and checkpoints are slow on all ranks at once, which makes no wait.
BY_CHANCE = [DATA, TO_DEVICE, FORWARD, BACKWARD]
# With fewer rounds than this, a spread cannot be told from a single stall.
MIN_ROUNDS = 8
NORMAL_QUANTILES = 4096


@dataclass(frozen=True)
class Spread:
    """Step times of the ranks that were measured, in ms. More ranks behave like more copies of them."""

    by_place: Array  # the mean time of each round's quickest rank, its second quickest, ...
    by_rank: Array  # each rank's mean time, ascending
    slowest: Array  # the times of the rounds' slowest ranks, ascending
    at_most: Array  # the share of rounds whose slowest rank took no longer than each of those

    def steady_wait_ms(self, ranks: int) -> float:
        """The wait for ranks that are always slower."""
        return _slowest_of(self.by_rank, ranks) - float(self.by_rank.mean())

    def chance_wait_ms(self, ranks: int) -> float:
        """The wait for ranks that take turns being late."""
        measured = len(self.by_rank)
        if ranks <= measured:
            slowest_ms = _slowest_of(self.by_place, ranks)
        else:
            slowest_ms = float(self.slowest @ np.diff(self.at_most ** (ranks / measured), prepend=0))
        return max(slowest_ms - _slowest_of(self.by_rank, ranks), 0.0)


def normal_spread(deviation_ms: float) -> Spread:
    shares = (np.arange(NORMAL_QUANTILES if deviation_ms else 1) + 0.5) / NORMAL_QUANTILES
    ms = deviation_ms * np.array([NormalDist().inv_cdf(share) for share in shares])
    return _of_times(ms[:, None], np.ones(len(ms)))


def measured_spread(rounds: Rounds) -> Spread:
    # An epoch's first fetch and its short last batch come on all ranks at once too.
    first = rounds.first_fetch.any(axis=1)
    usual = ~(first | np.isin(rounds.first_step + rounds.steps, rounds.first_step[first]))
    if usual.sum() < MIN_ROUNDS:
        usual = np.ones(len(rounds), bool)
    if len(rounds) < MIN_ROUNDS:
        return normal_spread(0)
    ms = (rounds.of(BY_CHANCE) - rounds.first_fetch).astype(np.float64) / rounds.steps[:, None]
    return _of_times(ms[usual], (rounds.weight * rounds.steps)[usual])


def _of_times(ms: Array, weight: Array) -> Spread:
    weight, placed = weight / weight.sum(), np.sort(ms, axis=1)
    order = np.argsort(placed[:, -1])
    at_most = np.cumsum(weight[order])
    return Spread(weight @ placed, np.sort(weight @ ms), placed[order, -1], at_most / at_most[-1])


def _slowest_of(ascending: Array, drawn: int) -> float:
    """The expected largest of `drawn` of these values, none drawn twice."""
    sizes = np.arange(len(ascending), min(drawn, len(ascending)), -1)
    # The chance that all that are drawn lie among the lowest k, for k from all of them down.
    within = np.r_[1.0, np.cumprod(1 - drawn / sizes), 0.0]
    return float(ascending[::-1][: len(within) - 1] @ -np.diff(within))

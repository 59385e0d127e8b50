"""Finds the time by which ranks are later than their peers: always the same ranks, or in turns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...analyse.rounds import Rounds, lower_quartile, peers_pace
from ...records.phases import ASIDE, COMPUTE, OWN
from ...records.steps import Array
from .claims import BESIDE_THE_WORST, main_ranks
from .judging import is_notable

# A difference in one phase is ignored below NEGLIGIBLE of a step. From PLAIN of a step on, a rank counts
# however much worse another one is.
NEGLIGIBLE, PLAIN = 0.005, 0.1
# This many standard deviations are needed to call a rank late in most rounds, or a round an outlier.
DEVIATIONS = 3.0
# A rank that is late only now and then must be so about this often, and this many times as much as any other.
MIN_EPISODES, DOMINANCE = 4.5, 5.0
# Ranks that share this much of their late rounds are late for one reason.
TOGETHER = 0.8
# Phases that are slowed within this factor of each other are slowed for one reason.
ALIKE = 3.0
# In standard deviations of normal noise, these are the width of the narrowest range that holds a quarter of
# the values, and the median absolute value, which is applied to differences between neighbours.
QUARTER_SPAN, MEDIAN_DIFFERENCE = 0.637, 0.674


@dataclass(frozen=True)
class Late:
    """Ranks that are late for one reason."""

    ranks: list[int]
    phase: int  # the main one
    ms: dict[int, Array]
    error_ms: Array  # by round

    def compared(self, rounds: Rounds) -> tuple[list[int], float]:
        """The peers that are not late in the main phase, and the share of steps in which `ranks` are late."""
        means, values = rounds.means[:, self.phase], rounds.of(list(self.ms))
        others = rounds.stages.peers(self.ranks, len(means))
        halfway = (means[self.ranks].mean() + lower_quartile(means[[*others, *self.ranks]])) / 2
        peers = [rank for rank in others if means[rank] <= halfway] or others
        behind = values[:, self.ranks].mean(axis=1) - np.median(values[:, peers], axis=1)
        is_late = behind > max(BESIDE_THE_WORST * float(rounds.per_step(behind)), 0) * rounds.steps
        return peers, float(rounds.per_step(is_late * rounds.steps))


@dataclass(frozen=True)
class _Excess:
    """The ranks' time above their peers' in one phase. The arrays are [round, rank]."""

    ms: Array
    error_ms: Array
    is_steady: Array  # by rank


def may_be_late(rounds: Rounds, least: float) -> bool:
    """A cheap test of whether any rank is behind by the share `least`, in total or summed over phases."""
    if rounds.stages:
        return any(may_be_late(rounds.of_ranks(ranks), least) for ranks in rounds.stages.ranks)
    behind = np.maximum(rounds.own - lower_quartile(rounds.own, axis=1)[:, None], 0)
    by_phase = np.maximum(rounds.means - lower_quartile(rounds.means), 0)[:, OWN].sum(axis=1)
    return is_notable(rounds, behind, least) or by_phase.max() >= least * rounds.step_ms


def late_ranks(rounds: Rounds) -> Iterator[Late]:
    """The time that ranks would be spared if they ran like their peers, noise included."""
    if not rounds.stages:
        yield from _late_among_peers(rounds)
    for ranks in rounds.stages.ranks:
        for late in _late_among_peers(rounds.of_ranks(ranks)):
            ms = {phase: np.zeros_like(rounds.late) for phase in late.ms}
            for phase, values in late.ms.items():
                ms[phase][:, ranks] = values
            yield Late(sorted(ranks[at] for at in late.ranks), late.phase, ms, late.error_ms)


def _late_among_peers(rounds: Rounds) -> Iterator[Late]:
    found = {phase: one for phase in OWN if (one := _excess(rounds, phase))}
    # By stretch, rank and phase, this is the excess in a step.
    means = np.zeros((len(rounds.stretches), *rounds.means.shape))
    for phase, one in found.items():
        means[..., phase] = [rounds.per_step(one.ms, part) for part in rounds.stretches]
    groups: dict[tuple[int, int, bool], dict[int, list[int]]] = {}
    for rank in np.flatnonzero(means.any(axis=(0, 2))).tolist():
        for phases in _slowed_together(means[:, rank], rounds.means[rank]):
            last = main_ranks(means[:, rank, phases[0]])[-1]
            groups.setdefault((phases[0], last, found[phases[0]].is_steady[rank]), {})[rank] = phases
    for (main, last, _), members in groups.items():
        sizes = np.array([means[last, rank, phases].sum() for rank, phases in members.items()])
        ranks = np.array(list(members))[_stand_out(sizes, rounds.quickest_step_ms)].tolist()
        ms, error_ms = {}, np.zeros(len(rounds))
        for phase, one in found.items():
            if chosen := [rank for rank in ranks if phase in members[rank]]:
                ms[phase] = np.zeros_like(one.ms)
                ms[phase][:, chosen] = one.ms[:, chosen]
                error_ms += one.error_ms[:, chosen].sum(axis=1) / len(ranks)
        if ranks and len(set(COMPUTE) & set(ms)) > 1 and len(ranks) < len(rounds.means):
            ms = {phase: _in_proportion(rounds, phase, one) for phase, one in ms.items()}
            ms = _slowed_along(rounds, ranks, main, ms[main]) | ms
        if ranks:
            yield Late(ranks, main, ms, error_ms)


def in_turns(rounds: Rounds) -> Array:
    """[round, rank]: the time behind the peers' pace, whoever is late."""
    return rounds.stages.each(partial(_in_turns, rounds.steps[:, None]), rounds.own)


def _in_turns(steps: Array, own: Array) -> Array:
    pace = peers_pace(own)
    # The quickest ranks of a round are partly quick by chance, which no fix can give to every rank.
    luck = np.median(np.abs(np.diff(pace / steps, axis=0))) * steps
    standard = np.clip(own.mean(axis=1, keepdims=True), pace, pace + luck)
    return np.maximum(own - standard, 0)  # type: ignore[no-any-return]


def _slowed_together(excess_ms: Array, phases_ms: Array) -> Iterator[list[int]]:
    """A rank's phases, in lists that each have one cause, with the main phase first.

    A slow machine slows computing and other phases from the same stretch on, and by about as much.
    `excess_ms` is [stretch, phase].
    """
    peak_ms = excess_ms.max(axis=0)
    left = [int(phase) for phase in np.argsort(-peak_ms) if peak_ms[phase]]
    began = {phase: main_ranks(excess_ms[:, phase])[0] for phase in left}
    slowing = peak_ms / np.maximum(phases_ms - excess_ms.mean(axis=0), 1e-9)
    while main := next((phase for phase in left if phase in COMPUTE), None):
        alike = [
            phase
            for phase in left
            if began[phase] == began[main] and _is_alike(slowing[phase], slowing[main])
        ]
        yield sorted(alike, key=lambda phase: phase != main)
        left = [phase for phase in left if phase not in alike]
    yield from ([phase] for phase in left)


def _is_alike(slowing: float, other: float) -> bool:
    return other / ALIKE <= slowing <= other * ALIKE


def _in_proportion(rounds: Rounds, phase: int, ms: Array) -> Array:
    """Scales the excess `ms` by each round's work, since a slow machine loses more on more work."""
    ms, values = ms.copy(), rounds.phases[..., phase]
    for rank in np.flatnonzero(ms.any(axis=0)):
        is_slow = ms[:, rank] > 0
        work, slow_steps = values[is_slow, rank] - ms[is_slow, rank], rounds.steps[is_slow]
        usual = np.median(work / slow_steps) * slow_steps
        share = np.median(ms[is_slow, rank] / np.maximum(values[is_slow, rank], 1e-9))
        ms[is_slow, rank] = np.maximum(ms[is_slow, rank] + share * (work - usual), 0)
    return ms


def _slowed_along(rounds: Rounds, ranks: list[int], main: int, main_ms: Array) -> dict[int, Array]:
    """The excess in phases that come only now and then, where they are slowed as much as `main` is."""
    is_slow, found = main_ms > 0, {}
    slowing = main_ms.sum() / max((rounds.phases[..., main] - main_ms)[is_slow].sum(), 1e-9)
    for phase in ASIDE:
        values = rounds.phases[..., phase]
        ms = np.maximum(values - np.median(np.delete(values, ranks, axis=1), axis=1)[:, None], 0) * is_slow
        if _is_alike(ms.sum() / max((values - ms)[is_slow].sum(), 1e-9), slowing):
            found[phase] = ms
    return found


def _stand_out(excess_ms: Array, step_ms: float) -> Array:
    least_ms = min(BESIDE_THE_WORST * excess_ms.max(), PLAIN * step_ms)
    return excess_ms >= max(least_ms, NEGLIGIBLE * step_ms)


def _excess(rounds: Rounds, phase: int) -> _Excess | None:
    """The ranks' excess over their peers in `phase`, as a steady part plus episodes, or None.

    The steady part comes from medians, so that no stall can hide or inflate it.
    """
    steps = rounds.steps[:, None].astype(np.float32)
    values = rounds.phases[..., phase] / steps
    if values.max() < NEGLIGIBLE * rounds.step_ms:
        return None
    over = values - lower_quartile(values, axis=1)[:, None]
    steady, ms, error, rise = (np.zeros_like(values) for _ in range(4))
    margin = DEVIATIONS * _noise(values)
    for part in rounds.stretches:
        rise[part] = values[part] - lower_quartile(values[part])
        level = np.median(over[part], axis=0)
        suspects = _stand_out(level - lower_quartile(level), rounds.quickest_step_ms)
        if not suspects.any():
            continue
        behind = values[:, suspects] - np.median(values[:, ~suspects], axis=1, keepdims=True)
        is_late = _mostly(rounds, behind > 0, part) | _mostly(rounds, behind > 0, slice(None))
        behind = behind[part]
        steady[part, suspects] = usual = np.maximum(np.median(behind, axis=0), 0) * is_late
        ms[part, suspects] = spared = np.clip(behind + margin, 0, usual)
        # Each round moves the median by this much, divided by their number.
        error[part, suspects] = (
            2 * _quarter_span(behind) * np.sign(behind - usual) * (spared == usual) * is_late
        )
    is_steady: Array = steady.max(axis=0) > 0
    over = values - steady
    over -= lower_quartile(over, axis=1)[:, None]
    # An episode is a round in which a rank is behind its peers, and mostly because it has slowed itself.
    episodes = over * ((np.minimum(over, rise) > margin) & (2 * over > rise)) * steps
    # Callbacks, validation and checkpoints are meant to come now and then.
    ms = ms * steps + episodes * _dominant(rounds, episodes, is_steady, only_steady=phase in ASIDE)
    return _Excess(ms, error * steps, is_steady) if ms.any() else None


def _mostly(rounds: Rounds, is_late: Array, part: slice) -> Array:
    """By rank, whether it is late in more rounds than chance explains."""
    is_late = is_late[part]
    lead = 2 * np.average(is_late, axis=0, weights=rounds.weight[part]) - 1
    return is_late.all(axis=0) | (lead * math.sqrt(len(is_late)) >= DEVIATIONS)  # type: ignore[no-any-return]


def _dominant(rounds: Rounds, episodes: Array, is_steady: Array, only_steady: bool) -> Array:
    """[round, rank]: whether episodes are blamed on the rank, as they are if other ranks hardly have any."""
    found, always = np.zeros(episodes.shape, bool), rounds.per_step(episodes)
    for part in rounds.parts:
        rates = rounds.per_step(episodes, part)
        worst = episodes[part, rates.argmax()]
        if not worst.any():
            continue
        rivals = np.maximum(rates, always)
        if not is_steady.all():
            found[part] |= is_steady & (rates >= DOMINANCE * rivals[~is_steady].max())
        together = np.einsum("n,nr->r", worst, episodes[part] > 0) >= TOGETHER * worst.sum()
        group = together & (rates >= BESIDE_THE_WORST * rates.max())
        is_often = worst.sum() ** 2 >= MIN_EPISODES * (worst @ worst) and not only_steady
        if is_often and not group.all() and rates.max() >= DOMINANCE * rivals[~group].max():
            found[part] |= group
    return found


def _noise(values: Array) -> float:
    """The deviation between two sound ranks in a round.

    The quickest rank's changes overstate it where all ranks vary together, and the gap to the slowest rank
    does where the fault varies. So it is the smaller of the two.
    """
    means = values.mean(axis=0)
    quickest, slowest = values[:, means.argmin()], values[:, means.argmax()]
    return min(
        float(np.median(np.abs(np.diff(quickest)))) / MEDIAN_DIFFERENCE,
        float(_quarter_span(slowest - quickest)) / QUARTER_SPAN,
    )


def _quarter_span(values: Array) -> Array:
    """The width of the narrowest range that holds a quarter of the rounds."""
    ordered, count = np.sort(values, axis=0), len(values) // 4 + 1
    return (ordered[count:] - ordered[:-count]).min(axis=0)  # type: ignore[no-any-return]

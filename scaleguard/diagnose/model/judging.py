"""Judges one loss: when it shows, what it costs, what its rule calls it, and how serious it is."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...analyse.rounds import MIN_ROUNDS, Rounds
from ...analyse.run import Run
from ...records.report import SEVERITIES
from ...records.steps import Array
from .claims import Claim, Label, Loss, Symptom
from .dating import has_returned, hit_rounds, span_of
from .interval import Price, price_of

# A loss under this much in a step is not reported. The trainer's own loop and our measuring take as long.
RESOLUTION_MS = 0.5
# A part of a run is judged by itself only if it has lost this much, since any machine stalls for a moment.
MIN_PART_LOSS_MS = 500.0
# A fault has got worse if it takes this many times as long as before.
WORSE = 1.5
# A loss that recurs by design is a habit from this many episodes on: in a whole run, and in a part of one.
EPISODES_IN_RUN, EPISODES_IN_PART = 2, 3

INFO, WARNING, CRITICAL = range(3)


@dataclass(frozen=True, kw_only=True)
class Judged:
    """The fields of a finding, from which its words are written."""

    label: Label
    level: int  # the index of its severity, or -1 where it has none
    over_run: Price
    # This is the price in the part of the run that it is judged by, where that part alone merits a warning.
    in_part: Price | None
    is_priced_by_part: bool  # It is too new, or was too short, to weigh on the whole run.
    since_step: int
    until_step: int | None
    has_worsened: bool  # It was there before `since_step` too.
    doubted: float  # what it surely costs, whoever is to blame

    @property
    def price(self) -> Price:
        return self.in_part if self.in_part and self.is_priced_by_part else self.over_run


def is_notable(rounds: Rounds, ms: Array, least: float) -> bool:
    """Whether `ms`, by round and perhaps by rank, reach the share `least` in some part of the run."""
    return any(
        rounds.per_step(ms, part).max() >= max(least * rounds.per_step(rounds.wall_ms, part), RESOLUTION_MS)
        for part in rounds.parts
    )


def judge(
    claim: Claim | Symptom,
    seen: Run,
    measured: Rounds,
    lost_ms: Array,
    limits: Sequence[float],
    is_explained: bool = False,
) -> Judged | None:
    """`seen` is the run as the rule saw it, and `limits` are the costs from which each severity starts."""
    rounds, owned = measured, claim if isinstance(claim, Claim) else None
    # What a trend explains is no noise.
    error_ms = (
        claim.error_ms if isinstance(claim, Claim) else None if claim.trend_ms is None else -claim.trend_ms
    )

    def priced(part: slice, episodes: int) -> Price:
        some_ms = None if error_ms is None else error_ms[part]
        return price_of(rounds[part], lost_ms[part], some_ms, episodes * bool(owned and owned.recurs))

    def serious(part: slice) -> Price | None:
        step_ms = float(rounds.per_step(lost_ms, part))
        if step_ms < RESOLUTION_MS or step_ms * rounds[part].total_steps < MIN_PART_LOSS_MS:
            return None
        return price if (price := priced(part, EPISODES_IN_PART)).sure >= limits[WARNING] else None

    is_certain = owned is not None and owned.is_certain
    span = slice(claim.start if isinstance(claim, Symptom) else 0, len(rounds))
    span = span_of(rounds, lost_ms) if owned and not is_certain else span
    lasting, share = priced(span, 1 if is_certain else EPISODES_IN_RUN), _share_of_run(rounds, span)
    over_run = lasting.within(share, rounds.share(lost_ms) - share * lasting.cost)
    parts = [span] * (share < 1) + (_worse_ends(rounds, lost_ms, span) if owned else [])
    found = [(price, part) for part in parts if (price := serious(part))]
    in_part, part = max(found, key=lambda one: one[0].sure, default=(None, span))
    is_small = over_run.cost < limits[INFO] or rounds.per_step(lost_ms, span) < RESOLUTION_MS
    if is_small and not in_part and not (owned and owned.at_least):
        return None

    shown, price = (part, in_part) if in_part and over_run.sure < limits[WARNING] else (span, lasting)
    until_step = (
        int(rounds.first_step[span.stop - 1] + rounds.steps[span.stop - 1])
        if span.stop < len(rounds)
        else None
    )
    label = claim.label(
        Loss(
            run=seen.part(shown),
            measured=rounds[shown],
            ms={phase: ms[shown] for phase, ms in owned.ms.items()} if owned else {},
            price=price,
            cost_alone=rounds.share(rounds.gain_ms(owned.spared, owned.in_turns), shown)
            if owned
            else price.cost,
            since_step=_step(rounds, shown.start),
            until_step=until_step,
            is_explained=is_explained,
        )
    )

    doubted = (
        in_part.cost
        if in_part and not until_step
        else over_run.steady * (not over_run.is_vague or not until_step)
    )
    chance = label.chance_ms / rounds[shown].step_ms
    over_run = over_run.less(chance * _share_of_run(rounds, shown))
    in_part = in_part.less(chance) if in_part and in_part.sure - chance >= limits[WARNING] else None
    level = -1 if is_small else _level(over_run, limits)
    is_priced_by_part = in_part is not None and level < (INFO if until_step else WARNING)
    if in_part:
        level = max(level, INFO if until_step else _level(in_part, limits))
    if owned and owned.at_least:
        level = max(level, SEVERITIES.index(owned.at_least))
    start = part.start if in_part else span.start
    return Judged(
        label=label,
        level=level,
        over_run=over_run,
        in_part=in_part,
        is_priced_by_part=is_priced_by_part,
        since_step=_step(rounds, start),
        until_step=until_step,
        has_worsened=start > span.start and not has_returned(rounds, lost_ms, start),
        doubted=doubted,
    )


def _level(price: Price, limits: Sequence[float]) -> int:
    level = sum(price.cost >= limit for limit in limits) - 1
    return level if price.sure >= limits[WARNING] else min(level, INFO)


def _worse_ends(rounds: Rounds, lost_ms: Array, span: slice) -> list[slice]:
    """The ends of the run in which a fault that lasts is worse than before."""
    found = []
    for start in sorted({part.start for part in rounds.parts}) if span.stop == len(rounds) else ():
        before, after = slice(span.start, start), slice(start, len(rounds))
        if start >= span.start + MIN_ROUNDS and rounds.per_step(lost_ms, after) > WORSE * rounds.per_step(
            lost_ms, before
        ):
            found.append(slice(int(hit_rounds(rounds, lost_ms, after)[0]), len(rounds)))
    return found


def _share_of_run(rounds: Rounds, part: slice) -> float:
    return float(rounds.weight[part] @ rounds.wall_ms[part] / (rounds.weight @ rounds.wall_ms))


def _step(rounds: Rounds, index: int) -> int:
    """Counted from 1. A fault that was there when warm-up ended began at 1."""
    return int(rounds.first_step[index]) + 1 if index else 1

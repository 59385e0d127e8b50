"""Judges one loss: when it shows, what it costs, what its rule calls it, and how serious it is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...analyse.rounds import Rounds
from ...analyse.run import Run
from ...records.report import SEVERITIES
from ...records.steps import Array
from .claims import Claim, Label, Loss, Symptom
from .dating import shown_in, worse_ends
from .interval import Price, price_of

# A loss under this much in a step is not reported. The trainer's own loop and our measuring take as long.
RESOLUTION_MS = 0.5
# A part of a run is judged by itself only if it has lost this much, since any machine can stall briefly.
MIN_PART_LOSS_MS = 500.0
# A loss that recurs by design is resampled by episode from this many on: in a whole run, and in a part.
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
    is_priced_by_part: bool  # The loss is too new, or was too short, to matter over the whole run.
    since_step: int
    until_step: int | None
    worse_since_step: int | None
    doubted: float  # the cost without the deduction for machine noise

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
    """Dates and prices a loss and gives it a severity, or returns None if it is too small to report.

    `seen` is the run as the rule saw it, and `limits` are the costs from which each severity starts.
    """
    prices, at_least = _Prices(claim, measured, lost_ms), claim.at_least if isinstance(claim, Claim) else None
    span, until_step = prices.span, prices.until_step
    in_part, part = prices.surest_part(limits[WARNING])
    is_small = prices.over_run.cost < limits[INFO] or measured.per_step(lost_ms, span) < RESOLUTION_MS
    if is_small and not in_part and not at_least:
        return None

    # The rule describes the part of the run that the finding will be priced by.
    described, price = (
        (part, in_part) if in_part and prices.over_run.sure < limits[WARNING] else (span, prices.over_span)
    )
    label = claim.label(
        Loss(
            run=seen.part(described),
            measured=measured[described],
            ms={phase: ms[described] for phase, ms in claim.ms.items()} if isinstance(claim, Claim) else {},
            price=price,
            since_step=_step(measured, described.start),
            until_step=until_step,
            is_explained=is_explained,
        )
    )

    doubted = in_part.cost if in_part and not until_step else prices.over_run.steady
    chance = label.chance_ms / measured[described].step_ms
    over_run = prices.over_run.less(chance * _share_of_run(measured, described))
    in_part = in_part.less(chance) if in_part and in_part.sure - chance >= limits[WARNING] else None
    level = -1 if is_small else _level(over_run, limits)
    if until_step and isinstance(
        claim, Symptom
    ):  # A job that slowed for no known reason and recovered needs no fix.
        level, doubted = INFO if over_run.cost >= limits[WARNING] else -1, 0.0
    is_priced_by_part = in_part is not None and level < (INFO if until_step else WARNING)
    if in_part:
        level = max(level, INFO if until_step else _level(in_part, limits))
    has_worsened = in_part is not None and bool(lost_ms[prices.latest.start : part.start].any())
    start = part.start if in_part and (is_priced_by_part or not (has_worsened or until_step)) else span.start
    return Judged(
        label=label,
        level=max(level, SEVERITIES.index(at_least) if at_least else -1),
        over_run=over_run,
        in_part=in_part,
        is_priced_by_part=is_priced_by_part,
        since_step=_step(measured, start),
        until_step=until_step,
        worse_since_step=_step(measured, part.start) if has_worsened else None,
        doubted=doubted * (not until_step or not prices.over_run.is_vague),
    )


class _Prices:
    """What a loss costs over the run, and in the parts of it that could be judged by themselves."""

    def __init__(self, claim: Claim | Symptom, rounds: Rounds, lost_ms: Array) -> None:
        self._claim, self._rounds, self._lost_ms = claim, rounds, lost_ms
        shown, episodes = np.ones(len(rounds), bool), EPISODES_IN_RUN
        if isinstance(claim, Symptom):
            shown[: claim.start] = shown[claim.stop or len(rounds) :] = False
        elif claim.is_certain:
            episodes = 1
        else:
            shown = shown_in(rounds, claim.size_ms, claim.recurs)
        edges = np.flatnonzero(np.diff(shown, prepend=False, append=False)).tolist()
        # `span` runs from the fault's first onset to its end, and `latest` from its last onset.
        self.span, self.latest = slice(edges[0], edges[-1]), slice(edges[-2], edges[-1])
        last = edges[-1] - 1
        self.until_step = None if shown[-1] else int(rounds.first_step[last] + rounds.steps[last])
        # The rounds that have the fault are known, so only those are resampled.
        lasting, share = (
            self._price(slice(None) if shown.all() else shown, episodes),
            _share_of_run(rounds, shown),
        )
        self.over_run = lasting.within(share, max(rounds.share(lost_ms) - share * lasting.cost, 0))
        self.over_span = lasting.within(share / _share_of_run(rounds, self.span), 0)

    def surest_part(self, least: float) -> tuple[Price | None, slice]:
        """The part, short of the whole run, in which the loss most surely costs `least`."""
        rounds, claim, found = self._rounds, self._claim, []
        parts = [self.latest] * (self.latest != slice(0, len(rounds)))
        if isinstance(claim, Claim) and not self.until_step:
            parts += worse_ends(rounds, claim.size_ms, self.latest.start)
        for part in parts if isinstance(claim, Claim) or not self.until_step else ():
            step_ms = float(rounds.per_step(self._lost_ms, part))
            if step_ms >= max(RESOLUTION_MS, MIN_PART_LOSS_MS / rounds[part].total_steps):
                found.append((self._price(part, EPISODES_IN_PART), part))
        sure = [(price, part) for price, part in found if price.sure >= least]
        return max(sure, key=lambda one: one[0].sure, default=(None, self.span))

    def _price(self, part: slice | Array, episodes: int) -> Price:
        claim = self._claim
        error_ms = None if claim.error_ms is None else claim.error_ms[part]
        if error_ms is not None and isinstance(claim, Claim):
            # An error in the claim's size changes the gain only in rounds where a fix would win all of the
            # claim. With two ranks that is half of the rounds, and half is also the minimum, which applies to
            # a claim that a larger one hides.
            is_won = self._lost_ms[part] >= claim.size_ms[part]
            error_ms = error_ms * max(float(is_won.mean()), 1 / 2)
        recurs = isinstance(claim, Claim) and claim.recurs
        return price_of(self._rounds[part], self._lost_ms[part], error_ms, episodes * recurs)


def _level(price: Price, limits: Sequence[float]) -> int:
    level = sum(price.cost >= limit for limit in limits) - 1
    return level if price.sure >= limits[WARNING] else min(level, INFO)


def _share_of_run(rounds: Rounds, part: slice | Array) -> float:
    return float(rounds.weight[part] @ rounds.wall_ms[part] / (rounds.weight @ rounds.wall_ms))


def _step(rounds: Rounds, index: int) -> int:
    """The first step of round `index`, counted from 1. A fault in the first round is dated to step 1."""
    return int(rounds.first_step[index]) + 1 if index else 1

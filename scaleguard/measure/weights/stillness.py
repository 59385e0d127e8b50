"""Notices when a rank's optimizers step and its weights stay as they are."""

from dataclasses import dataclass

from ...records.weights import Stale, StaleCause
from ...records.wording import MAX_LISTED, printable
from .parameters import Optimizers, Parameter

# Weights count as still after this many updates that should have changed them.
MIN_UPDATES = 8
# The only evidence for these causes is the values read, and training may have changed only other rows.
_UNEXPLAINED = "no-change", "copies"


@dataclass(frozen=True)
class Suspicion:
    """Which weights might not be changing, and why, judged by the optimizers and not by the values."""

    cause: StaleCause
    keys: frozenset[str]
    names: tuple[str, ...] = ()  # the first few, where they are only a part of the model


@dataclass(frozen=True)
class Progress:
    """Where training stands at a look."""

    step: int
    updates: int
    rate: float | None
    suspect: Suspicion | None


def suspicion(parameters: list[Parameter], optimizers: Optimizers) -> Suspicion | None:
    """The weights to watch, and the likely cause if they do not change. None where nothing should change."""
    trainable = [one for one in parameters if one.tensor.requires_grad]
    live = [one for one in trainable if id(one.tensor) not in optimizers.copies]
    if not live or not optimizers.are_known:
        return None

    def of(cause: StaleCause, some: list[Parameter], is_a_part: bool = False) -> Suspicion:
        names = tuple(printable(one.name) for one in some[: MAX_LISTED * is_a_part])
        return Suspicion(cause, frozenset(one.key for one in some), names)

    left_out = [one for one in live if not one.is_held]
    unused = [one for one in trainable if not one.in_model and not one.has_gradient]
    holds_none = not any(one.in_model and one.is_held for one in live)
    fed = {one.optimizer for one in parameters if one.has_gradient}
    # Layers left out of the optimizer count as frozen on purpose, unless it holds similar unused tensors.
    are_replaced = sorted(one.tensor.ndim for one in left_out) == sorted(one.tensor.ndim for one in unused)
    if left_out and unused and (are_replaced or (holds_none and not fed)):
        return of("not-held", left_out) if holds_none else of("partly-held", left_out, is_a_part=True)
    if not fed:
        return of("no-gradients", live)
    if optimizers.rate == 0:
        return of("zero-rate" if optimizers.have_scheduler else "set-to-zero", live)
    if starved := [one for one in live if one.is_held and one.optimizer not in fed]:
        return of("no-gradients", starved, is_a_part=True)
    return of("copies" if holds_none and optimizers.copies else "no-change", live)


class Stillness:
    def __init__(self) -> None:
        self.result: Stale | None = None
        self.moves = False  # at the latest look
        # The sampled values do not change for no known reason, so whole tensors are summed.
        self.needs_whole_sums = False
        self._before = Progress(0, 0, None, None)
        self._still: set[str] = set()  # the keys that have been read twice since anything last moved
        self._moved_at: dict[str, int] = {}  # by key: the last step after which it was seen to have changed
        self._updates = 0

    def add(self, now: Progress, moved: dict[str, bool | None], are_whole: bool) -> None:
        """`moved` says by key whether a parameter has changed since it was last read, or None where its
        values are unknown."""
        before, self._before, suspect = self._before, now, now.suspect
        seen = {key: one for key, one in moved.items() if suspect is None or key in suspect.keys}
        self.moves = any(seen.values())
        self._moved_at |= {key: now.step for key, has_changed in moved.items() if has_changed}
        has_other_cause = suspect and before.suspect and suspect.cause != before.suspect.cause
        if suspect is None or has_other_cause or self.moves or None in seen.values():
            self.result, self.needs_whole_sums, self._still, self._updates = None, False, set(), 0
            return
        if are_whole == self.needs_whole_sums:
            self._still.update(seen)
        moved_at = max(self._moved_at.get(key, 0) for key in suspect.keys)
        # At the two ends of a schedule, an update may be too small for the weights' precision.
        is_rising = now.rate is not None and before.rate is not None and now.rate > before.rate
        is_scheduled = is_rising or (now.rate != before.rate and moved_at > 0)
        self._updates += (now.updates - before.updates) * (
            suspect.cause not in _UNEXPLAINED or not is_scheduled
        )
        if self._updates < MIN_UPDATES or not self._still >= suspect.keys:
            return
        if suspect.cause in _UNEXPLAINED and not self.needs_whole_sums:
            self.needs_whole_sums, self._still = True, set()
        else:
            count = len(suspect.keys) * bool(suspect.names)
            self.result = Stale(suspect.cause, moved_at + 1, self._updates, suspect.names, count)

"""Notices when a rank's optimizers step and its weights stay as they are."""

from dataclasses import dataclass

from ...records.weights import Stale, StaleCause
from ...records.wording import MAX_LISTED, printable
from .parameters import Optimizers, Parameter

# Weights count as still after this many updates that should have changed them.
MIN_UPDATES = 8


@dataclass(frozen=True)
class Suspicion:
    """Which weights might stand still, and why, from what can be read beside their values."""

    cause: StaleCause
    keys: frozenset[str]
    names: tuple[str, ...] = ()


def suspicion(parameters: list[Parameter], optimizers: Optimizers) -> Suspicion | None:
    """It is None where values that stay the same would prove nothing."""
    trainable = [one for one in parameters if one.tensor.requires_grad]
    live = [one for one in trainable if id(one.tensor) not in optimizers.copies]
    if not live or not optimizers.are_known:
        return None
    keys, outside = frozenset(one.key for one in live), [one for one in trainable if not one.in_model]
    left_out = [one for one in live if not one.is_held]
    holds_none = not any(one.in_model and one.is_held for one in live)
    # Leaving layers out of the optimizer freezes them, and is meant unless it holds unused tensors instead.
    if left_out and outside and not any(map(optimizers.was_fed, outside)):
        if holds_none:
            return Suspicion("not-held", keys)
        names = tuple(printable(one.name) for one in left_out[:MAX_LISTED])
        return Suspicion("partly-held", frozenset(one.key for one in left_out), names)
    if not optimizers.with_gradients:
        return Suspicion("no-gradients", keys)
    if optimizers.rate == 0:
        return Suspicion("zero-rate" if optimizers.have_scheduler else "set-to-zero", keys)
    if any(one.is_dense for one in live):  # Otherwise training may touch only rows that are not read.
        return Suspicion("copies" if holds_none and optimizers.copies else "no-change", keys)
    return None


class Stillness:
    def __init__(self) -> None:
        self.result: Stale | None = None
        self.moves = False  # at the latest look
        self._rate: float | None = None
        self._cause: StaleCause | None = None
        self._still: set[str] = set()  # the keys that have been read twice since anything last moved
        self._moved_at: dict[str, int] = {}  # by key: the last step after which it was seen to have changed
        self._updates = 0

    def add(
        self,
        step: int,
        updates: int,
        rate: float | None,
        suspect: Suspicion | None,
        moved: dict[str, bool | None],
    ) -> None:
        """`moved` says by key whether a parameter has changed since it was last read, or None where its
        values are unknown. `updates` have run since the last look."""
        before, self._rate = self._rate, rate
        seen = {key: one for key, one in moved.items() if suspect is None or key in suspect.keys}
        self.moves = any(seen.values())
        self._moved_at |= {key: step for key, has_changed in moved.items() if has_changed}
        if suspect is None or self.moves or None in seen.values():
            self.result, self._still, self._updates = None, set(), 0
            return
        self._still.update(seen)
        if suspect.cause != self._cause:
            self.result, self._cause, self._updates = None, suspect.cause, 0
        # At the two ends of a schedule, an update may be too small for the weights' precision.
        moved_at = max(self._moved_at.get(key, 0) for key in suspect.keys)
        is_rising = rate is not None and before is not None and rate > before
        is_scheduled = is_rising or (rate != before and moved_at > 0)
        self._updates += updates * (suspect.cause not in ("no-change", "copies") or not is_scheduled)
        if self._updates >= MIN_UPDATES and self._still >= suspect.keys:
            count = len(suspect.keys) * bool(suspect.names)
            self.result = Stale(suspect.cause, moved_at + 1, self._updates, suspect.names, count)

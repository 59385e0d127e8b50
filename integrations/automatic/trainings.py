"""Tracks the optimizers of a plain program's training: which weights they hold, and how many updates."""

import weakref
from typing import Any

from scaleguard.measure.core.passive import attribute

MAX_OPTIMIZERS = 256


class Optimizers:
    """The optimizers seen so far, each identified by a weak reference to its first weight."""

    def __init__(self) -> None:
        self._firsts: list[weakref.ref[Any]] = []

    @property
    def first_weights(self) -> list[Any]:
        return [weight for first in self._firsts if (weight := first()) is not None]

    def knows(self, optimizer: Any) -> bool:
        """Whether it has the weights of an earlier one."""
        weights = set(map(id, _weights_of(optimizer)))
        return any(id(first) in weights for first in self.first_weights)

    def add(self, optimizer: Any) -> None:
        if len(self._firsts) < MAX_OPTIMIZERS:
            self._firsts += map(weakref.ref, _weights_of(optimizer)[:1])


class Updates:
    def __init__(self) -> None:
        self.all = 0
        # A library may step an optimizer before any backward pass, just to make its state.
        self.after_backward = 0
        self._has_run_backward = False

    def backward_runs(self) -> None:
        self._has_run_backward = True

    def add(self) -> None:
        self.all += 1
        self.after_backward += self._has_run_backward


def _weights_of(optimizer: Any) -> list[Any]:
    groups = attribute(optimizer, "param_groups") or ()
    return [weight for group in groups for weight in dict.get(group, "params", ())]

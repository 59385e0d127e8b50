"""Cuts a loop into steps where no batch from a loader marks them."""

from collections.abc import Callable
from typing import Any

from ...records.steps import Flag
from ..core.instrument import Instrument, Rank


class OwnSteps(Instrument):
    """A step is a forward and a backward pass. In a pipeline it is all that leads to one update, since the
    stages run their passes in different orders. Either way it begins once the model is called again.
    """

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._begin: Callable[[None], object] | None = None
        self._by_update = self._is_over = False

    def start(self, begin: Callable[[None], object], by_update: bool) -> None:
        """`begin` begins a step without a batch. The first one begins now."""
        self._begin, self._by_update, self._is_over = begin, by_update, False
        begin(None)

    def model_is_called(self, module: Any, inputs: Any) -> None:
        if self._is_over and self._begin:
            self._is_over = False
            self._begin(None)

    def backward_begins(self, tensors: Any) -> None:
        """Begins a step if the model's call was not seen.

        It does so only after an update, since several backward passes may share one forward pass.
        """
        if self._is_over and self.recorder.flags & Flag.UPDATED:
            self.model_is_called(None, None)
            self.recorder.flag(Flag.BACKWARD)

    def backward_ends(self) -> None:
        self._is_over |= not (self._by_update or self.recorder.backward_depth)

    def optimizer_stepped(self, optimizer: Any) -> None:
        if not self._is_over and self._begin and not self.recorder.backward_depth:
            self._is_over = True
            if self._by_update:
                self.rank.tell("fetch_begins")
                self.recorder.step_is_over()
                self.rank.tell("step_returns")

    def close(self) -> None:
        self._begin = None

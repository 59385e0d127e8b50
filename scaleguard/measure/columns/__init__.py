"""The columns of a step beyond the core ones. Each file here defines one, and is found automatically."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar


class StepColumn(ABC):
    """One number for each step. Its methods run on the training thread, so they may only read clocks and
    what the batch has stored."""

    name: ClassVar[str]
    further: ClassVar[tuple[str, ...]] = ()  # the names of columns that the same reading fills

    def step_begins(self, batch: Any) -> None:  # noqa: B027
        """The step's batch has come. A column that reads it is estimated in brief steps."""

    def input_comes(self, inputs: Any) -> None:  # noqa: B027
        """The step has no batch, and calls its model with these. That may happen several times."""

    def further_values(self) -> tuple[float, ...]:
        return ()

    @abstractmethod
    def step_ends(self) -> float:
        """The value since the last call, which is never negative.

        The next batch has come, or the run is ending. Brief steps share one call.
        """

"""One finished run of the command, and the interface through which the search gets more of them."""

from dataclasses import dataclass
from typing import Protocol

from ..records.tuning import Settings
from .change import Seen
from .pairs import Steps


@dataclass(frozen=True)
class Measured:
    settings: Settings
    seen: Seen
    steps: Steps
    seconds: float  # from the start of the command to its end
    is_checked: bool = False
    is_whole_job: bool = False  # The command ended by itself.


class RunFailed(Exception):
    """The command crashed, hung or trained nothing. The text says which."""


class OutOfTime(Exception):
    """The budget ended during a run."""


class TooSlow(Exception):
    """The first run would take too much of the budget."""

    def __init__(self, step_s: float) -> None:
        self.step_s = step_s


class Runner(Protocol):
    def run(
        self, settings: Settings, steps: int, checked: bool, label: str, runs_left: int, limit_s: float
    ) -> Measured:
        """Run the command once. Raises RunFailed, also after `limit_s`, or OutOfTime."""

    def first_run(self, steps: int, training_s: float) -> Measured:
        """Run the unchanged command.

        Also raises TooSlow, if it would train for much longer than `training_s`.
        """

    def seconds_left(self) -> float: ...

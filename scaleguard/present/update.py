"""What a sink is, and what it is given."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ..analyse.run import Run
from ..records.report import Finding, Report


@dataclass(frozen=True, kw_only=True)
class Update:
    """The state of a run, as handed to every sink every few seconds."""

    report: Report  # over the whole run so far
    step: int  # steps recorded so far
    scalars: dict[str, float]  # means since the last update, by "chart/series"
    new_findings: list[Finding]  # those being said for the first time
    final: bool
    run: Run


class Sink(ABC):
    """Somewhere to log to. Subclass it and pass an instance in the `sinks` option.

    Both methods run on rank 0, on a thread of the sink's own. A sink that raises is dropped with one
    warning, and one that is slow misses updates.
    """

    @abstractmethod
    def write(self, update: Update) -> None:
        """Log `update`. The last one of a run has `final` set."""

    def close(self) -> None:  # noqa: B027
        """Called once after the last update of each run."""

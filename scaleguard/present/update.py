"""What a sink is, and what it is given."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO

import msgspec

from ..analyse.run import Run
from ..diagnose.catalogue import built_in_rules
from ..records.goodput import Goodput
from ..records.report import Alert, Finding, Report
from ..storage.segments import segment_paths
from ..storage.writer import META_FILE, REPORT_FILE, SERIES_FILE
from .cards import Card, card
from .page import write_page
from .scalars import scalars_since
from .view import View, run_view, run_words


@dataclass(frozen=True, kw_only=True)
class Update:
    """The state of a run, as handed to every sink every few seconds."""

    report: Report  # over the whole run so far
    step: int  # the number of steps recorded so far
    scalars: dict[str, float]  # means since the last update that this sink got, by "chart/series"
    new_findings: list[Finding]  # findings that are reported for the first time
    final: bool
    run: Run
    alerts: list[Alert] = field(default_factory=list)  # warnings that have opened, worsened or closed since
    open_findings: list[Finding] = field(default_factory=list)  # reported warnings that are still open
    job_step: int | None = None  # the count that the job's checkpoints keep, where there is one
    goodput: Goodput | None = None  # of the job so far, where this run is not its first attempt

    @property
    def trainer_step(self) -> int:
        """The step to log at. It is the trainer's own count, which allows for accumulation and resuming."""
        return self.run.trainer_step

    @cached_property
    def view(self) -> View:
        """The verdict, findings, plotly figures and tables that the HTML page shows."""
        return run_view(self.run, self.report)

    @cached_property
    def words(self) -> View:
        """`view` without its figures and tables, which is much cheaper to make."""
        return run_words(self.run, self.report)

    @property
    def rule_names(self) -> list[str]:
        """The names of all built-in rules, whether or not they have found anything."""
        return list(built_in_rules())

    def card(self, finding: Finding) -> Card:
        """A finding as the views word it, with the changes that it explains."""
        return card(
            finding, changes=next((own for cause, own in self.report.problems if cause == finding), [])
        )

    def scalars_since(self, earlier: "Update | None") -> dict[str, float]:
        """Like `scalars`, for a sink that logs less often: the means since `earlier`, or since warm-up."""
        if not (self.run.warmed_up or self.final):
            return {}
        totals = earlier.run.totals if earlier and earlier.run.warmed_up else None
        return scalars_since(totals, self.run, self.report, self.goodput)

    def write_page(self, file: IO[bytes], figures: bool = True) -> None:
        """Write the report as one HTML page that opens offline. The `figures` are nearly all of its 5 MB."""
        view = self.view
        if not figures:
            note = "This copy has no figures. `scaleguard report --html` draws them from the run's records."
            view = msgspec.structs.replace(view, figures=[], notes=[*view.notes, note])
        write_page(view, file)

    def record_files(self) -> list[Path]:
        """The files that `scaleguard report` reads. During the run, one may be gone before it is opened."""
        if self.report.run_dir is None:
            return []
        folder = Path(self.report.run_dir)
        named = [folder / name for name in (META_FILE, REPORT_FILE, SERIES_FILE)]
        return [*filter(Path.exists, named), *segment_paths(folder)]


class Sink(ABC):
    """A destination for logs. Subclass it and pass an instance in the `sinks` option.

    Both methods run on rank 0, on a thread of the sink's own. A sink that raises gets one warning, and is
    tried again after a growing pause. It misses updates meanwhile, as a slow one does, but their new findings
    and alerts come with the next update that it gets.
    """

    @abstractmethod
    def write(self, update: Update) -> None:
        """Log `update`. The last one of a run has `final` set."""

    def close(self) -> None:  # noqa: B027
        """Called once at the end of each run, however it ends, and even if `write` has raised."""

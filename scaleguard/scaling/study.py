"""A scaling study: the comparison of one command's runs, with the sizes that failed and a forecast."""

from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from ..diagnose.stored import diagnose_folder
from ..errors import ScaleGuardError
from ..records import wording
from ..storage.reader import RunFolder
from .compare import compare_folders
from .comparison import Comparison
from .forecast import forecast_run
from .job_runs import job_of
from .prediction import Forecast

# The forecast is for these multiples of the largest size.
BEYOND = (2, 4)


class FailedSize(Struct, frozen=True, kw_only=True):
    ranks: int
    reason: str
    log: str  # the file with all that the command printed

    @property
    def sentence(self) -> str:
        return (
            f"On {wording.count(self.ranks, 'rank')}, {self.reason.rstrip('.')}. Its output is in {self.log}."
        )


class Study(Comparison, frozen=True, kw_only=True):
    """`failures` has a sentence for each of `failed_sizes` too."""

    failed_sizes: list[FailedSize] = field(default_factory=list)
    forecast: Forecast | None = None
    folder: str = ""  # of the runs and their logs


def make_study(
    runs: Sequence[RunFolder],
    failed: Sequence[FailedSize],
    folder: str,
    notes: Sequence[str] = (),
    min_efficiency: float | None = None,
) -> Study:
    comparison = compare_folders(runs, min_efficiency)
    forecast, notes = forecast_beyond(comparison), [*notes, *comparison.notes]
    if forecast is None:
        notes.append(
            "There is no forecast: it needs a run whose ranks reduce gradients of different samples."
        )
    failures = [*(size.sentence for size in failed), *comparison.failures]
    comparison = replace(comparison, notes=notes, failures=failures)
    return Study(**asdict(comparison), failed_sizes=list(failed), forecast=forecast, folder=folder)


def forecast_beyond(comparison: Comparison) -> Forecast | None:
    """The forecast for larger sizes. A comparison keeps too little for that, so this reads its runs again."""
    largest_first = sorted(comparison.judged, key=lambda run: -run.world_size)
    try:
        runs = [diagnose_folder(RunFolder(run.run_dir))[0] for run in largest_first]
    except ScaleGuardError:  # A comparison may outlive its runs.
        return None
    if runs[0].meta.duplicates.groups:
        return None
    return forecast_run(job_of(runs), [runs[0].world_size * factor for factor in BEYOND])

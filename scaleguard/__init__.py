"""ScaleGuard says why a PyTorch job doesn't scale, whose fault it is, and what the fix would gain.

Put `scaleguard run --` in front of a training command. To leave it on, add the `ScaleGuardCallback` of
`scaleguard.integrations.lightning` or `.transformers`, attach the `ScaleGuardHandler` of `.ignite`, or put
your own loop under `watch`. The other names here are for reading results and for extending it.
"""

import importlib
from typing import TYPE_CHECKING

from . import imported as _imported  # noqa: F401

if TYPE_CHECKING:
    from .analyse.run import Run
    from .diagnose.rule import Rule
    from .diagnose.stored import read_report
    from .errors import ScaleGuardError
    from .goodput.folder import read_goodput
    from .integrations.plain import watch  # type: ignore[import-not-found,unused-ignore]
    from .present.update import Sink, Update
    from .probe.run import probe_links
    from .records.goodput import Goodput
    from .records.report import Alert, Finding, RankReport, Report
    from .scaling.compare import compare_runs
    from .scaling.forecast import forecast_scaling

__version__ = "0.2.0"
__all__ = [
    "Alert",
    "Finding",
    "Goodput",
    "RankReport",
    "Report",
    "Rule",
    "Run",
    "ScaleGuardError",
    "Sink",
    "Update",
    "compare_runs",
    "forecast_scaling",
    "probe_links",
    "read_goodput",
    "read_report",
    "watch",
]

# Loaded on first use: Lightning imports this package for every Trainer, wanted or not.
_HOMES = {
    "Alert": "records.report",
    "Finding": "records.report",
    "Goodput": "records.goodput",
    "RankReport": "records.report",
    "Report": "records.report",
    "Rule": "diagnose.rule",
    "Run": "analyse.run",
    "ScaleGuardError": "errors",
    "Sink": "present.update",
    "Update": "present.update",
    "compare_runs": "scaling.compare",
    "forecast_scaling": "scaling.forecast",
    "probe_links": "probe.run",
    "read_goodput": "goodput.folder",
    "read_report": "diagnose.stored",
    "watch": "integrations.plain",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)

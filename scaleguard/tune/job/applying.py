"""Applies the settings that `scaleguard run --apply` or `scaleguard tune` has handed to this process."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ...autostart import applied
from ...autostart.environment import APPLY, CHECKED, NOTES
from ...records.tuning import Value, value_text
from ..change import Change, all_changes
from ..settings_file import Saved
from . import loaders
from .faults import or_warn

if TYPE_CHECKING:
    from ...measure.loop import Setting
    from .witness import Witness

_chosen: list[tuple[Change, Value]] = []
_witness: "Witness | None" = None


@functools.cache
def imported(module: str) -> None:
    """The program has imported torch, which comes first, or a trainer."""
    global _witness
    if module == "torch":
        saved = Saved.from_json(os.environ[APPLY])
        loaders.DATASETS.update(saved.datasets)
        for name, value in saved.settings.items():
            applied.ask_for(name, value_text(value))
            _chosen.append((all_changes()[name], value))
        if NOTES in os.environ:  # The witness is installed first, so that its wrappers see the changed job.
            from .witness import Witness

            _witness = Witness(Path(os.environ[NOTES]), is_checked=CHECKED in os.environ)
    for change, value in _chosen:
        if change.module == module:
            with or_warn(f"apply {change.name}"):
                change.apply(value)


def run_begins(setting: "Setting") -> None:
    imported("torch")  # This has not run yet if a launcher replaced PYTHONPATH.
    # Some trainers begin their run before they open the loader, and the run is to describe the changed one.
    loaders.adjust_inside(setting.loader)
    for change, value in _chosen:
        with or_warn(f"apply {change.name}"):
            change.run_begins(value, setting)
    if _witness:
        _witness.run_begins()


def run_ends() -> None:
    if _witness:
        with or_warn("leave its notes on this trial"):
            _witness.write()

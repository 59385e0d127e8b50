"""Changes the options of the loaders that training reads from, as a pass over one begins.

A loader that is read without gradients is for validation, and stays as it is.
"""

import functools
import weakref
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from ...autostart import applied
from ...measure.core.passive import attribute, class_name
from ...measure.core.wrapping import Function, wrap
from ...measure.facts.loader import data_loader_in
from ...records.tuning import Settings, Value
from .datasets import state_of
from .faults import or_warn

DEFAULT_PREFETCH = 2
NEED_WORKERS = ("persistent_workers", "prefetch_factor")
# Only the loaders of these classes of data set are changed, or all where it is empty.
DATASETS: set[str] = set()

_options: Settings = {}
# For each loader whose workers persist because of us, this has its data set's state when they started.
_states: "weakref.WeakKeyDictionary[Any, list[object] | None]" = weakref.WeakKeyDictionary()
dataset_has_changed = False


def set_option(name: str, value: Value) -> None:
    _options[name] = value
    _install()


def is_for_training() -> bool:
    return torch.is_grad_enabled() and get_worker_info() is None


def adjust_inside(given: Any) -> None:
    with or_warn("change the loader"):
        if _options and (loader := data_loader_in(given)) is not None:
            _adjust(loader)


@functools.cache
def _install() -> None:
    wrap(DataLoader, "__iter__", _open)


def _open(original: Function, loader: Any, /) -> Any:
    with or_warn("change the loader"):
        if is_for_training() and _adjust(loader):
            for name in _options:
                if loader.num_workers or name not in NEED_WORKERS:
                    applied.took_effect(name)
        if loader in _states:
            _as_if_restarted(loader)
    return original(loader)


def _adjust(loader: Any) -> bool:
    if DATASETS and class_name(attribute(loader, "dataset")) not in DATASETS:
        return False
    own = vars(loader)  # A DataLoader refuses to have some of these attributes set once it is made.
    wanted = own | _options
    if wanted["num_workers"]:
        wanted["prefetch_factor"] = wanted["prefetch_factor"] or DEFAULT_PREFETCH
    else:
        wanted |= {"persistent_workers": False, "prefetch_factor": None, "timeout": 0}
    if wanted["persistent_workers"] and not own["persistent_workers"]:
        _states[loader] = None
    own.update(wanted)
    return True


def _as_if_restarted(loader: Any) -> None:
    """Makes persistent workers act like restarted ones, which the script was written for.

    It draws the seed that a restart would, or restarts them if the data set has changed.
    """
    global dataset_has_changed
    state, before = state_of(loader.dataset), _states[loader]
    _states[loader] = state
    if loader._iterator is None:
        return
    if state == before:
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    else:
        loader._iterator, dataset_has_changed = None, True

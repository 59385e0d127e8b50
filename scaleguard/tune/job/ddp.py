"""Changes the options of each DistributedDataParallel, whoever makes it."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ...autostart import applied
from ...measure.core.wrapping import Function, wrap
from ...records.tuning import Settings, Value
from .faults import or_warn

# Newer versions of torch have the second name, and warn of the first.
OLD_NAME, NEW_NAME = "broadcast_buffers", "forward_sync_buffers"

_options: Settings = {}


def set_option(name: str, value: Value) -> None:
    _options[name] = value
    _install()


def before_first_forward(name: str, action: Callable[[Any], None]) -> None:
    """Calls `action` on each DDP model before its first forward, once the script has set it up."""
    done: weakref.WeakSet[Any] = weakref.WeakSet()

    def forward(original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if model not in done:
            done.add(model)
            with or_warn(f"apply {name}"):
                action(model)
        return original(model, *args, **kwargs)

    wrap(DistributedDataParallel, "forward", forward)


@functools.cache
def _install() -> None:
    wrap(DistributedDataParallel, "__init__", _make)


def _make(original: Function, /, *args: Any, **kwargs: Any) -> None:
    with or_warn("change DistributedDataParallel"):
        signature = inspect.signature(original)
        given = signature.bind(*args, **kwargs).arguments | _options
        if OLD_NAME in _options and NEW_NAME in signature.parameters:
            given[NEW_NAME] = given.pop(OLD_NAME)
        args, kwargs = (given.pop("self"),), given
        for name in _options:
            applied.took_effect(name)
    original(*args, **kwargs)

"""What a found loop's loader and call stack say of the program around it."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

from scaleguard.measure.core.passive import attribute, class_names, module_name

LoaderRef = Callable[[], Any] | None


def data_of(loader: LoaderRef) -> int:
    found = loader() if loader else None
    # Accelerate's loaders keep the real one inside.
    inner = attribute(found, "base_dataloader")
    return id(attribute(found if inner is None else inner, "dataset"))


def trainer_of(loader: Any) -> str:
    if module_name(loader).startswith("accelerate."):
        return "accelerate"
    modules = ("lightning.fabric.fabric", "lightning_fabric.fabric")
    return "fabric" if any(frame.f_globals.get("__name__") in modules for frame in _frames()) else "torch"


def running_engine() -> Any:
    """The innermost Ignite engine that this code runs under."""
    for frame in _frames():
        if frame.f_globals.get("__name__") == "ignite.engine.engine":
            owner = frame.f_locals.get("self")
            if "Engine" in class_names(owner):
                return owner
    return None


def _frames() -> list[Any]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]

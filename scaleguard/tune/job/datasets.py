"""Reads what a data set has stored, without running any of its code."""

from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from ...measure.core import passive
from ...measure.core.memory import memory_of
from ...measure.core.passive import is_a

MAX_DEPTH, MAX_ITEMS, MAX_VISITS, MAX_ELEMENTS = 6, 32, 4096, 256
PLAIN = (bool, int, float, str, bytes, type(None))


def stored_in(*roots: Any) -> Iterator[Any]:
    """The values that `roots` lead to, the nearest first. The order is the same in every process."""
    queue, seen = [(root, 0) for root in roots], set()
    for value, depth in queue:
        yield value
        if type(value) in PLAIN or id(value) in seen or depth >= MAX_DEPTH or len(queue) > MAX_VISITS:
            continue
        seen.add(id(value))
        if is_a(value, list, tuple, dict):
            queue += [(item, depth + 1) for item in passive.items(value, MAX_ITEMS)]
        elif not is_a(value, type, ModuleType, FunctionType, torch.Tensor, np.ndarray):
            queue += [(item, depth + 1) for item in passive.attributes(value, MAX_ITEMS)]


def state_of(dataset: Any) -> list[object]:
    """A snapshot of the data set's attributes, to detect changes that its workers' copies would miss."""
    return list(map(_state, stored_in(dataset)))


def _state(value: Any) -> object:
    if type(value) in PLAIN:
        return value if value == value else "nan"
    if is_a(value, list, tuple):
        return passive.stored_length(value)
    is_shared = is_a(value, np.memmap) or (type(value) is torch.Tensor and value.is_shared())
    if is_a(value, torch.Tensor, np.ndarray) and not is_shared and (view := memory_of(value)) is not None:
        return view.shape, view.flat[:: max(view.size // MAX_ELEMENTS, 1)].tobytes()
    return id(value)

"""Finds the length of a data set without calling its `__len__`, which is the user's code."""

import dis
from types import FunctionType, WrapperDescriptorType
from typing import Any

import numpy as np
import torch

from ..core import passive
from ..core.passive import is_a

# Beside loading names and constants, a method that only looks a value up consists of these instructions.
_LOOKUP = ("RESUME", "NOP", "PUSH_NULL", "PRECALL", "CALL", "BINARY_SUBSCR", "RETURN_")
MAX_DEPTH = 8


def length_of(value: Any, depth: int = 0) -> int | None:
    """What `len(value)` would give, or None where that would take more than looking something up.

    Nearly every `__len__` is one expression such as `len(self.rows)`, `self.x.shape[0]` or `self.count`.
    Its instructions say which attributes to follow.
    """
    if is_a(value, torch.Tensor, np.ndarray):
        return shape[0] if (shape := passive.shape_of(value)) else None
    method = passive.class_attribute(value, "__len__")
    if type(method) is WrapperDescriptorType and method.__objclass__ in (
        list,
        tuple,
        dict,
        range,
        str,
        bytes,
    ):
        return int(method(value))
    if type(method) is not FunctionType or depth > MAX_DEPTH:
        return None
    instructions = [one for one in dis.get_instructions(method) if not one.opname.startswith(_LOOKUP)]
    if not instructions or not all(one.opname.startswith("LOAD_") for one in instructions):
        return None
    path = [one.argval for one in instructions]
    counted = path[0] == "len"
    if path[counted : counted + 1] != list(method.__code__.co_varnames[:1]):
        return None
    path = path[counted + 1 :]
    if path[-2:] in (["shape", 0], ["size", 0]):
        path, counted = path[:-2], True
    for key in path:
        value = _look_up(value, key)
    return length_of(value, depth + 1) if counted else value if type(value) is int else None


def _look_up(value: Any, key: object) -> Any:
    if type(value) is dict:
        return value.get(key)
    if type(key) is int and (type(value) is list or type(value) is tuple):
        return value[key] if -len(value) <= key < len(value) else None
    return passive.attribute(value, key) if type(key) is str else None

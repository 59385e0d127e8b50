"""Finds the length of a data set without letting its `__len__` cause side effects.

Nearly every `__len__` is arithmetic on stored attributes. So a copy of the method is called on a proxy that
can only look such values up. The copy has no globals, imports or closure variables. If the method needs more
than that, the length is unknown.
"""

from types import FunctionType, WrapperDescriptorType
from typing import Any, NoReturn

import numpy as np
import torch

from ...jobs_errors import reraise_if_the_jobs
from ..core import passive
from ..core.passive import is_a

MAX_DEPTH = 8
_SIZED = list, tuple, dict, range, str, bytes


def length_of(value: Any, depth: int = 0) -> int | None:
    """What `len(value)` would give, or None where that would take more than looking something up."""
    if is_a(value, torch.Tensor, np.ndarray):
        return shape[0] if (shape := passive.shape_of(value)) else None
    method = passive.class_attribute(value, "__len__")
    if type(method) is WrapperDescriptorType and method.__objclass__ in _SIZED:
        return int(method(value))
    if type(method) is not FunctionType or method.__closure__ or depth > MAX_DEPTH:
        return None
    # A method with an exception handler could catch a refusal and try again for ever.
    if getattr(method.__code__, "co_exceptiontable", None):
        return None
    names = _Names(len=len, min=min, max=max, int=int, __builtins__={})
    try:
        length = FunctionType(method.__code__, names)(_stand_in(value, names, depth))
    except Exception as error:
        reraise_if_the_jobs(error)
        return None
    # Python 3.10 has no such table, so the method may have caught a refusal and gone on to a default.
    return length if type(length) is int and length >= 0 and not names.has_refused else None


class _Names(dict[str, Any]):
    """The globals of the copied `__len__`."""

    has_refused = False

    def __missing__(self, name: str) -> NoReturn:
        self.refuse()

    def refuse(self) -> NoReturn:
        self.has_refused = True
        raise LookupError("only stored values can be read")


class _StandIn:
    __slots__ = ("state",)

    def __len__(self) -> int:
        value, names, depth = _state(self)
        return names.refuse() if (length := length_of(value, depth + 1)) is None else length

    def __getitem__(self, key: Any) -> Any:
        value, names, depth = _state(self)
        is_plain = type(value) is dict or type(value) is list or type(value) is tuple
        return _stand_in(value[key], names, depth) if is_plain else names.refuse()

    def __getattribute__(self, name: str) -> Any:
        value, names, depth = _state(self)
        if name in ("shape", "size") and is_a(value, torch.Tensor, np.ndarray):
            shape = passive.shape_of(value) or names.refuse()
            return shape if name == "shape" else shape.__getitem__
        found = passive.attribute(value, name)
        return names.refuse() if found is None else _stand_in(found, names, depth)

    def _refuse(self, *_: object) -> NoReturn:
        _state(self)[1].refuse()

    __setattr__ = __delattr__ = __eq__ = __hash__ = __iter__ = __str__ = _refuse


def _state(stand_in: _StandIn) -> tuple[Any, _Names, int]:
    return object.__getattribute__(stand_in, "state")  # type: ignore[no-any-return]


def _stand_in(value: Any, names: _Names, depth: int) -> Any:
    if type(value) is int or type(value) is bool or type(value) is str:
        return value
    stand_in = _StandIn()
    object.__setattr__(stand_in, "state", (value, names, depth))
    return stand_in

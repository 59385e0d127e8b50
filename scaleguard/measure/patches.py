"""Wraps methods for the length of a run, and puts them back.

Wrappers go on classes and modules, never on the user's objects, so those pickle and copy as before.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from threading import get_ident
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .recorder import Recorder

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]

_INHERITED = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._wrapped: set[tuple[int, str]] = set()

    def wrap(self, owner: Any, name: str, make: Wrap) -> bool:
        """Replace `owner.name` by `make(original)`, once. False where it does not exist or cannot be set."""
        if (id(owner), name) in self._wrapped:
            return True
        original = getattr(owner, name, None)
        own = vars(owner).get(name, _INHERITED) if original else None
        if not callable(original) or isinstance(own, staticmethod | classmethod):
            return False
        wrapper = functools.update_wrapper(make(original), original, updated=())
        try:
            setattr(owner, name, wrapper)
        except (AttributeError, TypeError):
            return False

        def undo() -> None:
            # If someone has wrapped our wrapper since, theirs stays; ours then only passes through.
            if vars(owner).get(name) is not wrapper:
                return
            if own is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, own)

        self._wrapped.add((id(owner), name))
        self._undo.append(undo)
        return True

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            with contextlib.suppress(Exception):
                self._undo.pop()()
        self._wrapped.clear()


def timed_as(recorder: Recorder, slot: int) -> Wrap:
    """Books the calls that the training thread makes to `slot`."""

    def make(original: Function) -> Function:
        def timed(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or recorder.thread != get_ident():
                return original(*args, **kwargs)
            previous = recorder.enter(slot, True)
            try:
                return original(*args, **kwargs)
            finally:
                recorder.enter(previous)

        return timed

    return make


def hide_from_compiler(*packages: str) -> None:
    """Keep torch.compile from compiling our functions when a compiled step calls them after a graph break.

    Those that it meets while tracing see `is_dynamo_compiling()` and step aside by themselves.
    """
    frames: Any = getattr(torch._C._dynamo, "eval_frame", None)
    if hasattr(frames, "set_code_exec_strategy"):
        skip_self = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)

        def skip(code: CodeType) -> None:
            frames.set_code_exec_strategy(code, skip_self)
    else:
        skip = frames.skip_code
    for name, module in list(sys.modules.items()):
        if name.startswith(packages):
            for code in _code_in(list(vars(module).values()), name):
                skip(code)


def _code_in(values: list[Any], module: str) -> Iterator[CodeType]:
    for value in values:
        if isinstance(value, CodeType):
            yield value
            yield from _code_in(list(value.co_consts), module)
        elif isinstance(value, property):
            yield from _code_in([value.fget], module)
        elif isinstance(value, FunctionType) and value.__module__ == module:
            yield from _code_in([value.__code__], module)
        elif isinstance(value, type) and value.__module__ == module:
            yield from _code_in(list(vars(value).values()), module)

"""Wraps methods for the length of a run, and puts them back.

Wrappers go on classes and modules, never on the user's objects, so those pickle and copy as before.
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from threading import get_ident
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ...jobs_errors import reraise_if_the_jobs
from .passive import defining_class
from .recorder import Recorder

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]

# The classes of these packages are always pickled by name, so their methods never are.
LIBRARIES = ("torch.", "lightning.", "pytorch_lightning.", "ignite.", "transformers.")


class Patches:
    def __init__(self, missing: Callable[[str, tuple[str, ...]], None]) -> None:
        """`missing` is told the name of what could not be wrapped, and the phases that depend on it."""
        self.missing = missing
        self._undo: list[Callable[[], object]] = []
        self._wrapped: set[tuple[int, str]] = set()

    def require(self, owner: Any, name: str, make: Wrap, *phases: str) -> bool:
        """Like `wrap`, but a failure is reported, and `phases` then count as not measured."""
        if not (done := self.wrap(owner, name, make)):
            self.missing(f"{owner.__name__}.{name}" if owner else name, phases)
        return done

    def wrap(self, owner: Any, name: str, make: Wrap) -> bool:
        """Replace a module's function or a class's method by `make(original)`, once.

        A method is replaced in the class that defines it. The result is False where there is no such
        function, or where it cannot be replaced.
        """
        home: Any = owner if isinstance(owner, ModuleType) else owner and defining_class(owner, name)
        if (id(home), name) in self._wrapped:
            return True
        own, original = vars(home).get(name) if home else None, getattr(home, name, None)
        if own is None or not callable(original) or isinstance(own, staticmethod | classmethod):
            return False
        wrapper: Any = functools.update_wrapper(make(original), original, updated=())
        if isinstance(home, type) and not home.__module__.startswith(LIBRARIES):
            wrapper = _PicklesAsOriginal(wrapper, own)
        # If someone has wrapped our wrapper by then, theirs stays and ours only passes calls through.
        self._undo.append(lambda: setattr(home, name, own) if vars(home).get(name) is wrapper else None)
        try:
            setattr(home, name, wrapper)
        except (AttributeError, TypeError) as error:
            reraise_if_the_jobs(error)
            return False
        self._wrapped.add((id(home), name))
        return True

    def on_undo(self, action: Callable[[], object]) -> None:
        """`action` may be run twice, if an interrupt lands in it."""
        self._undo.append(action)

    def undo(self) -> None:
        """Put everything back. An exception, such as a Ctrl-C, is raised only after all that is done."""
        failure, retried = None, None
        while self._undo:
            try:
                while self._undo:
                    self._undo[-1]()
                    self._undo.pop()
            except BaseException as error:
                if retried == len(self._undo):
                    self._undo.pop()
                failure, retried = failure or error, len(self._undo)
        self._wrapped.clear()
        if failure:
            raise failure


class _PicklesAsOriginal:
    """A wrapper in a class of the user's. cloudpickle stores such a class with all its methods."""

    def __init__(self, wrapper: Function, original: object) -> None:
        self._wrapper, self._original = wrapper, original

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self._wrapper if instance is None else MethodType(self._wrapper, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._original,), 0)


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

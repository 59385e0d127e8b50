"""The one way in which a method is wrapped.

Wrappers go on classes and modules, never on the user's objects, so those pickle and copy as before.
"""

import functools
import operator
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from ...jobs_errors import reraise_if_the_jobs
from .passive import defining_class

Function = Callable[..., Any]
Undo = Callable[[], object]

# The classes of these packages are always pickled by name, so their methods never are.
LIBRARIES = ("torch.", "lightning.", "pytorch_lightning.", "ignite.", "transformers.", "accelerate.")


def always() -> bool:
    return True


def home_of(owner: Any, name: str) -> Any:
    """The module itself, or the class that defines the method."""
    return owner if isinstance(owner, ModuleType) else owner and defining_class(owner, name)


def wrap(
    owner: Any,
    name: str,
    around: Function,
    when: Callable[[], bool] = always,
    on_undo: Callable[[Undo], None] | None = None,
) -> bool:
    """Have `around(original, *arguments)` run in place of a class's method or a module's function.

    The original runs alone unless `when()` holds, and whenever torch.compile traces the call. `on_undo` is
    given a function that puts it back. The result is False where it is missing or cannot be replaced.
    """

    def make(original: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or (when is not always and not when()):
                return original(*args, **kwargs)
            return around(original, *args, **kwargs)

        return call

    return replace(owner, name, make, on_undo)


def replace(
    owner: Any, name: str, make: Callable[[Function], Function], on_undo: Callable[[Undo], None] | None = None
) -> bool:
    """Like `wrap`, but `make(original)` itself takes the method's place, which saves calls in every step.

    That function must only call the original while `is_dynamo_compiling()`, and after the run has ended.
    """
    home = home_of(owner, name)
    own, original = vars(home).get(name) if home else None, getattr(home, name, None)
    if own is None or not callable(original) or isinstance(own, staticmethod | classmethod):
        return False
    wrapper: Any = functools.update_wrapper(make(original), original, updated=())
    if isinstance(home, type) and not f"{home.__module__}.".startswith(LIBRARIES):
        wrapper = _PicklesAsOriginal(wrapper, own)
    if on_undo:
        # If someone has wrapped our wrapper by then, theirs stays and ours only passes calls through.
        on_undo(lambda: setattr(home, name, own) if vars(home).get(name) is wrapper else None)
    try:
        setattr(home, name, wrapper)
    except (AttributeError, TypeError) as error:
        reraise_if_the_jobs(error)
        return False
    return True


class _PicklesAsOriginal:
    """A wrapper that pickles as the original method, since cloudpickle stores a user's class by value."""

    def __init__(self, wrapper: Function, original: object) -> None:
        self._wrapper, self._original = wrapper, original

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        return self._wrapper if instance is None else MethodType(self._wrapper, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._original,), 0)

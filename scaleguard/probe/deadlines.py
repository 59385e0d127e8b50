"""Bounds the calls into torch that outlast their own timeouts, and tidies torch's errors."""

import re
from collections.abc import Callable
from typing import TypeVar

from .. import background

T = TypeVar("T")


def within(limit_s: float, call: Callable[[], T]) -> T:
    """The result of `call`. After `limit_s`, it is left running on its thread and RuntimeError is raised.

    A store's client waits for ever for a server that froze or lost power.
    """
    try:
        return background.within(limit_s, call)
    except TimeoutError as error:
        raise RuntimeError(str(error)) from None


def first_line(error: Exception) -> str:
    """The error without its C++ source lines, its stack and gloo's general advice."""
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return re.sub(r"\[[^\]]*\.(cc|cpp|h):\d+\] | This is typically caused.*", "", line)

"""Tells an exception that the job's signal handler raised inside our code from a fault of our own."""

import functools
import signal
import traceback
from itertools import pairwise
from types import CodeType, FrameType, FunctionType, MethodType


def reraise_if_from_signal(error: BaseException) -> None:
    """Call this first in every `except` clause on the training thread.

    Python runs a signal handler inside whatever code is executing, so a timeout or a pre-emption that the
    job raises from one would otherwise be swallowed as a fault of ours.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if len(frames) > 1:
        handlers = [_code_of(signal.getsignal(number)) for number in signal.valid_signals()]
        if any(inner.f_code in handlers or _was_given(inner, outer) for outer, inner in pairwise(frames)):
            raise error


def _code_of(handler: object) -> CodeType | None:
    while type(handler) is functools.partial or type(handler) is MethodType:
        handler = handler.func if isinstance(handler, functools.partial) else handler.__func__
    return handler.__code__ if type(handler) is FunctionType else None


def _was_given(inner: FrameType, outer: FrameType) -> bool:
    """A handler gets the frame that it interrupted. That shows it even after it has unregistered itself."""
    values = list(inner.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value[:3]]
    return any(value is outer for value in values)

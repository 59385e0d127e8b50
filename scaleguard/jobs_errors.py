"""Tells the job's own exceptions that surface inside our code from a fault of ours."""

import functools
import signal
import traceback
from itertools import pairwise
from types import CodeType, FrameType, FunctionType, MethodType

# CUDA reports a kernel's fault in whichever call comes next. Our few copies cannot cause these.
KERNEL_FAULTS = (
    "device-side assert",
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "invalid program counter",
    "hardware stack error",
    "not supported on global/shared address space",
    "unspecified launch failure",
    "launch timed out",
    "uncorrectable",
    "peer GPU memory",
)


def is_kernel_fault(error: BaseException | None) -> bool:
    text = error.args[0] if isinstance(error, RuntimeError) and error.args else None
    # The lines after the first mention device-side assertions in every CUDA error.
    first = text.partition("\n")[0] if type(text) is str else ""
    return first.startswith(("CUDA ", "HIP ")) and any(words in first for words in KERNEL_FAULTS)


def reraise_if_the_jobs(error: BaseException) -> None:
    """Re-raises `error` if it is the job's own. Call it first in every `except` on the training thread.

    Python runs a signal handler inside whatever code is executing, so a timeout or a pre-emption that the job
    raises from one would otherwise be swallowed as a fault of ours. So would the error of one of its kernels.
    That is raised unless it only repeats one that is already propagating to the program.
    """
    if is_kernel_fault(error) and not is_kernel_fault(error.__context__):
        raise error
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
    """Whether `inner` got the frame `outer` as an argument, as a signal handler does.

    This finds a handler even after it has unregistered itself.
    """
    values = list(inner.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value[:3]]
    return any(value is outer for value in values)

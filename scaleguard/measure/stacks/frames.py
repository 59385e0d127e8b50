"""Reads another thread's stack, and tells the user's code in it from the libraries'."""

import os
import sys
from collections.abc import Iterator
from functools import lru_cache
from threading import get_ident
from types import FrameType

from ...background import current_frames
from ...records.stacks import OWN_MARK, Frame
from ...records.wording import printable

# A stack is identified by this many of the user's innermost frames.
MAX_OWN_FRAMES = 5
# A stack is shown whole up to this depth, which only recursion reaches. A deeper one loses its middle.
MAX_SHOWN_FRAMES = 160
# These count as libraries even where they are installed from a checkout.
LIBRARIES = {
    "torch",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "ignite",
    "transformers",
    "accelerate",
}
# These modules are on the stack only while torch compiles. Compiled code runs through other modules.
COMPILER = {"torch._dynamo.convert_frame", "torch._inductor.compile_fx", "torch._inductor.async_compile"}
# These functions of torch and Triton compile or tune, in modules that run compiled code too.
COMPILING = {
    "_wrapped_bw_compiler",
    "autotune_to_one_config",
    "coordinate_descent_tuning",
    "precompile",
    "compile",
}
# This is the name of the functions in `compile_fx` that replay a CUDA graph.
REPLAYING = "run"
# A forked loader worker still has its parent's frames beyond this function.
WORKER_LOOP = "_worker_loop"
_COMPREHENSIONS = {"<genexpr>", "<listcomp>", "<dictcomp>", "<setcomp>"}
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OURS, _LIBRARY, _OWN = range(3)
_MAX_KNOWN_FILES = 8192

# This is a frame as a sampler keeps it: the function, the file, the line and whether it is the user's own.
Line = tuple[str, str, int, bool]
Stack = tuple[Line, ...]

_kinds: dict[str, int] = {}  # by file


def frames_of(*threads: int | None) -> list[FrameType]:
    """The frames of `threads`, innermost first. A thread that runs on behalf of another comes before it.

    A frame keeps its variables alive, so the caller lets go of these before it does anything that blocks.
    """
    # This function's own frame would make a cycle with the result.
    tops, frames = current_frames() | {get_ident(): sys._getframe(1)}, []
    for thread in dict.fromkeys(threads):
        frame = tops.get(thread or 0)
        while frame is not None:
            frames.append(frame)
            frame = None if frame.f_code.co_name == WORKER_LOOP else frame.f_back
    return frames


def stack_of(frames: list[FrameType]) -> Stack:
    """The user's innermost frames, outermost first, and then the library frame that is running, if any.

    A frame of the standard library, such as a wait in `select`, is replaced by the library that called it.
    """
    lines: list[Line] = []
    for frame in frames:
        code = frame.f_code
        kind = _kinds.get(code.co_filename) or _kind_of(frame)
        if code.co_name in _COMPREHENSIONS:
            continue
        if (
            kind == _LIBRARY
            and len(lines) == 1
            and _is_standard(lines[0][1])
            and not _is_standard(code.co_filename)
        ):
            lines.clear()
        if kind == _OWN or (kind == _LIBRARY and not lines):
            lines.append((code.co_name, code.co_filename, frame.f_lineno or 0, kind == _OWN))
            if len(lines) > MAX_OWN_FRAMES:
                break
    return tuple(reversed(lines))


@lru_cache(maxsize=1024)
def as_record(line: Line) -> Frame:
    return Frame(function=printable(line[0]), file=printable(line[1]), line=line[2], own=line[3])


def own_place(frames: list[FrameType]) -> Frame | None:
    """The user's innermost frame."""
    return next((as_record(line) for line in reversed(stack_of(frames)) if line[3]), None)


def shown(frames: list[FrameType]) -> tuple[str, ...]:
    """The stack for a person to read, innermost last. The user's frames are marked, and ours left out."""
    lines = [
        printable(f"{_marked_file(frame)}:{frame.f_lineno} in {frame.f_code.co_name}")
        for frame in reversed(frames)
        if _kind_of(frame) != _OURS
    ]
    if len(lines) > MAX_SHOWN_FRAMES:
        half = MAX_SHOWN_FRAMES // 2
        lines[half:-half] = [f"({len(lines) - 2 * half:,} more frames)"]
    return tuple(lines)


def _marked_file(frame: FrameType) -> str:
    """The frame's file, marked if it is the user's. An installed library's path starts at its package."""
    file = frame.f_code.co_filename
    return OWN_MARK + file if is_own(frame) else file.rpartition(f"-packages{os.sep}")[2]


def module_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if type(name) is str else ""


def is_compiling(frames: list[FrameType]) -> bool:
    return any(
        (module in COMPILER and function != REPLAYING)
        or (function in COMPILING and module.startswith(("torch.", "triton.")))
        for module, function in ((module_of(frame), frame.f_code.co_name) for frame in frames)
    )


def is_own(frame: FrameType) -> bool:
    return _kind_of(frame) == _OWN


def library_frames(frames: list[FrameType]) -> Iterator[tuple[str, str, FrameType]]:
    """Each library frame with its module and function. Lightning's packages are all spelled "lightning"."""
    for frame in frames:
        if _kind_of(frame) == _LIBRARY:
            module = (
                module_of(frame)
                .replace("pytorch_lightning", "lightning")
                .replace("lightning.pytorch", "lightning")
            )
            yield module, frame.f_code.co_name, frame


@lru_cache(maxsize=1024)
def _is_standard(file: str) -> bool:
    return file.startswith((_STANDARD_LIBRARY, "<frozen ")) and "-packages" not in file


def _kind_of(frame: FrameType) -> int:
    file = frame.f_code.co_filename
    if file not in _kinds:
        if len(_kinds) >= _MAX_KNOWN_FILES:
            _kinds.clear()
        package = module_of(frame).partition(".")[0]
        installed = "site-packages" in file or "dist-packages" in file or file.startswith(_STANDARD_LIBRARY)
        # A name such as "<frozen os>" or "<string>" is generated code, unless it is that of a prompt.
        generated = file.startswith("<") and not file.startswith(
            ("<stdin", "<python-input", "<ipython-input")
        )
        is_library = installed or generated or package in LIBRARIES
        _kinds[file] = (
            _OURS if package == "scaleguard" and not generated else _LIBRARY if is_library else _OWN
        )
    return _kinds.get(file, _LIBRARY)

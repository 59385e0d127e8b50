"""Keeps torch.compile away from our code."""

import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

_frames: Any = getattr(torch._C._dynamo, "eval_frame", None)
_watch_frames = getattr(_frames, "set_eval_frame", lambda _: None)


def hide_from_compiler(*packages: str) -> None:
    """Keep torch.compile from compiling our functions when a compiled step calls them after a graph break.

    Those that it traces check `is_dynamo_compiling()` and skip their measuring.
    """
    frames = _frames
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


def unseen_by_compiler(function: Callable[..., Any], /, *args: Any) -> Any:
    """Call `function`, and hide all that it calls too. `torch.compiler.disable` would import the compiler."""
    watching = _watch_frames(None)
    try:
        return function(*args)
    finally:
        _watch_frames(watching)


def compiled_autograd() -> bool:
    """Whether compiled autograd is on, which would trace a hook of ours into its graph."""
    return bool(
        getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)
    )

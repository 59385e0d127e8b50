"""Tells whether a stuck program is inside its training loop, where there is no trainer to ask."""

import ast
import linecache
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

from ..core.instrument import Instrument, Rank
from ..stacks.frames import frames_of, is_own


class StepLoop(Instrument):
    """Finds the training loop: the innermost `for` or `while` statement around the first call of backward."""

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._calls: list[tuple[CodeType, int]] | None = None  # the user's, innermost first
        self._sources: dict[str, list[str]] = {}
        self._loop: tuple[CodeType | None, range] | None = None

    def backward_begins(self, tensors: Any) -> None:
        if self._calls is None:
            self._calls = [
                (frame.f_code, frame.f_lineno) for frame in frames_of(get_ident()) if is_own(frame)
            ]

    def read_sources(self) -> None:
        """Cache the user's source files. The background thread does so early, as they may be edited later."""
        if self._calls and not self._sources:
            self._sources = {
                code.co_filename: linecache.getlines(code.co_filename) for code, _ in self._calls
            }

    def holds(self, frames: list[FrameType]) -> bool:
        """Whether `frames` are inside the training loop. It is False where the source cannot be read."""
        if self._loop is None and self._sources:
            self._loop = self._find()
        code, lines = self._loop or (None, range(0))
        return any(frame.f_code is code and frame.f_lineno in lines for frame in frames)

    def _find(self) -> tuple[CodeType | None, range]:
        for code, line in self._calls or ():
            try:
                tree = ast.parse("".join(self._sources[code.co_filename]))
            except (SyntaxError, ValueError, RecursionError):
                break
            loops = (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While))
            spans = [range(loop.lineno, (loop.body[-1].end_lineno or 0) + 1) for loop in loops]
            # A loop around the function's own definition is no part of it.
            if around := [span for span in spans if line in span and span.start >= code.co_firstlineno]:
                return code, min(around, key=len)
        return None, range(0)

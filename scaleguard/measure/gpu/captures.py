"""Tracks whether any thread is capturing a CUDA graph, during which the clock must not touch its events."""

from typing import Any

import torch

from ..core.instrument import Instrument, Rank
from ..core.wrapping import Function, always
from .clock import DeviceClock


class Captures(Instrument):
    def __init__(self, rank: Rank, clock: DeviceClock) -> None:
        super().__init__(rank)
        self._graph, self._open = clock.cuda.CUDAGraph, clock.captures

    def install(self) -> None:
        self.patches.on_undo(self._open.clear)
        newer = getattr(getattr(torch, "accelerator", None), "Graph", None)
        for name, around in (("capture_begin", self._begin), ("capture_end", self._end)):
            self.patches.require(self._graph, name, around, when=always)
            self.patches.wrap(newer, name, around, always)

    def _begin(self, original: Function, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._open.add(id(graph))
        try:
            return original(graph, *args, **kwargs)
        except BaseException:
            self._open.discard(id(graph))
            raise

    def _end(self, original: Function, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(graph, *args, **kwargs)
        finally:
            self._open.discard(id(graph))

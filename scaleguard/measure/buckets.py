"""In a single process: when backward completes each bucket that DDP would make. A forecast needs it.

Nothing is put on the model. For a few warm-up steps, the nodes of that one backward's graph that store a
gradient read the clock, and their hooks are removed when it ends.
"""

import statistics
from functools import partial
from typing import Any

import torch

from .clocks import Clock
from .model import BUCKET_BYTES, FIRST_BUCKET_BYTES

# The first steps allocate and tune. The median of these three shrugs off one hiccup.
TIMED_STEPS = range(3, 6)
# A GPU that lags has reached their marks by then.
LAST_STEP = 64
# Walking a larger graph in Python would be felt.
MAX_NODES = 50_000


class BucketTimes:
    def __init__(self, clock: Clock) -> None:
        """`clock` is for this alone, since reading a GPU's marks uses them up."""
        self.buckets: tuple[tuple[int, ...], tuple[float, ...]] = (), ()  # bytes, and shares of backward
        self._clock = clock
        self._marks: list[Any] = []
        self._sizes: list[int] = []  # of the buckets so far
        self._readings: list[list[float]] = []
        self._open = False

    def backward_begins(self, tensors: Any, step: int) -> list[Any]:
        """Returns the hooks' handles, to remove when backward ends."""
        if self._marks:
            self._read()
        if step not in TIMED_STEPS or self._marks:
            return []
        handles = [
            node.register_hook(partial(self._stored, node.variable.numel() * node.variable.element_size()))
            for node in _gradient_nodes(tensors)
        ]
        if handles:
            self._clock.next_step()
            self._marks, self._sizes, self._open = [self._clock.mark()], [], False
        return handles

    def backward_ends(self) -> None:
        self._marks.append(self._clock.mark())

    def _stored(self, bytes_: int, *_: Any) -> None:
        if not self._open:
            self._sizes.append(0)
        self._sizes[-1] += bytes_
        self._open = self._sizes[-1] < (BUCKET_BYTES if len(self._sizes) > 1 else FIRST_BUCKET_BYTES)
        if not self._open:
            self._marks.append(self._clock.mark())

    def _read(self) -> None:
        if (times := self._clock.read(self._marks)) is None:
            return
        self._marks = []
        if times[-1] > times[0]:
            shares = [(time - times[0]) / (times[-1] - times[0]) for time in times[1 : len(self._sizes) + 1]]
            alike = self._readings if tuple(self._sizes) == self.buckets[0] else []
            self._readings = [*alike, shares]
            self.buckets = (
                tuple(self._sizes),
                tuple(map(statistics.median, zip(*self._readings, strict=True))),
            )


def _gradient_nodes(tensors: Any) -> list[Any]:
    """None where the graph is too large, or compiled: under DDP it would be cut at the buckets."""
    roots = tensors if isinstance(tensors, list | tuple) else [tensors]
    found = list({root.grad_fn for root in roots if getattr(root, "grad_fn", None) is not None})
    seen = set(found)
    for node in found:
        if len(found) > MAX_NODES or "Compiled" in type(node).__name__:
            return []
        for below, _ in node.next_functions:
            if below is not None and below not in seen:
                seen.add(below)
                found.append(below)
    return [node for node in found if isinstance(getattr(node, "variable", None), torch.nn.Parameter)]

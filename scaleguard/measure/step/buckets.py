"""Times when backward in a single process completes each bucket that DDP would make, for a forecast.

It also notes what DDP would reduce in a step with several backward passes, such as a GAN's.

Nothing is put on the model. For a few warm-up steps, the nodes of that one backward's graph that store a
gradient read the clock, and their hooks are removed when it ends.
"""

import statistics
import time
from functools import partial
from typing import Any

import torch

from ...records.phases import BACKWARD
from ..core.instrument import Instrument, Rank
from ..core.passive import bytes_in, graph_nodes, is_a
from ..facts.model import BUCKET_BYTES, FIRST_BUCKET_BYTES, default_buckets
from ..gpu.clock import DeviceClock

# The first steps allocate and tune. The median of these three ignores one outlier.
TIMED_STEPS = range(3, 6)
# If the first five steps differ, passes are counted for this many, to cover whole cycles of a GAN's updates.
COUNTED_STEPS = 20
# By this step, even a GPU that lags behind its host has reached the marks of the timed steps.
LAST_STEP = 64
# Walking a larger graph in Python would delay the step noticeably.
MAX_NODES = 50_000
MAX_PASSES = 64


class BucketTimes(Instrument):
    def __init__(self, rank: Rank, device: DeviceClock | None) -> None:
        """`device` must not be shared, since reading its marks removes them."""
        super().__init__(rank)
        self._hooks: list[Any] = []
        self._default: tuple[int, ...] = ()  # the buckets that the order of the parameters gives
        self._described: object = None  # the description of the model that those were made for
        self._buckets: tuple[tuple[int, ...], tuple[float, ...]] = (), ()  # bytes, and shares of backward
        self._device = device
        self._times: list[float] = []  # on the host
        self._sizes: list[int] = []  # of the buckets so far
        self._readings: list[list[float]] = []
        self._open = False
        self._passes = 0.0, 0.0  # as `backward_passes` and `backward_bytes` in Counters
        self._reached: dict[int, list[tuple[int, int]]] = {}  # by step and pass: which parameters, and bytes

    def backward_begins(self, tensors: Any) -> None:
        recorder, step = self.recorder, self.recorder.steps
        if step > LAST_STEP or recorder.backward_depth > 1 or recorder.held is not None:
            return
        if self._times:
            self._read()
        if step >= TIMED_STEPS.stop and (step > COUNTED_STEPS or not self._passes[0]):
            return
        nodes = gradient_nodes(tensors)
        if len(self._reached.get(step, ())) < MAX_PASSES:
            self._count_pass(nodes, step)
        if nodes and step in TIMED_STEPS and not self._times:
            self._hooks = [
                node.register_hook(partial(self._stored, bytes_in(node.variable))) for node in nodes
            ]
            if self._device:
                self._device.next_step()
            self._sizes, self._open = [], False
            self._mark()

    def backward_ends(self) -> None:
        if self._hooks and not self.recorder.backward_depth:
            while self._hooks:
                self._hooks.pop().remove()
            self._mark()

    def step_ends(self) -> None:
        if (facts := self.rank.facts).latest.model is not self._described:
            self._described = facts.latest.model
            self._default = facts.attempt("describe the model", lambda: default_buckets(facts.models()), ())

    def counters(self) -> dict[str, Any]:
        sizes, ready = self._buckets
        # A backward that reached only part of the model, as under reentrant checkpointing, tells too little.
        if sum(sizes) != sum(self._default):
            sizes, ready = self._default, ()
        passes, size = self._passes
        return {
            "bucket_bytes": sizes,
            "bucket_ready": ready,
            "backward_passes": passes,
            "backward_bytes": size,
        }

    def _mark(self) -> None:
        self._times.append(time.perf_counter())
        if self._device:
            self._device.mark(BACKWARD, self._times[-1])

    def close(self) -> None:
        if self._device:
            self._device.close()

    def _count_pass(self, nodes: list[Any], step: int) -> None:
        parameters = [node.variable for node in nodes]
        self._reached.setdefault(step, []).append(
            (hash(frozenset(map(id, parameters))), bytes_in(parameters))
        )
        # Passes that all reach the same parameters are micro-batches, which need only one reduction.
        steps = [passes if len(set(passes)) > 1 else passes[:1] for passes in self._reached.values()]
        takes_turns = len({passes[0] for passes in steps}) == 2
        if takes_turns or max(map(len, steps)) > 1:
            sizes = [size for passes in steps for _, size in passes]
            self._passes = len(sizes) / len(steps), sum(sizes) / len(steps)
        else:
            self._passes = 0.0, 0.0

    def _stored(self, bytes_: int, *_: Any) -> None:
        if not self._open:
            self._sizes.append(0)
        self._sizes[-1] += bytes_
        self._open = self._sizes[-1] < (BUCKET_BYTES if len(self._sizes) > 1 else FIRST_BUCKET_BYTES)
        if not self._open:
            self._mark()

    def _read(self) -> None:
        times = self._times
        if device := self._device:
            device.poll(times[-1])
            if len(device.reached) < len(times):
                return
            times = [device.reached.popleft().device_s for _ in times]
        self._times = []
        if times[-1] > times[0]:
            shares = [(at - times[0]) / (times[-1] - times[0]) for at in times[1 : len(self._sizes) + 1]]
            alike = self._readings if tuple(self._sizes) == self._buckets[0] else []
            self._readings = [*alike, shares]
            self._buckets = (
                tuple(self._sizes),
                tuple(map(statistics.median, zip(*self._readings, strict=True))),
            )


def gradient_nodes(tensors: Any, kind: type = torch.nn.Parameter) -> list[Any]:
    """The nodes that store a gradient. A compiled graph gives none, since DDP would cut it differently."""
    found = graph_nodes(tensors, MAX_NODES)
    if len(found) > MAX_NODES or any("Compiled" in type(node).__name__ for node in found):
        return []
    return [node for node in found if is_a(getattr(node, "variable", None), kind)]

"""Adds up the FLOPs of the backward passes in two warm-up steps."""

from collections import defaultdict
from typing import Any

from ...jobs_errors import reraise_if_the_jobs
from ...records.splitting import HALF, Flops
from ..core.instrument import Instrument, Rank
from ..core.passive import graph_nodes, unobserved
from ..facts.model import parameters_of
from .products import UncountableError, is_on_a_shard, precision_of, product_of

# These steps are seen whole, and two steps cover both a GAN's generator and its discriminator.
STEPS = range(3, 5)
# Walking more nodes than this in Python would delay the step noticeably.
MAX_NODES = 200_000


class FlopCount(Instrument):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._own = self._shared = self._input_size = 0.0
        self._by_precision: dict[str, float] = defaultdict(float)
        self._nodes_left, self._unknown = MAX_NODES, ""
        self._result: Flops | None = None

    def backward_begins(self, tensors: Any) -> None:
        if self.recorder.steps in STEPS and self.recorder.held is None:
            try:
                self._add(self._graph(tensors))
            except Exception as error:
                reraise_if_the_jobs(error)
                self._unknown = "autograd's graph does not show the shapes"

    def step_ends(self) -> None:
        recorder = self.recorder
        if recorder.steps in STEPS:
            self._input_size += recorder.values[2]
        if recorder.steps == STEPS[-1]:
            is_flat = self.rank.facts.latest.model.parallelism in ("fsdp1", "deepspeed")
            with unobserved():
                parameters = parameters_of(self.rank.facts.models())
                if any((is_flat or one.dim() > 1) and not one.requires_grad for one in parameters):
                    self._unknown = self._unknown or "the graph need not hold the products of frozen weights"
            counted = (not self._unknown) / len(STEPS)
            precision = max(self._by_precision, key=self._by_precision.__getitem__, default="")
            self._result = Flops(
                own=self._own * counted,
                shared=self._shared * counted,
                input_size=self._input_size / len(STEPS),
                # Unseen products are assumed to run in 16 bits if any tensor around them is 16-bit.
                precision=HALF if self._unknown and HALF in self._by_precision else precision,
                unknown=self._unknown,
            )

    def counters(self) -> dict[str, Any]:
        return {"flops": self._result}

    def _graph(self, tensors: Any) -> list[Any]:
        nodes = graph_nodes(tensors, self._nodes_left)
        if len(nodes) > self._nodes_left:
            self._unknown = f"a step's graph has over {MAX_NODES // len(STEPS):,} nodes"
            del nodes[self._nodes_left :]
        self._nodes_left -= len(nodes)
        return nodes

    def _add(self, nodes: list[Any]) -> None:
        has_dtensors = any("TorchTensor" in type(node).__name__ for node in nodes)
        on_gpu = self.recorder.device is not None
        for node in nodes:
            try:
                flops = product_of(node)
            except UncountableError as error:
                self._unknown = self._unknown or str(error)
                continue
            if flops:
                self._by_precision[precision_of(node, on_gpu)] += flops
                if has_dtensors and not is_on_a_shard(node):
                    self._shared += flops
                else:
                    self._own += flops
        if self._unknown and any(precision_of(node, on_gpu) == HALF for node in nodes):
            self._by_precision[HALF] += 0

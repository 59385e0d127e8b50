"""A simulated job whose model is split by tensors and into stages, and whose replicas average gradients.

The real budget chooses the steps that have their collectives timed.
"""

import numpy as np

from scaleguard.measure.core.budget import Budget
from scaleguard.records.phases import BACKWARD, FORWARD
from scaleguard.records.steps import CALL, Flag, Purpose, Shape, label_of
from tests.support.simulated import Job

TENSOR, STAGES, LAYER_CALLS, COMM_MS = 8, 8, 8, 0.2
SOURCES = {
    Purpose.ACTIVATIONS: "a layer's all-reduce",
    Purpose.STAGES: "a stage's send",
    Purpose.GRADIENTS: "gradients",
}


class MeshJob(Job):
    def __init__(self, world_size, steps, **options):
        super().__init__(world_size, steps, reduce_every=0, **options)
        self._shape = STAGES, world_size // (STAGES * TENSOR), TENSOR
        stage, replica, part = np.unravel_index(np.arange(world_size), self._shape)
        self._stage, stride = stage, world_size // STAGES
        self._groups = {
            Purpose.ACTIVATIONS: 10_000 + stage * stride + replica * TENSOR,
            Purpose.STAGES: 20_000 + replica * TENSOR + part,
            Purpose.GRADIENTS: 30_000 + stage * stride + part,
        }
        for rank in range(world_size):
            labels = (int(groups[rank]) for groups in self._groups.values())
            self.facts(
                [rank],
                groups=dict(zip(labels, ("tensor", "pipeline", "data"), strict=True)),
                splitting={"is_stage": True, "upstream": rank - stride if stage[rank] else None},
                model={"data_group": (int(stage[rank] * stride + part[rank]), self._shape[1])},
            )

    def _simulate(self):
        rows, _ = super()._simulate()
        budget, is_timed, calls = Budget(), True, []
        for step in range(self.steps):
            own = self._calls(step)
            if is_timed:
                calls.append(own)
                rows["flags"][step] |= Flag.REDUCED | Flag.MET
            else:
                rows["flags"][step] |= Flag.ESTIMATED
                for call in own:
                    rows["phases"][step, :, call["phase"][0]] += call["ms"]
            wall_s = (self.own_ms[step, 0].sum() + own["ms"][:, 0].sum()) / 1000
            is_timed = budget.times_next(step + 1, wall_s, len(own) * is_timed)
        return rows, np.concatenate(calls)

    def _calls(self, step):
        """CALL rows as [call, rank]. A rank waits for its layer, then its pipeline, then all replicas."""
        own = self.own_ms[step].sum(axis=1).reshape(self._shape)
        layer = np.broadcast_to(own.max(axis=2, keepdims=True), self._shape)
        replica = np.broadcast_to(own.max(axis=(0, 2), keepdims=True), self._shape)
        waits = {
            Purpose.ACTIVATIONS: (layer - own, LAYER_CALLS, TENSOR),
            Purpose.STAGES: (replica - layer, 2, 2),
            Purpose.GRADIENTS: (own.max() - replica, 1, self._shape[1]),
        }
        parts = []
        for purpose, (wait_ms, count, members) in waits.items():
            calls, number = np.zeros((count, self.world_size), CALL), np.arange(count)[:, None]
            calls["step"], calls["group"], calls["members"] = step, self._groups[purpose], members
            calls["label"], calls["purpose"] = label_of(SOURCES[purpose]), purpose
            calls["calls"], calls["bytes"], calls["ms"] = 1, 4e6, COMM_MS + wait_ms.ravel() / count
            calls["phase"] = BACKWARD if purpose == Purpose.GRADIENTS else FORWARD
            if purpose == Purpose.STAGES:  # The stages form a ring, and only a receive waits.
                calls["ms"] = COMM_MS + wait_ms.ravel() * (number == 0)
                calls["shape"], number = Shape.PAIR, (self._stage + number) % STAGES
            calls["sequence"] = step * 64 + number
            parts.append(calls)
        return np.concatenate(parts)

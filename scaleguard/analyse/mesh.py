"""Works out from the ranks' facts which of them hold one copy of the model, and so share their batches."""

from collections.abc import Hashable, Mapping
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from ..records.facts import Model, RankFacts
from ..records.meta import RunMeta
from ..records.report import MeshReport
from ..records.splitting import Role
from ..records.steps import Array
from .stages import find_stages


class Mesh:
    def __init__(
        self, world_size: int, facts: Mapping[int, RankFacts], distinct_batches: bool = False
    ) -> None:
        """`distinct_batches` says that no two ranks were seen with the same batch."""
        self.world_size, self._facts, self._distinct_batches = world_size, facts, distinct_batches
        self.stages = find_stages(world_size, facts)
        self._stage_size = world_size // (len(self.stages) or 1)

    @classmethod
    def of(cls, meta: RunMeta) -> "Mesh":
        return cls(meta.world_size, meta.ranks, meta.duplicates.distinct_batches)

    @cached_property
    def members(self) -> dict[int, list[int]]:
        """The ranks of each process group, by its label."""
        members: dict[int, list[int]] = {}
        for rank in sorted(self._facts):
            for label in self._facts[rank].groups:
                members.setdefault(label, []).append(rank)
        return members

    @cached_property
    def expert_groups(self) -> list[list[int]]:
        labels = {facts.splitting.experts for facts in self._facts.values()}
        return [ranks for label, ranks in self.members.items() if label in labels and len(ranks) > 1]

    @cached_property
    def sizes(self) -> dict[Role, int]:
        """The replicas, and each way in which the model is split."""
        first = min(self._facts, default=0)
        model = self._facts[first].model if self._facts else Model()
        context, tensor = (len(self._group(first, role)) for role in ("context", "tensor"))
        # The wrapper's data-parallel group is better evidence than roles inferred from traffic.
        if model.data_group and (tensor > 1 or not self._distinct_batches):
            ranks = self.world_size if model.parallelism == "tensor" else self._stage_size
            tensor = ranks // max(model.data_group[1], 1)
            tensor //= context if tensor > len(self._group(first, "tensor")) else 1
        tensor = min(max(tensor, 1), self._stage_size)
        parts: dict[Role, int] = {
            "pipeline": len(self.stages),
            "context": context,
            "tensor": tensor,
            "expert": max(map(len, self.expert_groups), default=1),
        }
        data = max(self._stage_size // (tensor * context), 1)
        return {"data": data, **{role: size for role, size in parts.items() if size > 1}}

    @property
    def splits_the_model(self) -> bool:
        return len(self.sizes) > 1

    @cached_property
    def replicas(self) -> int:
        """How many different batches the job trains on in a step."""
        return self._stage_size if self._distinct_batches else self.sizes["data"]

    @cached_property
    def batch_shares(self) -> Array:
        """By rank, the weight with which its samples count. Those of a replica add up to 1."""
        shares = np.zeros(self.world_size)
        shares[self.stages.ranks[0] if self.stages else slice(None)] = self.replicas / self._stage_size
        return shares

    @cached_property
    def places(self) -> list[list[int]]:
        """Lists of the ranks that hold the same part of the model, each in another replica."""
        stage_of = {rank: at for at, ranks in enumerate(self.stages.ranks) for rank in ranks}
        found: dict[Hashable, list[int]] = {}
        for rank in [*stage_of] or sorted(self._facts):
            part = self._facts[rank].model.data_group or self._group(rank, "tensor").index(rank)
            key = stage_of.get(rank), self._group(rank, "context").index(rank), part
            found.setdefault(key, []).append(rank)
        return list(found.values())

    @cached_property
    def model(self) -> Model | None:
        """The whole model. It is None where layers are split in a way that hides their size."""
        firsts = [ranks[0] for ranks in self.stages.ranks] or sorted(self._facts)[:1]
        parts = [self._facts[rank].model for rank in firsts]
        tensor, experts = self.sizes.get("tensor", 1), self.sizes.get("expert", 1)
        if not parts or (tensor > 1 and not any(one.has_dtensors or one.tensor_parameters for one in parts)):
            return None
        held = sum(one.parameters for one in parts)
        others = sum(
            one.tensor_parameters * (tensor - 1) + one.expert_parameters * (experts - 1) for one in parts
        )
        factor = 1 + others / max(held, 1)
        return replace(
            parts[0],
            parameters=held + others,
            bytes=round(factor * sum(one.bytes for one in parts)),
            gradient_bytes=round(factor * sum(one.gradient_bytes for one in parts)),
        )

    def report(self) -> MeshReport:
        is_regular = {len(ranks) for ranks in self.places} == {self.sizes["data"]}
        replicas = [list(ranks) for ranks in zip(*self.places, strict=True)] if is_regular else []
        return MeshReport(
            sizes=self.sizes, replicas=replicas, stages=[sorted(one) for one in self.stages.ranks]
        )

    def _group(self, rank: int, role: Role) -> list[int]:
        """The members of the rank's smallest group with that role, or the rank alone."""
        groups = self._facts[rank].groups.items() if rank in self._facts else ()
        return min((self.members[label] for label, own in groups if own == role), key=len, default=[rank])

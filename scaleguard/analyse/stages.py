"""A pipeline's stages. They do different work by design, so a rank's peers are those of its own stage."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..records.facts import RankFacts
from ..records.steps import Array


@dataclass(frozen=True)
class Stages:
    ranks: tuple[list[int], ...] = ()  # of each stage, in the order of the forward pass; empty without any
    microbatches: int = 0  # the backward passes of an update; 0 where that is not known

    def __len__(self) -> int:
        return len(self.ranks)

    @property
    def fill(self) -> float:
        """The time in which the pipeline fills and drains, as a share of one stage's passes."""
        return (len(self) - 1) / self.microbatches if self.microbatches else 0.0

    def each(self, function: Callable[[Array], Array], values: Array) -> Array:
        """Apply `function` to each stage's part of `values`, whose second axis is the rank."""
        if not self.ranks:
            return function(values)
        result = np.empty_like(values)
        for ranks in self.ranks:
            result[:, ranks] = function(values[:, ranks])
        return result

    def over_the_mean(self, values: Array) -> Array:
        return self.each(lambda own: own - own.mean(axis=1, keepdims=True, dtype=float), values)

    def peers(self, ranks: Sequence[int], world_size: int) -> list[int]:
        """The other ranks of the same stages, or of the whole job where those have none."""
        chosen = set(ranks)
        beside = {rank for own in self.ranks if not chosen.isdisjoint(own) for rank in own} - chosen
        return sorted(beside or set(range(world_size)) - chosen)


NO_STAGES = Stages()


def find_stages(world_size: int, facts: Mapping[int, RankFacts]) -> Stages:
    """The pipeline's stages, or `NO_STAGES`.

    There are stages only if all ranks form chains of equal length, in which each rank receives from the one
    before.
    """
    if len(facts) < world_size or not all(one.splitting.is_stage for one in facts.values()):
        return NO_STAGES
    fed_by = {one.splitting.upstream: rank for rank, one in facts.items()}
    found = [[rank for rank in sorted(facts) if facts[rank].splitting.upstream is None]]
    while found[-1] and all(rank in fed_by for rank in found[-1]):
        found.append([fed_by[rank] for rank in found[-1]])
    if len(found) < 2 or len(found) * len(found[0]) != world_size:
        return NO_STAGES
    # Ranks that average their gradients hold the same layers, whatever else they send each other.
    first, second = (facts[ranks[0]].model for ranks in found[:2])
    is_one_group = first.data_group == second.data_group and first.parallelism != "tensor"
    return NO_STAGES if first.data_group and is_one_group else Stages(tuple(found))

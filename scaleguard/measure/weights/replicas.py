"""Says which ranks must hold the same values of a parameter, and whether DDP reduces it.

Replicas are the ranks that all-reduce their gradients together. That also holds for shards, as under HSDP.
"""

import gc
import weakref
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...records.steps import label_of
from ...records.weights import Place
from ..collectives.calls import Collectives, addresses_of
from ..collectives.ddp import Ddp, bucketed_bytes
from ..core.instrument import Rank
from ..core.memory import local_part
from ..core.passive import attribute, class_name, is_a, named_modules, tensors_of
from ..facts.model import gradient_bytes, model_name
from .parameters import Parameter

# DDP, FSDP, Megatron, DeepSpeed and FastMoE mark the parameters that differ by rank with these values.
_MARKS = {
    "_ddp_ignored": True,
    "_fsdp_flattened": True,
    "_is_flat_param": True,
    "allreduce": False,
    "tensor_model_parallel": True,
    "expert": True,
    "dp_comm": "none",
}


class Holders(NamedTuple):
    group: int  # a label that is equal on all of them
    is_first: bool  # whether this rank is the lowest
    place: Place


class ReplicaGroups:
    """Finds the replicas of each parameter. Its methods run inside `unobserved`."""

    def __init__(self, rank: Rank, ddp: Ddp | None, collectives: Collectives | None) -> None:
        self.local_sgd = False
        self.averaged: set[str] = set()  # the keys of the parameters that the job itself all-reduces
        self._rank, self._ddp, self._collectives = rank, ddp, collectives
        self._has_searched = False
        self._uncalled: list[weakref.ref[nn.Module]] = []

    def find_wrappers(self, trained: set[int]) -> bool:
        """Find the DDP wrappers around the tensors with these ids. torch keeps no list of its wrappers.

        This takes as long as a full garbage collection, so it is done once, and only when it is needed.
        """
        if self._has_searched or not (self._ddp and self._ddp.wrappers()):
            return False
        self._has_searched = True
        kinds: list[type] = [DistributedDataParallel, *DistributedDataParallel.__subclasses__()]
        found = (one for one in gc.get_referrers(*kinds) if is_a(one, *kinds))
        holding = [one for one in found if not trained.isdisjoint(map(id, tensors_of(one)))]
        self._uncalled = list(map(weakref.ref, sorted(holding, key=model_name)))
        return bool(holding)

    def models(self) -> list[nn.Module]:
        return [*self._rank.facts.models(), *(one for ref in self._uncalled if (one := ref()) is not None)]

    def note_all_reduces(self, parameters: list[Parameter]) -> None:
        if self._collectives and (written := self._collectives.all_reduced):
            self._collectives.all_reduced = set()
            plain = (one for one in parameters if local_part(one.tensor) is one.tensor and one.tensor.numel())
            self.averaged.update(one.key for one in plain if not written.isdisjoint(addresses_of(one.tensor)))

    def of(self, models: list[nn.Module], chosen: list[Parameter]) -> list[Holders | None]:
        """The holders of each chosen parameter, or None where it may differ by rank."""
        called = self._ddp.wrappers() if self._ddp else []
        inner = (module for model in models for _, module in named_modules(model))
        wrappers = {id(one): one for one in (*inner, *called) if is_a(one, DistributedDataParallel)}.values()
        states = [state for one in wrappers for _, state in attribute(one, "_comm_hooks") or ()]
        self.local_sgd |= any(class_name(state) == "PostLocalSGDState" for state in states)
        self.local_sgd |= bool(self._collectives and self._collectives.callers.averages_weights)
        if self.local_sgd or self._rank.job.world_size == 1:
            return [None] * len(chosen)
        wrapped: dict[int, Holders | None] = {}
        for wrapper in wrappers:
            wrapped |= self._inside(wrapper, any(one is wrapper for one in called))
        groups = {one[:2] for one in wrapped.values() if one}

        def holders(parameter: Parameter) -> Holders | None:
            if _is_marked(tensor := parameter.tensor) or parameter.key in self.averaged:
                return None
            return wrapped[id(tensor)] if id(tensor) in wrapped else self._beside(groups, tensor)

        return list(map(holders, chosen))

    def _inside(self, wrapper: Any, is_called: bool) -> dict[int, Holders | None]:
        if type(group := attribute(wrapper, "process_group")) is not dist.ProcessGroup:
            return {}
        ranks, at_first = dist.get_process_group_ranks(group), attribute(wrapper, "_module_parameters") or ()
        label, is_first = label_of(str(ranks)), min(ranks) == self._rank.job.rank
        known = set(map(id, at_first))
        place: Place = (
            "unfrozen" if gradient_bytes(at_first) > (bucketed_bytes(wrapper) or 0) > 0 else "reduced"
        )
        found: dict[int, Holders | None] = {
            id(one): Holders(
                label, is_first, (place if id(one) in known else "added") if is_called else "uncalled"
            )
            for one in tensors_of(wrapper)
        }
        ignored = attribute(wrapper, "parameters_to_ignore") or ()
        for path, module in named_modules(wrapper.module) if ignored else ():
            for name, one in attribute(module, "_parameters").items():
                if f"{path}.{name}" in ignored or (not path and name in ignored):
                    found[id(one)] = None
        return found

    def _beside(self, wrappers: set[tuple[int, bool]], tensor: Any) -> Holders | None:
        """The holders of a parameter that no DDP wrapper has, where the job has just one kind of replica."""
        job, model, is_shard = self._rank.job, self._rank.facts.latest.model, class_name(tensor) == "DTensor"
        if wrappers:
            return Holders(*min(wrappers), "outside") if len(wrappers) == 1 and not is_shard else None
        if job.library:
            return Holders(0, job.rank == 0, "no-wrapper")
        if model.parallelism == "fsdp2" and model.data_group and not is_shard:
            return Holders(label_of(str(model.data_group)), model.data_group[0] == job.rank, "no-wrapper")
        groups = self._collectives.reducing_groups if self._collectives else ()
        return Holders(min(groups).label, min(groups).place == 0, "no-wrapper") if len(groups) == 1 else None


def _is_marked(parameter: Any) -> bool:
    marks = ((attribute(parameter, name), value) for name, value in _MARKS.items())
    return any(type(mark) is type(value) and mark == value for mark, value in marks)

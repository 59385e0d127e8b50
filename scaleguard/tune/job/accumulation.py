"""Runs DDP's forward passes under `no_sync` until the last one before an update is due.

Whether an update follows a pass is only a forecast. Where one comes sooner, as at the end of an epoch, the
gradients are averaged before anything clips, unscales or applies them.
"""

import itertools
import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ...autostart import applied
from ...measure.core.wrapping import Function, wrap


@dataclass
class _Model:
    weights: set[int]
    passes: float = math.inf  # since its latest update; none is skipped before the first
    owes_reduction: bool = False


class Accumulation:
    def __init__(self, name: str, passes: int) -> None:
        self._name, self._passes = name, passes
        self._models: weakref.WeakKeyDictionary[Any, _Model] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        wrap(DistributedDataParallel, "forward", self._forward)
        register_optimizer_step_pre_hook(self._update_begins)
        register_optimizer_step_post_hook(self._update_ends)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            wrap(torch.nn.utils, name, self._reduce_first)
            wrap(torch.nn.utils.clip_grad, name, self._reduce_first)
        for name in ("unscale_", "step"):
            wrap(torch.amp.GradScaler, name, self._reduce_first)

    def _forward(self, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return original(model, *args, **kwargs)
        if (state := self._models.get(model)) is None:
            state = self._models[model] = _Model(set(map(id, model.parameters())))
        state.passes += 1
        if not model.require_backward_grad_sync:  # The script skips this one itself.
            return original(model, *args, **kwargs)
        state.owes_reduction = state.passes < self._passes and not model.static_graph
        if not state.owes_reduction:
            return original(model, *args, **kwargs)
        applied.took_effect(self._name)
        with model.no_sync():
            return original(model, *args, **kwargs)

    def _reduce_first(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        for model, state in self._models.items():
            _reduce_if_owed(model, state)
        return original(*args, **kwargs)

    def _update_begins(self, optimizer: Any, *_: object) -> None:
        for model, state in self._updated_by(optimizer):
            _reduce_if_owed(model, state)
            state.passes = math.inf  # The passes in a closure are followed by the update at once.

    def _update_ends(self, optimizer: Any, *_: object) -> None:
        for _model, state in self._updated_by(optimizer):
            state.passes = 0

    def _updated_by(self, optimizer: Any) -> list[tuple[Any, _Model]]:
        if is_dynamo_compiling():
            return []
        weights = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        return [(model, state) for model, state in self._models.items() if state.weights & weights]


def _reduce_if_owed(model: Any, state: _Model) -> None:
    if not state.owes_reduction:
        return
    state.owes_reduction, group = False, model.process_group
    weights = [one for name, one in model.module.named_parameters() if name not in model.parameters_to_ignore]
    # A weight that only some ranks have used has a gradient only there.
    users = torch.tensor(
        [one.grad is not None for one in weights], dtype=torch.int32, device=weights[0].device
    )
    dist.all_reduce(users, group=group)
    for weight in itertools.compress(weights, users.tolist()):
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        dist.all_reduce(weight.grad.div_(group.size()), group=group)

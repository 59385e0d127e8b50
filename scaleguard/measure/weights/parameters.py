"""Lists what a rank trains: its models' parameters, and whatever else its optimizers hold."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..core.passive import attribute, is_a, named_modules
from ..facts.model import model_name
from ..step.buckets import gradient_nodes

MAX_OPTIMIZERS = 16
# A tensor outside the models is a copy of a weight, as in higher precision, if it gets gradients but none of
# this many backward passes reaches it.
SEARCHED_PASSES = 16
# A step changes every value in the weights of these layers, and not only some rows.
_DENSE = nn.Linear, nn.modules.conv._ConvNd, nn.RNNBase


@dataclass(slots=True)
class Parameter:
    """It must not be kept beyond a look, since it holds the tensor."""

    key: str  # equal on replicas
    name: str
    tensor: Any
    in_model: bool
    is_dense: bool = False
    is_held: bool = False  # by an optimizer


class Optimizers:
    """What the optimizers that have stepped hold. Its methods run inside `unobserved`."""

    def __init__(self) -> None:
        self.with_gradients: set[int] = set()  # the ids of the tensors that had one since the last look
        self.reached: set[int] = set()  # those outside the models that a backward pass has reached
        self.copies: set[int] = set()  # and those that none reaches, although they get gradients
        self._optimizers: dict[int, weakref.ref[Any]] = {}
        self._fed: set[int] = set()  # those outside the models that have ever had a gradient
        self._sought: set[int] = set()
        self._searches_left = 0

    @property
    def are_known(self) -> bool:
        return any(self._groups())

    @property
    def rate(self) -> float | None:
        """The sum of the learning rates, or None where one is no plain number."""
        rates: list[Any] = [group.get("lr") for group in self._groups()]
        return float(sum(rates)) if all(is_a(rate, int, float) for rate in rates) else None

    @property
    def have_scheduler(self) -> bool:
        return any("initial_lr" in group for group in self._groups())

    def add(self, optimizer: Any) -> None:
        known = self._optimizers.get(id(optimizer))
        if (known is None or known() is None) and type(optimizer).__weakrefoffset__:
            self._optimizers = {key: ref for key, ref in self._optimizers.items() if ref() is not None}
            if len(self._optimizers) < MAX_OPTIMIZERS:
                self._optimizers[id(optimizer)] = weakref.ref(optimizer)

    def note_gradients(self, optimizer: Any) -> None:
        held = (tensor for group in _groups_of(optimizer) for tensor in _tensors_in(group))
        self.with_gradients.update(
            id(tensor) for tensor in held if tensor.is_leaf and tensor.grad is not None
        )

    def search(self, roots: Any) -> None:
        """Note which of the tensors outside the models the backward pass from `roots` reaches."""
        if not self._sought:
            return
        nodes = gradient_nodes(roots, torch.Tensor)
        self.reached |= self._sought & {id(node.variable) for node in nodes}
        self._sought -= self.reached
        self._searches_left -= 1
        if not nodes:  # A compiled graph shows nothing.
            self._sought = set()
        elif not self._searches_left:
            self.copies, self._sought = self.copies | self._sought, set()

    def was_fed(self, outside: Parameter) -> bool:
        return id(outside.tensor) in self._fed

    def parameters(self, models: Sequence[nn.Module]) -> list[Parameter]:
        """The models' parameters, and then the other tensors that the optimizers hold."""
        found: dict[int, Parameter] = {}
        for number, model in enumerate(models):
            prefix = f"{model_name(model)}." if number else ""
            for name, module, tensor in _named_parameters(model):
                shown = prefix + name.replace("_orig_mod.", "").removeprefix("module.")
                found.setdefault(
                    id(tensor), Parameter(f"{number} {name}", shown, tensor, True, is_a(module, *_DENSE))
                )
        for at, tensor in enumerate(tensor for group in self._groups() for tensor in _tensors_in(group)):
            if id(tensor) not in found:
                found[id(tensor)] = Parameter(
                    str(at), f"a parameter of shape {list(tensor.shape)}", tensor, False
                )
            found[id(tensor)].is_held = True
        outside = {key for key, one in found.items() if not one.in_model}
        for ids in (self.reached, self.copies, self._fed, self._sought):
            ids &= outside
        if new := (outside & self.with_gradients) - self._fed:
            self._fed |= new
            self._sought, self._searches_left = self._sought | new, SEARCHED_PASSES
        return list(found.values())

    def _groups(self) -> list[dict[str, Any]]:
        return [group for ref in self._optimizers.values() for group in _groups_of(ref())]


def _groups_of(optimizer: Any) -> list[dict[str, Any]]:
    groups = attribute(optimizer, "param_groups")
    return [group for group in groups if type(group) is dict] if type(groups) is list else []


def _tensors_in(group: dict[str, Any]) -> list[Any]:
    held = group.get("params")
    return [one for one in held if _has_values(one)] if type(held) is list else []


def _has_values(value: Any) -> bool:
    return is_a(value, torch.Tensor) and not is_a(value, nn.UninitializedParameter)


def _named_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    for path, module in named_modules(model):
        for name, tensor in (attribute(module, "_parameters") or {}).items():
            if _has_values(tensor):
                yield f"{path}.{name}" if path else name, module, tensor

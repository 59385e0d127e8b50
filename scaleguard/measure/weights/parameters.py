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


@dataclass(slots=True)
class Parameter:
    """A trained tensor and what is known of it. It holds the tensor, so it must not outlive one reading."""

    key: str  # equal on replicas
    name: str
    tensor: Any
    in_model: bool
    optimizer: int | None = None  # the id of one that holds it
    has_gradient: bool = False  # It had one when that optimizer was last seen to step.

    @property
    def is_held(self) -> bool:
        return self.optimizer is not None


class Optimizers:
    """What the optimizers that have stepped hold. Its methods run inside `unobserved`."""

    def __init__(self) -> None:
        self._with_gradients: dict[int, set[int]] = {}  # by optimizer: the ids of such tensors
        self.reached: set[int] = set()  # the ids of tensors outside the models that backward has reached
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

    def add(self, optimizer: Any) -> bool:
        """Starts tracking `optimizer`, and returns whether it is new."""
        known = self._optimizers.get(id(optimizer))
        if (known is not None and known() is not None) or not type(optimizer).__weakrefoffset__:
            return False
        self._optimizers = {key: ref for key, ref in self._optimizers.items() if ref() is not None}
        if len(self._optimizers) >= MAX_OPTIMIZERS:
            return False
        self._optimizers[id(optimizer)] = weakref.ref(optimizer)
        self._with_gradients = {key: self._with_gradients.get(key, set()) for key in self._optimizers}
        return True

    def note_gradients(self, optimizer: Any, has_stepped: bool) -> None:
        """Notes which of the optimizer's tensors have a gradient.

        After its step, adds to those noted before it.
        """
        if (key := id(optimizer)) in self._with_gradients:
            found = {id(one) for one in _held_by(optimizer) if one.is_leaf and one.grad is not None}
            self._with_gradients[key] = found | self._with_gradients[key] if has_stepped else found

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

    def parameters(self, models: Sequence[nn.Module]) -> list[Parameter]:
        """The models' parameters, and then the other tensors that the optimizers hold."""
        found: dict[int, Parameter] = {}
        for number, model in enumerate(models):
            prefix = f"{model_name(model)}." if number else ""
            for name, tensor in _named_parameters(model):
                shown = prefix + name.replace("_orig_mod.", "").removeprefix("module.")
                found.setdefault(id(tensor), Parameter(f"{number} {name}", shown, tensor, True))
        for key, ref in self._optimizers.items():
            for tensor in _held_by(ref()):
                if (one := found.get(id(tensor))) is None:
                    name = f"a parameter of shape {list(tensor.shape)}"
                    one = found[id(tensor)] = Parameter(str(len(found)), name, tensor, False)
                one.optimizer = key
                one.has_gradient |= id(tensor) in self._with_gradients[key]
        outside = {key for key, one in found.items() if not one.in_model}
        for ids in (self.reached, self.copies, self._fed, self._sought):
            ids &= outside
        if new := {key for key in outside if found[key].has_gradient} - self._fed:
            self._fed |= new
            self._sought, self._searches_left = self._sought | new, SEARCHED_PASSES
        return list(found.values())

    def _groups(self) -> list[dict[str, Any]]:
        return [group for ref in self._optimizers.values() for group in _groups_of(ref())]


def _groups_of(optimizer: Any) -> list[dict[str, Any]]:
    groups = attribute(optimizer, "param_groups")
    return [group for group in groups if type(group) is dict] if type(groups) is list else []


def _held_by(optimizer: Any) -> list[Any]:
    lists = [held for group in _groups_of(optimizer) if type(held := group.get("params")) is list]
    return [one for held in lists for one in held if _has_values(one)]


def _has_values(value: Any) -> bool:
    return is_a(value, torch.Tensor) and not is_a(value, nn.UninitializedParameter)


def _named_parameters(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, module in named_modules(model):
        for name, tensor in (attribute(module, "_parameters") or {}).items():
            if _has_values(tensor):
                yield f"{path}.{name}" if path else name, tensor

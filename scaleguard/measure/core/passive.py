"""Looks at the user's objects without running any of their code.

`getattr`, `isinstance`, `len`, iteration, `==` and `repr` can all call a method of the user's, which may draw
random numbers, read files or raise. The functions here read only what an object has stored.
"""

import contextlib
from collections.abc import Iterator
from itertools import islice
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

import numpy as np
import torch

# Inside this context, neither a tensor subclass nor a TorchFunctionMode sees that a tensor is looked at.
unobserved = torch._C.DisableTorchFunction

_bases, _namespace, _name = (vars(type)[name].__get__ for name in ("__mro__", "__dict__", "__name__"))
_array_shape, _tensor_shape = vars(np.ndarray)["shape"].__get__, vars(torch._C.TensorBase)["shape"].__get__


def is_a(value: object, *kinds: type) -> bool:
    """Like `isinstance`, but it goes by real inheritance alone."""
    own = type(value)
    for kind in kinds:  # noqa: SIM110
        if type.__subclasscheck__(kind, own):
            return True
    return False


def class_name(value: object) -> str:
    return str(_name(type(value)))


def class_names(value: object) -> list[str]:
    """The names of the class of `value` and of all its bases."""
    return [_name(base) for base in _bases(type(value))]


def module_name(value: object) -> str:
    """The module that defines the class of `value`."""
    name = _namespace(type(value)).get("__module__")
    return name if type(name) is str else ""


def defining_class(kind: type, name: str) -> type | None:
    """The class, `kind` or one of its bases, whose body holds `name`."""
    return next((base for base in _bases(kind) if name in _namespace(base)), None)


def class_attribute(value: object, name: str) -> Any:
    """The function, property or constant that the class of `value` has under `name`, or None."""
    for base in _bases(type(value)):
        if name in (namespace := _namespace(base)):
            return namespace[name]
    return None


def attribute(value: object, name: str) -> Any:
    """What `value` or its class has stored under `name`. A property or a method gives None."""
    if name in dict.keys(stored := _instance_dict(value)):
        return dict.get(stored, name)
    found = class_attribute(value, name)
    if type(found) is MemberDescriptorType:
        with contextlib.suppress(AttributeError):
            return found.__get__(value)
    return found if class_attribute(found, "__get__") is None else None


def attributes(value: object, limit: int) -> list[Any]:
    """The first `limit` values that `value` has stored, in its `__dict__` or in slots."""
    found = list(islice(dict.values(_instance_dict(value)), limit))
    for base in _bases(type(value)):
        if "__slots__" in (namespace := _namespace(base)):
            for member in namespace.values():
                if type(member) is MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        found.append(member.__get__(value))
    return found[:limit]


def items(value: Any, limit: int, spread: bool = False) -> list[Any]:
    """At most `limit` stored items of a list, tuple or dict: the first, or with `spread` from all over."""
    if is_a(value, dict):
        return list(islice(dict.values(value), limit))
    kind: Any = list if is_a(value, list) else tuple
    stride = max(kind.__len__(value) // limit, 1) if spread else 1
    return list(kind.__getitem__(value, slice(0, stride * limit, stride)))


def stored_length(value: Any) -> int:
    """How many items a list or tuple has stored."""
    return list.__len__(value) if is_a(value, list) else tuple.__len__(value)


def shape_of(array: Any) -> tuple[int, ...] | None:
    """The shape of a tensor or a NumPy array, or None where only the user's code could tell it."""
    if is_a(array, np.ndarray):
        return tuple(_array_shape(array))
    if dispatches(array) and not module_name(array).startswith("torch."):
        return None
    with unobserved():
        if torch.Tensor.is_nested.__get__(array):  # type: ignore[attr-defined]
            return (torch.Tensor.size(array, 0),)
        return tuple(_tensor_shape(array))


def dispatches(tensor: object) -> bool:
    """Whether `tensor` is of a subclass that handles its own operations, and so may hold no data itself."""
    return class_attribute(tensor, "__torch_dispatch__") is not vars(torch.Tensor)["__torch_dispatch__"]


def named_modules(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Like the method of that name, which the user may have overridden, and which hashes each module."""
    found, seen = [("", model)], {id(model)}
    while found:
        path, module = found.pop()
        yield path, module
        for name, child in reversed(list(_instance_dict(module).get("_modules", {}).items())):
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append((f"{path}.{name}" if path else name, child))


def tensors_of(model: torch.nn.Module, kind: str = "_parameters") -> list[Any]:
    """The parameters of `model`, or with `kind="_buffers"` its buffers, without uninitialised lazy ones."""
    tables = (_instance_dict(module).get(kind, {}) for _, module in named_modules(model))
    found = {id(tensor): tensor for table in tables for _, tensor in table.items() if tensor is not None}
    lazy = torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer
    return [tensor for tensor in found.values() if not is_a(tensor, *lazy)]


def bytes_in(value: object) -> int:
    """The size of a dense tensor, or of those in a list."""
    if is_a(value, torch.Tensor):
        tensor: Any = value
        with unobserved():
            is_sparse = torch.Tensor.is_sparse.__get__(tensor)  # type: ignore[attr-defined]
            return 0 if is_sparse else torch.Tensor.numel(tensor) * torch.Tensor.element_size(tensor)
    return sum(map(bytes_in, items(value, stored_length(value)))) if is_a(value, list, tuple) else 0


def root_nodes(tensors: object) -> list[Any]:
    """The autograd nodes from which a backward pass over one tensor, or over a list of them, starts."""
    roots: list[Any] = items(tensors, stored_length(tensors)) if is_a(tensors, list, tuple) else [tensors]
    with unobserved():
        nodes = [root.grad_fn for root in roots if is_a(root, torch.Tensor)]
    return [node for node in nodes if node is not None]


def graph_nodes(tensors: object, limit: int) -> list[Any]:
    """The nodes of that backward pass. The search ends once it has found more than `limit`."""
    nodes = list(set(root_nodes(tensors)))
    seen = set(nodes)
    for node in nodes:
        if len(nodes) > limit:
            break
        for below, _ in node.next_functions:
            if below is not None and below not in seen:
                seen.add(below)
                nodes.append(below)
    return nodes


def _instance_dict(value: object) -> dict[str, Any]:
    descriptor = class_attribute(value, "__dict__")
    if type(descriptor) is GetSetDescriptorType or type(descriptor) is MemberDescriptorType:
        stored: dict[str, Any] = descriptor.__get__(value)
        if is_a(stored, dict):
            return stored
    return {}

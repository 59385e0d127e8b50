"""Finds the arrays in a batch, and from them its number of samples and its size."""

import math
from collections import UserDict
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset

from ..signals import reraise_if_from_signal
from . import passive
from .passive import attribute, is_a, items, stored_length

# This runs on every step, so it takes only so many items from one container and looks at so many in all.
MAX_ITEMS, MAX_VISITS, MAX_DEPTH = 32, 128, 4
PLAIN = (str, bytes, int, float)
# A batch may refer to these, but they hold no sample of its own.
_BYSTANDERS = (
    *PLAIN,
    type(None),
    np.generic,
    type,
    FunctionType,
    ModuleType,
    torch.nn.Module,
    Dataset,
    DataLoader,
)


@dataclass
class Contents:
    """What a batch has stored."""

    arrays: list[tuple[Any, tuple[int, ...]]] = field(default_factory=list)  # each with its shape
    lists: list[Any] = field(default_factory=list)  # of numbers or strings
    declared_samples: int = 0  # for a batch whose first dimension is not the sample
    hidden: bool = False  # whether some of it can be had only by running the user's code


def measure_batch(batch: Any) -> tuple[int, int]:
    """The batch's numbers of samples and of elements. It has 0 samples where there is no telling."""
    try:
        kind = type(batch)
        parts = batch.values() if kind is dict else batch if kind is list or kind is tuple else (batch,)
        samples = elements = 0
        # Most batches are a few tensors of one length, which is quick to see.
        with passive.unobserved():
            for part in parts:
                shape = part.shape if type(part) is torch.Tensor and not part.is_nested else ()
                if not shape or (samples and shape[0] != samples) or len(parts) > MAX_ITEMS:
                    return _measure(contents_of(batch))
                samples, elements = shape[0], elements + shape.numel()
        return samples, elements
    except Exception as error:  # The report then asks for the batch_size option.
        reraise_if_from_signal(error)
        return 0, 0


def contents_of(batch: Any) -> Contents:
    contents = Contents(declared_samples=_declared_samples(batch))
    queue: list[tuple[Any, int]] = [(batch, 0)]
    for value, depth in queue:
        if is_a(value, torch.Tensor, np.ndarray):
            shape = passive.shape_of(value)
            contents.hidden |= shape is None
            if shape and len(contents.arrays) < MAX_ITEMS:
                contents.arrays.append((value, shape))
        elif is_a(value, *_BYSTANDERS):
            continue
        elif (inner := _stored_in(value, trusted=bool(contents.declared_samples))) is None:
            contents.hidden = True
        elif inner and is_a(value, list, tuple) and is_a(inner[0], *PLAIN) and is_a(inner[-1], *PLAIN):
            contents.lists.append(value)
        elif depth < MAX_DEPTH:
            queue += [(item, depth + 1) for item in inner[: MAX_VISITS - len(queue)]]
    return contents


def _stored_in(value: Any, trusted: bool) -> list[Any] | None:
    """The values in a container or an object, or None where they need not be those that the step gets."""
    if is_a(value, UserDict):
        return [attribute(value, "data")]
    is_container = is_a(value, list, tuple, dict)
    if is_container and type(passive.class_attribute(value, "__getitem__")) is not FunctionType:
        return items(value, MAX_ITEMS)
    stored = passive.attributes(value, MAX_ITEMS)
    if trusted or passive.class_attribute(value, "__getitem__") is None:
        return stored
    # It computes its items when asked. With nothing stored but the items, it has no way to pick among them.
    if is_container:
        return None if stored else items(value, MAX_ITEMS)
    return stored if len(stored) == 1 and is_a(stored[0], dict) else None


def _measure(contents: Contents) -> tuple[int, int]:
    lengths = [shape[0] for _, shape in contents.arrays]
    plain = [stored_length(values) for values in contents.lists]
    elements = sum(math.prod(shape) for _, shape in contents.arrays)
    if contents.declared_samples:
        return contents.declared_samples, elements
    if not lengths:
        return (plain[0] if len(set(plain)) == 1 and not contents.hidden else 0), 0
    if lengths.count(lengths[0]) == len(lengths):
        return lengths[0], elements
    # Shared masks and tables have other lengths than the samples' own tensors, and are fewer.
    lengths += plain
    return max(lengths, key=lambda length: (lengths.count(length), length > 1)), elements


def _declared_samples(batch: Any) -> int:
    if not is_a(batch, list, tuple):
        # PyTorch Geometric keeps the count behind a property, in one of two stores.
        stores = attribute(batch, "_store"), attribute(batch, "_global_store")
        counts = attribute(batch, "num_graphs"), *(attribute(store, "_num_graphs") for store in stores)
        return next((count for count in counts if type(count) is int), 0)
    parts = items(batch, 3)
    for packed in (batch, *parts[:1]):
        if is_a(packed, PackedSequence):
            with passive.unobserved():
                return int(items(packed, 2)[1][0])
    # Detection models take a list of images and as long a list of dicts.
    if len(parts) == 2 and all(is_a(part, list, tuple) for part in parts):
        images, targets = map(stored_length, parts)
        return images if targets and images == targets and is_a(items(parts[1], 1)[0], dict) else 0
    return 0

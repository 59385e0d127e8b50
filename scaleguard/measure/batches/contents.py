"""Finds the arrays in a batch, and what their shapes say about its number of samples."""

import math
from collections import Counter, UserDict
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset

from ..core import passive
from ..core.passive import attribute, is_a, items, stored_length

# This runs on every step, so it takes only so many items from one container and looks at so many in all.
MAX_ITEMS, MAX_VISITS, MAX_DEPTH = 32, 128, 4
PLAIN = (str, bytes, int, float)
# Packed sequences come with their boundaries under one of these names.
BOUNDARIES = ("cu_seqlens", "cu_seqlens_q", "cu_seq_lens", "cu_seq_lens_q")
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
    """The arrays and lists that were found in a batch."""

    arrays: list[tuple[Any, tuple[int, ...]]] = field(default_factory=list)  # each with its shape
    lists: list[Any] = field(default_factory=list)  # of numbers or strings
    list_lengths: list[int] = field(default_factory=list)  # of the inner lists of arrays or of objects
    parts: int = 0  # of a batch that is a list, and so may be the list of its samples
    declared_samples: int = 0  # for a batch whose first dimension is not the sample
    hidden: bool = False  # whether part of the batch can be read only by running the user's code

    @property
    def elements(self) -> int:
        return sum(math.prod(shape) for _, shape in self.arrays)

    def sizes(self, expected: int = 0) -> set[int]:
        """Every number that could be the batch's number of samples.

        Sequences may have the samples in their second dimension. That is used only to confirm `expected`,
        since several crops of each image have their channels there.
        """
        shapes = [shape for _, shape in self.arrays]
        second = expected and any(
            s[1:2] == (expected,) and (len(s) < 4 or s[0] % expected) for s in shapes[:1]
        )
        found = {self.declared_samples, *(s[0] for s in shapes), *map(stored_length, self.lists)}
        return {*found, *self.list_lengths, self.parts, expected * bool(second)} - {0}

    @property
    def common_length(self) -> int:
        """The first dimension of all arrays, or 0 where they differ in it."""
        lengths = {shape[0] for _, shape in self.arrays}
        return lengths.pop() if len(lengths) == 1 else 0


def measure_plain(batch: Any) -> tuple[int, int]:
    """The length and the elements of a few tensors that are equally long, or else zeros.

    Most batches are of this kind, which is quick to see.
    """
    kind = type(batch)
    if kind is list or kind is tuple:
        parts = batch
    elif kind is dict:
        parts = batch.values()
    elif kind is torch.Tensor:
        parts = (batch,)
    elif (named := as_dict(batch)) is not None:
        parts = named.values()
    else:
        return 0, 0
    if len(parts) > MAX_ITEMS:
        return 0, 0
    length = elements = 0
    with passive.unobserved():
        for part in parts:
            if type(part) is not torch.Tensor or part.is_nested:
                return 0, 0
            shape = part.shape
            if not shape or (length and shape[0] != length):
                return 0, 0
            length, elements = shape[0], elements + shape.numel()
    return length, elements


def as_dict(batch: Any) -> dict[Any, Any] | None:
    """The batch if it is a dict, or the dict inside a UserDict such as Hugging Face's BatchEncoding."""
    stored = attribute(batch, "data") if type(batch) is not dict and is_a(batch, UserDict) else batch
    return stored if type(stored) is dict else None


def guess_samples(contents: Contents, time_first: bool = False, steady: Collection[int] | None = None) -> int:
    """The samples in a batch of which nothing else is known, or 0 where its shapes allow several answers.

    `time_first` says that the model takes sequences as [time, sample]. `steady` are the sizes that all
    batches so far have had, which rules out the atoms of molecules and the tokens of ragged sequences.
    """
    if contents.declared_samples:
        return contents.declared_samples
    shapes = [shape for _, shape in contents.arrays]
    plain = [stored_length(values) for values in contents.lists]
    if not shapes:
        return plain[0] if len(set(plain)) == 1 and not contents.hidden else 0
    one_each = {*plain, *(shape[0] for shape in shapes if len(shape) == 1)}
    if length := contents.common_length:
        return 0 if time_first and length not in one_each else length
    # A list of sequences or images comes with a target for each.
    if listed := set(contents.list_lengths) & {*plain, *(shape[0] for shape in shapes)}:
        return max(listed)
    # Positions, square masks and a graph's pairs of nodes are shared by all samples.
    is_graph = any(len(shape) == 2 and shape[0] == 2 < shape[1] for shape in shapes)
    own = [s for s in shapes if s[0] > 1 + is_graph and (len(s) != 2 or s[0] != s[1] or s[0] in one_each)]
    sequences = [shape for shape in own if len(shape) > 1]
    votes = Counter(n for n in (*(shape[0] for shape in own), *plain) if steady is None or n in steady)
    if len(votes) > 1 and sequences and len(one_each) == 1 and {shape[1] for shape in sequences} == one_each:
        # These are sequences as [time, sample] with a target each, or samples with their shared positions.
        return sequences[0][1] if time_first or len(sequences) == 1 else 0
    if not own:
        return min(shape[0] for shape in shapes)
    ranked = votes.most_common(2)
    if len(ranked) == 2 and (is_graph or ranked[0][1] == ranked[1][1]):
        return 0
    return ranked[0][0] if ranked else 0


def contents_of(batch: Any) -> Contents:
    contents = Contents(declared_samples=_declared_samples(batch))
    contents.parts = stored_length(batch) if is_a(batch, list, tuple) else 0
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
            if depth and inner and is_a(value, list, tuple):
                contents.list_lengths.append(stored_length(value))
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
    # The object has its own `__getitem__`. Its items are trusted only if it stores nothing else, since it
    # then has nothing to select them by.
    if is_container:
        return None if stored else items(value, MAX_ITEMS)
    return stored if len(stored) == 1 and is_a(stored[0], dict) else None


def _declared_samples(batch: Any) -> int:
    if (named := as_dict(batch)) is not None:
        for key, value in islice(named.items(), MAX_ITEMS):
            if type(key) is str and key in BOUNDARIES and is_a(value, torch.Tensor):
                return max((passive.shape_of(value) or (0,))[-1] - 1, 0)
        return 0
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


def is_no_batch(batch: Any) -> bool:
    """Whether `batch` is None or an int, as in a loop over a range that gets its data in another way."""
    return batch is None or type(batch) is int

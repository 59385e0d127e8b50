"""Finds the arrays in a batch, and from them its number of samples and its size."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

# This runs on every step, so a batch of a thousand small objects is only looked into.
MAX_LEAVES, MAX_DEPTH = 32, 4
_SCALARS, _ARRAYS = (str, bytes, int, float), (torch.Tensor, np.ndarray)


def leaves(batch: Any, found: list[Any], depth: int = 0) -> list[Any]:
    """Add to `found` the batch's tensors, arrays and lists of plain values."""
    if isinstance(batch, _ARRAYS):
        found.append(batch)
        return found
    if isinstance(batch, list | tuple):
        if batch and isinstance(batch[0], _SCALARS) and isinstance(batch[-1], _SCALARS):
            found.append(batch)
            return found
        parts: Any = batch[:MAX_LEAVES]
    elif isinstance(batch, dict | Mapping):
        parts = batch.values()
    elif dataclasses.is_dataclass(batch):
        parts = [getattr(batch, field.name, None) for field in dataclasses.fields(batch)]
    else:
        parts = getattr(batch, "__dict__", {}).values()
    if depth < MAX_DEPTH:
        for part in parts:
            if len(found) >= MAX_LEAVES:
                break
            leaves(part, found, depth + 1)
    return found


def measure_batch(batch: Any) -> tuple[int, int]:
    """The batch's samples and elements; 0 samples where there is no telling."""
    try:
        # Most batches are a few tensors of one length, which is quick to see.
        parts = batch.values() if type(batch) is dict else batch if type(batch) in (list, tuple) else (batch,)
        samples = elements = 0
        for part in parts:
            shape = part.shape if type(part) is torch.Tensor else ()
            if not shape or (samples and shape[0] != samples) or len(parts) > MAX_LEAVES:
                return _measure_any(batch)
            samples, elements = shape[0], elements + shape.numel()
        return samples, elements
    except Exception:  # the report then asks for the batch_size option
        return 0, 0


def _measure_any(batch: Any) -> tuple[int, int]:
    lengths: list[int] = []
    plain: list[int] = []
    elements = 0
    for leaf in leaves(batch, []):
        if isinstance(leaf, list | tuple):
            plain.append(len(leaf))
        elif leaf.ndim:
            lengths.append(leaf.size(0) if isinstance(leaf, torch.Tensor) else len(leaf))
            elements += leaf.numel() if isinstance(leaf, torch.Tensor) else leaf.size
    if declared := _declared_samples(batch):
        return declared, elements
    if not lengths:
        return (plain[0] if plain else 0), 0
    if lengths.count(lengths[0]) == len(lengths):
        return lengths[0], elements
    # Shared masks and tables have other lengths than the samples' own tensors, and are fewer.
    lengths += plain
    return max(lengths, key=lambda length: (lengths.count(length), length > 1)), elements


def _declared_samples(batch: Any) -> int:
    """For batches whose first dimension is not the sample."""
    if not isinstance(batch, list | tuple):
        graphs = getattr(batch, "num_graphs", 0) if not isinstance(batch, dict | torch.Tensor) else 0
        return graphs if isinstance(graphs, int) else 0
    first = batch if isinstance(batch, PackedSequence) or not batch else batch[0]
    if isinstance(first, PackedSequence):
        return int(first.batch_sizes[0])
    # Detection models take a list of images and as long a list of dicts.
    if isinstance(first, list | tuple) and len(batch) == 2 and isinstance(targets := batch[1], list | tuple):
        return len(first) if targets and len(targets) == len(first) and isinstance(targets[0], dict) else 0
    return 0

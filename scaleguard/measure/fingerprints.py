"""Checksums of a rank's first batches and of its data set, to compare ranks by. They are never stored."""

import os
import zlib
from typing import Any

import numpy as np
import torch

from ..records.packet import Fingerprints
from .batches import leaves

MIN_BATCHES = 8
# Of larger samples, evenly spread elements are read.
MAX_ELEMENTS = 2048
# Rank 0 holds all ranks' checksums, so each sends fewer in a larger job.
JOB_SAMPLES, MIN_SAMPLES, MAX_SAMPLES = 32_768, 32, 1024
# How far a data set's attributes are followed, and how many items of a list are read.
MAX_DEPTH, MAX_ITEMS, MAX_VISITS = 5, 32, 2048


class Fingerprinter:
    def __init__(self, world_size: int) -> None:
        self.result = Fingerprints()
        self.wanted = True
        self._batches = MIN_BATCHES
        self._samples = min(max(JOB_SAMPLES // world_size, MIN_SAMPLES), MAX_SAMPLES)

    def add_loader(self, loader: Any) -> None:
        # A stream that workers repeat shows only once each has had two turns.
        self._batches = max(MIN_BATCHES, 2 * (getattr(loader, "num_workers", 0) or 0))
        self.result = Fingerprints(dataset=_dataset_checksum(getattr(loader, "dataset", None)))

    def add_batch(self, batch: Any, samples: int) -> None:
        """Reads the batch now, since the step may change it in place."""
        parts = [leaf for leaf in leaves(batch, []) if getattr(leaf, "ndim", 1)]
        # Without its tensors on a device, what is left of a batch may be the same on all ranks by design.
        if not parts or not all(map(_readable, parts)):
            self.wanted = False
            return
        rows = [_rows(part, self._samples) for part in parts if len(part) == samples]
        own = [zlib.crc32(b"".join(row)) for row in zip(*rows, strict=True)]
        whole = zlib.crc32(b"".join(b"".join(_rows(part, MAX_ITEMS)) for part in parts) + repr(own).encode())
        before = self.result
        self.result = Fingerprints(
            batches=(*before.batches, whole),
            samples=(*before.samples, *own)[: self._samples],
            dataset=before.dataset,
        )
        self.wanted = len(self.result.batches) < self._batches


def _readable(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        plain = type(part).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        return part.is_cpu and part.layout == torch.strided and not part.is_nested and plain
    return not isinstance(part, np.ndarray) or not part.dtype.hasobject


def _rows(part: Any, limit: int, spread: bool = False) -> list[bytes]:
    stride = max(len(part) // limit, 1) if spread else 1
    part = part[::stride][:limit]
    if isinstance(part, list | tuple):
        return [repr(value).encode(errors="replace") for value in part]
    if isinstance(part, torch.Tensor):
        part = part.detach().as_subclass(torch.Tensor)
        part = (part.view(torch.int16) if part.dtype == torch.bfloat16 else part).numpy()
    # An odd stride shares no factor with the usual image widths, so it does not stay in one column.
    return [np.asarray(row).flat[:: np.size(row) // MAX_ELEMENTS | 1].tobytes() for row in part]


def _dataset_checksum(dataset: Any) -> int | None:
    """From the data set's attributes; it is never indexed, which could draw random numbers or read files.

    None unless some attribute lists all its samples: otherwise equal attributes need not mean equal data.
    """
    if not hasattr(dataset, "__len__") or isinstance(dataset, torch.utils.data.IterableDataset):
        return None
    length, lists_samples, checksum = len(dataset), False, 0
    queue: list[tuple[Any, int]] = [(dataset, 0)]
    for value, depth in queue:
        if len(queue) > MAX_VISITS:
            return None
        inner: list[Any] = []
        if isinstance(value, torch.Tensor | np.ndarray):
            if not _readable(value) or isinstance(value, np.memmap):
                return None
            lists_samples |= value.ndim > 0 and len(value) == length
            text = b"".join(_rows(value if value.ndim else value[None], MAX_ITEMS, spread=True))
        elif isinstance(value, list | tuple | range):
            lists_samples |= len(value) == length
            text, inner = b"%d" % len(value), list(value[:: max(len(value) // MAX_ITEMS, 1)])
        elif isinstance(value, str | bytes | int | float | np.generic | os.PathLike):
            text = repr(value)[:4096].encode(errors="replace")
        else:
            text = type(value).__name__.encode()
            if isinstance(value, dict | torch.utils.data.Dataset) or value is dataset:
                fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
                lists_samples |= "_fingerprint" in fields  # Hugging Face's own checksum of the contents
                inner = [item for item, _ in zip(fields.values(), range(MAX_ITEMS), strict=False)]
        checksum = zlib.crc32(text, checksum)
        if depth < MAX_DEPTH:
            queue += [(item, depth + 1) for item in inner]
    return (checksum or 1) if lists_samples else None

"""What a data loader's stored attributes say about the size of its batches."""

from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from ..core.passive import attribute, class_attribute, class_name, class_names, is_a
from .lengths import length_of

# Accelerate and Fabric keep the real loader under these names, and so does a tqdm progress bar.
WRAPPED = ("base_dataloader", "_dataloader", "iterable")
MAX_WRAPPERS = 4


@dataclass(frozen=True)
class LoaderBatches:
    size: int = 0  # the samples in a full batch; 0 where it is unknown
    certain: bool = False  # torch's own code makes the batches, so they really have `size` samples
    per_epoch: int = 0  # the samples that this rank trains on in an epoch; 0 where it is unknown

    @property
    def last(self) -> int:
        return self.size and (self.per_epoch % self.size or self.size)

    def size_of(self, index: int) -> int:
        """The samples in the batch that comes after `index` others, or 0 where that is unknown."""
        batches = self.size and -(-self.per_epoch // self.size)
        return self.last if batches and index % batches == batches - 1 else self.size


def loader_batches(loader: Any) -> LoaderBatches:
    for _ in range(MAX_WRAPPERS):
        if is_a(loader, DataLoader):
            break
        if class_name(loader) == "DataLoaderDispatcher" and attribute(loader, "split_batches") is True:
            return LoaderBatches()  # Rank 0 loads each batch and hands out its parts.
        loader = next((inner for name in WRAPPED if (inner := attribute(loader, name)) is not None), None)
    if not is_a(loader, DataLoader):
        return LoaderBatches()
    sampler = attribute(loader, "batch_sampler")
    found = _of_sampler(attribute(loader, "sampler") if sampler is None else sampler)
    return found if _keeps(loader, DataLoader) else replace(found, certain=False)


def _of_sampler(sampler: Any, depth: int = 0) -> LoaderBatches:
    if {"BatchSamplerShard", "SkipBatchSampler"} & {*class_names(sampler)} and depth < MAX_WRAPPERS:
        # Accelerate gives each rank either whole batches or an equal part of each.
        inner = _of_sampler(attribute(sampler, "batch_sampler"), depth + 1)
        parts = _count(sampler, "num_processes") if attribute(sampler, "split_batches") is True else 1
        return LoaderBatches(inner.size // max(parts, 1), inner.certain)
    size = _count(sampler, "batch_size")
    if not size or not _keeps(sampler, BatchSampler):
        return LoaderBatches(size)
    drawn = _drawn(attribute(sampler, "sampler"))
    return LoaderBatches(
        size, True, drawn - drawn % size if attribute(sampler, "drop_last") is True else drawn
    )


def _drawn(sampler: Any) -> int:
    if _keeps(sampler, DistributedSampler):
        return _count(sampler, "num_samples")
    if _keeps(sampler, RandomSampler) or _keeps(sampler, SequentialSampler):
        return _count(sampler, "_num_samples") or length_of(attribute(sampler, "data_source")) or 0
    return length_of(sampler) or 0


def _keeps(value: Any, kind: type) -> bool:
    """Whether `value` is a `kind` whose class has not replaced the iteration."""
    return is_a(value, kind) and class_attribute(value, "__iter__") is vars(kind)["__iter__"]


def _count(value: Any, name: str) -> int:
    stored = attribute(value, name)
    return max(stored, 0) if type(stored) is int else 0

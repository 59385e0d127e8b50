"""What a data loader says about itself."""

from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from ..records.facts import Loader


def describe_loader(loader: Any) -> Loader:
    if not isinstance(loader, DataLoader):
        return Loader(sampling="custom" if hasattr(loader, "__getitem__") else "stream")
    workers, persistent = loader.num_workers, loader.persistent_workers
    if isinstance(loader.dataset, IterableDataset):
        return Loader(sampling="stream", workers=workers, persistent_workers=persistent)
    length = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while not isinstance(sampler, DistributedSampler) and hasattr(sampler, "sampler"):
        sampler = sampler.sampler
    sampling, shard = "custom", None
    if isinstance(sampler, DistributedSampler):
        sampling, shard = "distributed", (int(sampler.rank), int(sampler.num_replicas))
    elif type(sampler) in (SequentialSampler, RandomSampler) and len(sampler) == length:
        sampling = "custom" if getattr(sampler, "replacement", False) else "whole"
    return Loader(
        sampler=type(sampler).__name__,
        sampling=sampling,
        shard=shard,
        dataset_length=length,
        workers=workers,
        persistent_workers=persistent,
    )

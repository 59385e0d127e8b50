"""What a data loader says about itself."""

from collections.abc import Callable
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


class Prefetching:
    """Counts how often a loader's workers are ahead of training. Runs on the training thread, after a fetch:
    another thread might drop the last reference to the iterator, and so have to shut its workers down."""

    def __init__(self, iterator: Callable[[], Any] | None) -> None:
        self._iterator = iterator
        self._looks = self._ahead = 0

    @property
    def ahead_share(self) -> float | None:
        return self._ahead / self._looks if self._looks else None

    def look(self) -> None:
        if self._iterator is None:
            return
        try:
            iterator = self._iterator()
            if iterator is None or (asked := iterator._tasks_outstanding) < 2:  # the end of an epoch
                return
            pinned = iterator._data_queue is not iterator._worker_result_queue
            ready = iterator._worker_result_queue.qsize() + (iterator._data_queue.qsize() if pinned else 0)
        except Exception:  # an iterator of another kind, or a system whose queues cannot be counted
            self._iterator = None
            return
        self._looks += 1
        # One batch has only just been asked for, and the pinning thread may hold another.
        self._ahead += ready >= max(asked - 1 - pinned, 1)

"""What a data loader's stored attributes say about it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from ..records.facts import Loader
from ..signals import reraise_if_from_signal
from .lengths import length_of
from .passive import attribute, class_attribute, class_name, is_a

MAX_NESTED_SAMPLERS = 8


def describe_loader(loader: Any) -> Loader:
    if not is_a(loader, DataLoader):
        return Loader(sampling="custom" if class_attribute(loader, "__getitem__") else "stream")
    dataset, workers = attribute(loader, "dataset"), _whole(attribute(loader, "num_workers"))
    persistent = attribute(loader, "persistent_workers") is True
    if is_a(dataset, IterableDataset):
        return Loader(sampling="stream", workers=workers, persistent_workers=persistent)
    sampler, length = _innermost_sampler(loader), length_of(dataset)
    sampling, shard = "custom", None
    if is_a(sampler, DistributedSampler):
        rank, replicas = (_whole(attribute(sampler, name)) for name in ("rank", "num_replicas"))
        if rank is not None and replicas is not None:
            sampling, shard = "distributed", (rank, replicas)
    elif type(sampler) is SequentialSampler or type(sampler) is RandomSampler:
        source, drawn = sampler.data_source, attribute(sampler, "_num_samples")
        covers = source is dataset or (length is not None and length_of(source) == length)
        if covers and drawn in (None, length) and not attribute(sampler, "replacement"):
            sampling = "whole"
    return Loader(
        sampler=class_name(sampler),
        sampling=sampling,
        shard=shard,
        dataset_length=length,
        workers=workers,
        persistent_workers=persistent,
    )


def _innermost_sampler(loader: Any) -> Any:
    sampler = attribute(loader, "batch_sampler")
    sampler = attribute(loader, "sampler") if sampler is None else sampler
    for _ in range(MAX_NESTED_SAMPLERS):
        if is_a(sampler, DistributedSampler) or (inner := attribute(sampler, "sampler")) is None:
            break
        sampler = inner
    return sampler


def _whole(value: object) -> int | None:
    return int(value) if type(value) is int or is_a(value, np.integer) else None  # type: ignore[call-overload]


class Prefetching:
    """Counts how often a loader's workers are ahead of training.

    It runs on the training thread, after a fetch. Another thread might drop the last reference to the
    iterator, and would then have to shut its workers down.
    """

    def __init__(self, iterator: Callable[[], Any] | None) -> None:
        self._iterator = iterator
        self._looks = self._ahead = 0

    @property
    def ahead_share(self) -> float | None:
        return self._ahead / self._looks if self._looks else None

    def close(self) -> None:
        self._iterator = None

    def look(self) -> None:
        if self._iterator is None:
            return
        try:
            iterator = self._iterator()
            asked = attribute(iterator, "_tasks_outstanding")
            if (
                type(asked) is not int or asked < 2
            ):  # The iterator is of another kind, or the epoch is ending.
                return
            pinned = iterator._data_queue is not iterator._worker_result_queue
            ready = iterator._worker_result_queue.qsize() + (iterator._data_queue.qsize() if pinned else 0)
        except Exception as error:  # Some systems cannot count the items in a queue.
            reraise_if_from_signal(error)
            self._iterator = None
            return
        self._looks += 1
        # One batch has only just been asked for, and the pinning thread may hold another.
        self._ahead += ready >= max(asked - 1 - pinned, 1)

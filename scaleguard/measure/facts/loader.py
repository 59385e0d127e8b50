"""What a data loader's stored attributes say about it."""

import sys
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from ...records.facts import STREAM_SHARD, Loader
from ..batches.lengths import length_of
from ..core import passive
from ..core.passive import attribute, class_attribute, class_name, class_names, is_a, items

MAX_NESTED_SAMPLERS = 8
# Accelerate and Fabric keep the DataLoader that they wrap under these names.
_WRAPPED = ("base_dataloader", "_dataloader")
_PLACES, _COUNTS = ("rank", "process_index"), ("num_replicas", "num_processes", "world_size")
_LIBRARIES = ("torch.", "accelerate.", "transformers.", "lightning", "pytorch_lightning.", "ignite.")
# With these libraries, some replicas and their data shards are outside the process group.
_OWN_WORLDS = ("byteps", "torchft", "hivemind")


def data_loader_in(loader: Any) -> Any:
    """The DataLoader that `loader` is or wraps, or None."""
    found = (*(attribute(loader, name) for name in _WRAPPED), loader)
    return next((one for one in found if is_a(one, DataLoader)), None)


def describe_loader(given: Any) -> Loader:
    if (loader := data_loader_in(given)) is None:
        return Loader(sampling="custom" if class_attribute(given, "__getitem__") else "stream")
    dataset, sampler = attribute(loader, "dataset"), attribute(loader, "batch_sampler")
    if is_a(dataset, IterableDataset):
        described = Loader(sampling="stream", splitters=_splitters_of(given, dataset))
    else:
        samplers = samplers_in(attribute(loader, "sampler") if sampler is None else sampler)
        described = describe_sampling(dataset, samplers)
        if described.shard:
            start = _start_of(dataset, samplers[-1], described.dataset_length)
            described = replace(described, dataset_start=start)
        described = replace(described, samplers=tuple(map(class_name, samplers)))
    return replace(
        described,
        shards_elsewhere=any(name in sys.modules for name in _OWN_WORLDS),
        workers=whole_number(attribute(loader, "num_workers")),
        persistent_workers=attribute(loader, "persistent_workers") is True,
    )


def samplers_in(sampler: Any) -> list[Any]:
    """`sampler` and those that it draws from, the outermost first."""
    found = [sampler]
    while len(found) < MAX_NESTED_SAMPLERS:
        # Lightning's DistributedSamplerWrapper keeps its sampler in a data set of its own.
        inner = [attribute(found[-1], name) for name in ("batch_sampler", "sampler")]
        inner.append(attribute(attribute(found[-1], "dataset"), "_sampler"))
        if (following := next((one for one in inner if one is not None), None)) is None:
            break
        found.append(following)
    return found


def describe_sampling(dataset: Any, samplers: list[Any]) -> Loader:
    length, innermost = length_of(dataset), samplers[-1]
    if splitters := [(one, shard) for one in samplers if (shard := _shard_of(one))]:
        place, parts = 0, 1
        for _, (own_place, own_parts) in splitters:
            place, parts = place * own_parts + own_place, parts * own_parts
        last = splitters[-1][0]
        plain = class_attribute(last, "__iter__") is DistributedSampler.__iter__
        seeded = plain and attribute(last, "shuffle") is True
        return Loader(
            sampler=class_name(splitters[0][0]),
            sampling="distributed",
            shard=(place, parts),
            splitters=tuple(class_name(one) for one, _ in splitters),
            shuffle_seed=_seed_of(last) if seeded else None,
            sampler_length=length_of(attribute(last, "dataset")) if plain else None,
            dataset_length=length,
        )
    whole = False
    if type(innermost) is SequentialSampler or type(innermost) is RandomSampler:
        source, drawn = innermost.data_source, attribute(innermost, "_num_samples")
        covers = source is dataset or (length is not None and length_of(source) == length)
        whole = covers and drawn in (None, length) and not attribute(innermost, "replacement")
    return Loader(
        sampler=class_name(innermost), sampling="whole" if whole else "custom", dataset_length=length
    )


def chooses_by_hand(samplers: list[Any]) -> bool:
    """Whether the user's own code or list decides which samples each rank gets."""
    for at, sampler in enumerate(samplers):
        method = class_attribute(sampler, "__iter__")
        module = attribute(method, "__module__")
        if is_a(sampler, SubsetRandomSampler) or not (type(module) is str and module.startswith(_LIBRARIES)):
            return True
        # A sampler inside a sharding one only selects samples, unless it stores a rank too.
        if _shard_of(sampler) and not any(map(_stored_shard, samplers[at + 1 :])):
            break
    return False


def whole_number(value: object) -> int | None:
    return int(value) if type(value) is int or is_a(value, np.integer) else None  # type: ignore[call-overload]


def _splitters_of(given: Any, stream: Any) -> tuple[str, ...]:
    if STREAM_SHARD in class_names(stream) and (_stored_shard(stream) or (0, 1))[1] > 1:
        return (STREAM_SHARD,)
    # Under the dispatcher, rank 0 reads its own stream for all the ranks.
    return (class_name(given),) if class_name(given) == "DataLoaderDispatcher" else ()


def _stored_shard(value: Any) -> tuple[int, int] | None:
    stored = ([whole_number(attribute(value, name)) for name in names] for names in (_PLACES, _COUNTS))
    place, parts = (next((number for number in numbers if number is not None), None) for numbers in stored)
    return (place, parts) if place is not None and parts is not None and 0 <= place < parts else None


def _shard_of(sampler: Any) -> tuple[int, int] | None:
    """The shard's index and the number of shards, for the sampler classes that are known to shard.

    Any other sampler may store a rank without using it, and is judged by the indices that it yields.
    """
    is_known = is_a(sampler, DistributedSampler) or "BatchSamplerShard" in class_names(sampler)
    return _stored_shard(sampler) if is_known else None


def _seed_of(sampler: Any) -> int | None:
    seed = whole_number(attribute(sampler, "seed"))
    return None if seed is None else seed % 2**63


def _start_of(dataset: Any, sampler: Any, length: int | None) -> int | None:
    """The offset of a data set, or of its sampler's indices, within data that is at least twice as large."""
    listed = attribute(sampler, "indices") if is_a(sampler, SubsetRandomSampler) else sampler
    if is_a(dataset, Subset):
        listed, length = attribute(dataset, "indices"), length_of(attribute(dataset, "dataset"))
    if (
        length
        and is_a(listed, list, tuple, range, np.ndarray)
        and 0 < 2 * (length_of(listed) or 0) <= length + 1
    ):
        if is_a(listed, list, tuple):
            return whole_number(items(listed, 1)[0])
        return whole_number(listed[0]) if type(listed) is range or type(listed) is np.ndarray else None
    stored = [dataset, *passive.attributes(dataset, 32)]
    stored += [item for one in stored if type(one) is tuple for item in items(one, 8)]
    for tensor in stored:
        if type(tensor) is torch.Tensor and length_of(tensor) == length:
            with passive.unobserved():
                dense = tensor.layout == torch.strided and not tensor.is_nested
                size = tensor.untyped_storage().nbytes() // tensor.element_size() if dense else 0
                if length and size * (length + 1) >= 2 * tensor.numel() * length > 0:
                    return int(tensor.storage_offset())
    return None

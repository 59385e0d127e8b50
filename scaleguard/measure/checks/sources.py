"""Takes a checksum of the data that a loader splits. Splitting works only if that is alike on all ranks."""

import operator
import os
import zlib
from pathlib import PosixPath, WindowsPath
from types import GeneratorType
from typing import Any

import numpy as np
import torch

from ..batches.lengths import length_of
from ..core.passive import attribute, attributes, is_a, items, stored_length
from .fingerprints import MAX_ITEMS, dataset_checksum

# Reading more names than this would delay training noticeably.
MAX_NAMES = 2_000_000
# A stream is read at this batch, which is the first that every way of measuring sees.
STREAM_PLACE, STREAM_SAMPLES = 2, 16


def _listings(dataset: Any) -> list[Any]:
    """What a data set has stored with one item for each sample."""
    stored, length = [dataset, *attributes(dataset, MAX_ITEMS)], length_of(dataset) or 0
    stored += [
        item for one in stored if type(one) is tuple and len(one) != length for item in one[:MAX_ITEMS]
    ]
    listed = (one for one in stored if is_a(one, list, tuple, torch.Tensor, np.ndarray))
    return [one for one in listed if length_of(one) == length > 1]


def listing_checksum(dataset: Any) -> int | None:
    checksums = tuple(filter(None, map(dataset_checksum, _listings(dataset))))
    return hash(checksums) & 0xFFFFFFFF if checksums else None


def names_checksums(dataset: Any) -> tuple[int, ...]:
    """A checksum of the files or texts that a data set lists, whatever their order and their folder."""
    for names in _listings(dataset):
        if (type(names) is not list and type(names) is not tuple) or len(names) > MAX_NAMES:
            continue
        if type(names[0]) is tuple and set(map(type, names)) == {tuple} and all(names):
            names = list(map(operator.itemgetter(0), names))  # Each has its label beside it.
        if type(names[0]) in (str, PosixPath, WindowsPath) and len(set(map(type, names))) == 1:
            texts = list(map(str, names))
            return (zlib.crc32(ascii([os.path.basename(end(texts)) for end in (min, max)]).encode()),)
    return ()


def stream_checksums(iterator: Any) -> tuple[int, ...]:
    """A checksum for each field of the samples that Accelerate's shard has just read for all the ranks.

    Fields that are the same in every sample are left out.
    """
    reading = attribute(attribute(iterator, "_dataset_fetcher"), "dataset_iter")
    frame = reading.gi_frame if type(reading) is GeneratorType else None
    samples = frame.f_locals.get("current_batch") if frame else None
    if type(samples) is not list:
        return ()
    fields = zip(*map(_fields_of, samples[:STREAM_SAMPLES]), strict=False)
    checksums = [tuple(map(_checksum_of, values)) for values in fields]
    return tuple(hash(own) & 0xFFFFFFFF for own in checksums if None not in own and len(set(own)) > 1)


def _fields_of(sample: Any) -> list[Any]:
    is_record = is_a(sample, dict) or (is_a(sample, tuple) and stored_length(sample) <= MAX_ITEMS)
    return items(sample, MAX_ITEMS) if is_record else [sample]


def _checksum_of(value: Any) -> int | None:
    return dataset_checksum([value])

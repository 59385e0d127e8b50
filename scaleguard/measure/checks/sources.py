"""Takes a checksum of the data that a loader splits. Splitting works only if that is alike on all ranks."""

import operator
import os
import zlib
from pathlib import PosixPath, WindowsPath
from types import GeneratorType
from typing import Any

from ..batches.lengths import length_of
from ..core.passive import attribute, attributes
from .fingerprints import MAX_ITEMS, batch_checksum

# Going through more names than this would be felt.
MAX_NAMES = 2_000_000
# A stream is read at this batch, which is the first that every way of measuring sees.
STREAM_PLACE, STREAM_SAMPLES = 2, 4


def names_checksum(dataset: Any) -> int | None:
    """A checksum of the files or texts that a data set lists, whatever their order and their folder.

    Numbers would not do, since many benchmarks make random ones on each rank.
    """
    length = length_of(dataset) or 0
    for names in (dataset, *attributes(dataset, MAX_ITEMS)):
        if (type(names) is not list and type(names) is not tuple) or not 1 < len(
            names
        ) == length <= MAX_NAMES:
            continue
        if type(names[0]) is tuple and set(map(type, names)) == {tuple} and all(names):
            names = list(map(operator.itemgetter(0), names))  # Each has its label beside it.
        if type(names[0]) in (str, PosixPath, WindowsPath) and len(set(map(type, names))) == 1:
            texts = list(map(str, names))
            return zlib.crc32(ascii([os.path.basename(end(texts)) for end in (min, max)]).encode())
    return None


def stream_checksum(iterator: Any) -> int | None:
    """A checksum of the samples that Accelerate's shard of a stream has just read for all the ranks."""
    reading = attribute(attribute(iterator, "_dataset_fetcher"), "dataset_iter")
    frame = reading.gi_frame if type(reading) is GeneratorType else None
    samples = frame.f_locals.get("current_batch") if frame else None
    return batch_checksum(samples[:STREAM_SAMPLES]) if type(samples) is list else None

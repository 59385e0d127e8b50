"""Checksums of a rank's first batches and of its data set, to compare ranks by. They are never stored."""

import math
import zlib
from pathlib import PosixPath, WindowsPath
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch.utils.data import Dataset, IterableDataset

from ...jobs_errors import reraise_if_the_jobs
from ...records.packet import Fingerprints
from ...records.steps import Array
from ..batches.contents import contents_of, guess_samples, is_no_batch
from ..batches.lengths import length_of
from ..core import passive
from ..core.instrument import Instrument, Rank
from ..core.memory import memory_of
from ..core.passive import attribute, is_a, items, stored_length
from ..facts.loader import data_loader_in

MIN_BATCHES = 8
# At most this many elements are read of one sample and of one batch, spread evenly over each sample.
SAMPLE_ELEMENTS, BATCH_ELEMENTS = 2048, 2**18
# Rank 0 holds all ranks' checksums, so each sends fewer in a larger job.
JOB_SAMPLES, MIN_SAMPLES, MAX_SAMPLES = 32_768, 32, 1024
# These bound how far a data set's attributes are followed, and how much of each is read.
MAX_DEPTH, MAX_ITEMS, MAX_VISITS, ITEM_ELEMENTS = 5, 32, 2048, 256


class Fingerprinter:
    def __init__(self, world_size: int) -> None:
        self.result = Fingerprints()
        self.wanted = True
        self._batches = MIN_BATCHES
        self._samples = min(max(JOB_SAMPLES // world_size, MIN_SAMPLES), MAX_SAMPLES)

    def add_loader(self, loader: Any, workers: int | None) -> None:
        # Workers that repeat a stream can be detected only after each has yielded two batches.
        self._batches = max(MIN_BATCHES, 2 * (workers or 0))
        self.result = Fingerprints(dataset=dataset_checksum(attribute(data_loader_in(loader), "dataset")))

    def add_batch(self, batch: Any) -> None:
        """Read the batch now, since the step may change it in place."""
        samples = guess_samples(contents := contents_of(batch))
        views = [memory_of(array) for array, _ in contents.arrays]
        arrays = [view for view in views if view is not None]
        # The part of a batch that can be read may be the same on all ranks by design.
        if contents.hidden or len(arrays) < len(views) or not (arrays or contents.lists):
            self.wanted = False
            return
        lists = contents.lists[:MAX_ITEMS]
        elements = sum(min(array[:1].size, SAMPLE_ELEMENTS) for array in arrays) + ITEM_ELEMENTS * len(lists)
        count = min(max(BATCH_ELEMENTS // max(elements, 1), 1), self._samples)
        parts = [(len(array), _rows(array[:count], SAMPLE_ELEMENTS)) for array in arrays]
        parts += [(stored_length(values), list(map(_plain_bytes, items(values, count)))) for values in lists]
        by_sample = zip(*(rows for length, rows in parts if length == samples), strict=True)
        before = self.result
        self.result = replace(
            before,
            batches=(*before.batches, zlib.crc32(b"".join(row for _, rows in parts for row in rows))),
            samples=(*before.samples, *(zlib.crc32(b"".join(row)) for row in by_sample))[: self._samples],
        )
        self.wanted = len(self.result.batches) < self._batches


class BatchChecksums(Instrument):
    def __init__(self, rank: Rank, loader: Any) -> None:
        super().__init__(rank)
        self.prints = prints = Fingerprinter(rank.job.world_size)
        self._read_in = -1  # the step before the latest batch that was read
        workers = rank.facts.latest.loader.workers
        rank.facts.attempt("read the data set", lambda: prints.add_loader(loader, workers), None)

    def batch_comes(self, batch: Any) -> None:
        recorder, prints = self.recorder, self.prints
        if prints.wanted and self._read_in != recorder.steps and not is_no_batch(batch):
            self._read_in = recorder.steps
            try:
                # A second epoch repeats the first one's samples, as it should.
                prints.wanted = recorder.epochs <= 1
                if prints.wanted:
                    prints.add_batch(batch)
            except Exception as error:  # A batch that cannot be read tells nothing, and that is no fault.
                reraise_if_the_jobs(error)
                prints.wanted = False

    def input_comes(self, inputs: Any) -> None:
        if not self.rank.facts.latest.loader.sampler:  # Otherwise its batches are read, on the CPU.
            self.batch_comes(inputs)


def batch_checksum(batch: Any) -> int | None:
    """A checksum of a batch's first samples, or None where they cannot be read."""
    prints = Fingerprinter(JOB_SAMPLES)
    try:
        prints.add_batch(batch)
    except Exception as error:
        reraise_if_the_jobs(error)
    return next(iter(prints.result.batches), None)


def _rows(array: Array, elements: int) -> list[bytes]:
    """The bytes of about `elements` elements from each row."""
    if array.ndim > 1 and (size := math.prod(array.shape[1:])) > elements:
        # An odd stride shares no factor with the usual image widths, so it does not stay in one column.
        places = np.unravel_index(np.arange(0, size, size // elements | 1), array.shape[1:])
        index: Any = (slice(None), *places)
        array = array[index]
    return [array[row : row + 1].tobytes() for row in range(len(array))]


def _plain_bytes(value: Any) -> bytes:
    """A short form of a number, a string or a path. Anything else counts only by its class."""
    if type(value) is PosixPath or type(value) is WindowsPath:
        value = str(value)
    if type(value) is str or type(value) is bytes:
        return ascii((len(value), value[:: len(value) // ITEM_ELEMENTS | 1])).encode()
    if type(value) is int or type(value) is bool:
        return b"%d" % (value & 2**64 - 1)
    if type(value) is float:
        return value.hex().encode()
    if is_a(value, np.number):
        return np.generic.tobytes(value)
    return ascii(passive.class_name(value)).encode()


def dataset_checksum(dataset: Any) -> int | None:
    """A checksum of the data set's attributes. It is never indexed, which could draw random numbers.

    The result is None unless some attribute lists all the samples, since equal attributes need not mean
    equal data otherwise.
    """
    if dataset is None or is_a(dataset, IterableDataset):
        return None
    length, lists_samples, checksum = length_of(dataset), False, 0
    queue: list[tuple[Any, int]] = [(dataset, 0)]
    for value, depth in queue:
        if len(queue) > MAX_VISITS:
            return None
        inner: list[Any] = []
        text = _plain_bytes(value)
        if is_a(value, torch.Tensor, np.ndarray):
            if is_a(value, np.memmap) or (view := memory_of(value)) is None:
                return None
            lists_samples |= view.shape[:1] == (length,)
            view = np.atleast_1d(view)
            text = b"".join(_rows(view[:: max(len(view) // MAX_ITEMS, 1)][:MAX_ITEMS], ITEM_ELEMENTS))
        elif type(value) is range:
            lists_samples |= len(value) == length
            text = repr(value).encode()
        elif is_a(value, list, tuple):
            lists_samples |= stored_length(value) == length
            text, inner = b"%d" % stored_length(value), items(value, MAX_ITEMS, spread=True)
        elif is_a(value, dict):
            inner = items(value, MAX_ITEMS)
        if is_a(value, Dataset) or value is dataset:
            lists_samples |= attribute(value, "_fingerprint") is not None  # This is Hugging Face's checksum.
            inner += passive.attributes(value, MAX_ITEMS)
        checksum = zlib.crc32(text, checksum)
        if depth < MAX_DEPTH:
            queue += [(item, depth + 1) for item in inner]
    return (checksum or 1) if lists_samples else None

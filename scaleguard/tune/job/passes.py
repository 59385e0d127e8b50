"""Takes checksums of all that the loaders of a checked trial give, with their random draws pinned."""

import itertools
import threading
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data._utils.fetch import _IterableDatasetFetcher, _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ...jobs_errors import reraise_if_the_jobs
from ...measure.checks.fingerprints import Fingerprinter
from ...measure.core.passive import is_a
from ...measure.core.wrapping import Function, wrap
from ..notes import Pass
from .draws import DrawWatch, checksum, generators_in, global_generators, pinned

# Iterators and fetchers carry what is known of them under these names.
PASS, GENERATORS, FETCHES = "_scaleguard_pass", "_scaleguard_generators", "_scaleguard_fetches"
# So many batches are read at most, over all passes.
MAX_BATCHES = 20_000


class Passes:
    def __init__(self, folder: Path) -> None:
        self.seen: list[Pass] = []
        self._draws, self._batches = DrawWatch(folder), 0
        self._thread = threading.local()  # has `opening` inside `__iter__`, and `fetching` inside a data set
        wrap(DataLoader, "__iter__", self._open, self._is_outermost)
        wrap(_BaseDataLoaderIter, "_next_index", self._next_index, self._is_outermost)
        wrap(_BaseDataLoaderIter, "__next__", self._next, self._is_outermost)
        wrap(_IterableDatasetFetcher, "__init__", self._open_stream)
        for kind in (_MapDatasetFetcher, _IterableDatasetFetcher):
            wrap(kind, "fetch", self._fetch)

    def _is_outermost(self) -> bool:
        """Whether this is outside any data set's code.

        A loader that is read inside a data set is part of that.
        """
        return get_worker_info() is None and not vars(self._thread).get("fetching")

    def _open(self, original: Function, loader: Any, /) -> Any:
        self.seen.append(Pass(is_stream=is_a(loader.dataset, IterableDataset), workers=loader.num_workers))
        if loader.num_workers:
            self._draws.workers_start(generators_in(loader.dataset, loader.collate_fn))
        self._thread.opening = at = len(self.seen) - 1  # Workers get their first indices at once.
        try:
            iterator = original(loader)
        finally:
            del self._thread.opening
        setattr(iterator, PASS, at)
        return iterator

    def _next_index(self, original: Function, iterator: Any, /) -> Any:
        if (at := vars(self._thread).get("opening", vars(iterator).get(PASS))) is None:
            return original(iterator)
        indices = self.seen[at].indices
        # With workers a sampler draws earlier relative to the model, so its draws are pinned.
        with pinned(global_generators(), checksum((at, len(indices)))):
            index = original(iterator)
        indices.append(checksum(index))
        return index

    def _next(self, original: Function, iterator: Any, /) -> Any:
        if (at := vars(iterator).get(PASS)) is None or self._batches >= MAX_BATCHES:
            return original(iterator)
        current = self.seen[at]
        try:
            batch = original(iterator)
        except StopIteration:
            current.has_ended = True
            raise
        self._batches += 1
        prints = Fingerprinter(1)
        try:
            prints.add_batch(batch)
        except Exception as error:  # `tune` says that the batches could not be compared.
            reraise_if_the_jobs(error)
        current.batches.append(next(iter(prints.result.batches), None))
        if current.is_stream:
            current.samples += prints.result.samples or prints.result.batches
        return batch

    def _open_stream(
        self, original: Function, fetcher: Any, dataset: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        return self._in_dataset(
            generators_in(dataset), 0, lambda: original(fetcher, dataset, *args, **kwargs)
        )

    def _fetch(self, original: Function, fetcher: Any, index: Any, /) -> Any:
        own = vars(fetcher)
        if GENERATORS not in own:
            own[GENERATORS], own[FETCHES] = (
                generators_in(fetcher.dataset, fetcher.collate_fn),
                itertools.count(),
            )
        # All workers of a stream draw alike, so one that shuffles and does not shard gives equal batches.
        key = checksum(next(own[FETCHES]) if is_a(fetcher, _IterableDatasetFetcher) else index)
        return self._in_dataset(own[GENERATORS], key, lambda: original(fetcher, index))

    def _in_dataset(self, generators: list[Any], key: int, read: Function) -> Any:
        if vars(self._thread).get("fetching"):
            return read()
        self._thread.fetching = True
        everything = list({id(one): one for one in (*global_generators(), *generators)}.values())
        try:
            with self._draws.pinned(everything, key):
                return read()
        finally:
            self._thread.fetching = False

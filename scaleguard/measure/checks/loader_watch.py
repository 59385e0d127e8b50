"""Watches every DataLoader's batches on the training thread, and tells training's from validation's."""

import time
from threading import get_ident
from typing import Any

from msgspec.structs import replace
from torch.compiler import is_dynamo_compiling
from torch.utils.data import IterableDataset, dataloader

from ...records.facts import STREAM_SHARD, Loader, Passes
from ...records.phases import ASIDE, DATA, VALIDATION
from ..batches.lengths import length_of
from ..core.instrument import Instrument, Rank
from ..core.passive import attribute, is_a
from ..core.tape import UNMARKED_VALIDATION, phase_of
from ..core.wrapping import Function
from ..facts.loader import data_loader_in, describe_sampling, samplers_in, whole_number
from ..loop import Setting
from .draws import loaders_generators
from .passes import TrainingPasses
from .sources import STREAM_PLACE, listing_checksum, names_checksums, stream_checksums
from .validation import ValidationPasses

MAX_VALIDATION_LOADERS = 4
# A trainer may fetch a batch or two ahead, which distorts the batches per step below this many steps.
MIN_STEPS = 8
_VALIDATING = (VALIDATION, UNMARKED_VALIDATION)


class LoaderWatch(Instrument):
    """Watches loaders without holding them. A data set is recognised by its class and its length."""

    def __init__(self, rank: Rank, setting: Setting) -> None:
        super().__init__(rank)
        self.validation: list[ValidationPasses] = []
        self._world_size = rank.job.world_size
        # Lightning counts the batches of a pass, and so never asks for the one after the last.
        self._training = TrainingPasses(setting.trainer == "lightning" and not setting.limits_batches)
        loader = data_loader_in(setting.loader)
        self._dataset = None if loader is None else _identity(attribute(loader, "dataset"))
        self.source: tuple[int, ...] = ()  # Both are as in `Fingerprints`.
        self.listing: int | None = None
        splitters = rank.facts.latest.loader.splitters if self._world_size > 1 else ()
        self._reads_stream = STREAM_SHARD in splitters
        if splitters:
            dataset = attribute(loader, "dataset")
            self.source = rank.facts.attempt("read the data set", lambda: names_checksums(dataset), ())
            self.listing = rank.facts.attempt("read the data set", lambda: listing_checksum(dataset), None)
        self._iterator: int | None = None  # the id of training's current one
        self._settled: int | None = None  # the same, once no check needs the rest of its pass
        self._began_in, self._fetches = -1, 0
        self._validates_on_the_rest = self._failed = False
        self._validation: dict[tuple[object, Loader], ValidationPasses] = {}
        self._validating: dict[int, tuple[ValidationPasses | None, int]] = {}  # by iterator: its last place

    def install(self) -> None:
        iterator = getattr(dataloader, "_BaseDataLoaderIter", None)
        self.patches.replace(iterator, "_next_index", self._watching_indices)
        self.patches.replace(iterator, "__next__", self._watching_batches)

    def counters(self) -> dict[str, Any]:
        training, steps = self._training, self.recorder.steps
        coverage = None if self._validates_on_the_rest else training.coverage
        passes = replace(
            coverage.result if coverage else Passes(),
            same_order=training.order.repeats,
            may_not_shuffle=bool(training.order.repeats) and training.may_not_shuffle,
            batches_per_step=max(round(self._fetches / steps), 1)
            if training.is_whole and steps >= MIN_STEPS
            else 1,
        )
        return {
            "passes": None if self._failed or passes == Passes() else passes,
            "validation": tuple(one.result() for one in self.validation),
        }

    def _watching_indices(self, original: Function) -> Function:
        recorder, training = self.recorder, self._training

        def next_index(iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or (id(iterator) == self._settled and iterator._num_yielded):
                return original(iterator, *args, **kwargs)
            if recorder.thread != get_ident() or self._failed:
                return original(iterator, *args, **kwargs)
            try:
                indices = original(iterator, *args, **kwargs)
            except StopIteration:
                if id(iterator) == self._iterator:
                    training.ends()
                raise
            try:
                place = getattr(iterator, "_send_idx", iterator._num_yielded)  # Workers get indices early.
                if not place or self._began_in < 0:
                    self._pass_begins(iterator, place)
                if training.is_looking and id(iterator) == self._iterator:
                    training.drawn(place, indices)
            except Exception as error:
                self._fail(error)
            return indices

        return next_index

    def _watching_batches(self, original: Function) -> Function:
        recorder = self.recorder

        def next_batch(iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or args or kwargs:
                return original(iterator, *args, **kwargs)
            if id(iterator) == self._settled and recorder.current not in _VALIDATING:
                batch = original(iterator)
                self._fetches += recorder.current == DATA
                return batch
            if recorder.thread != get_ident() or self._failed:
                return original(iterator)
            return self._next_batch(original, iterator)

        return next_batch

    def _next_batch(self, original: Function, iterator: Any) -> Any:
        recorder, asked_at = self.recorder, time.perf_counter()
        is_read = self._reads_stream and attribute(iterator, "_num_yielded") == STREAM_PLACE
        generators = (
            self.rank.facts.attempt("read the generators", loaders_generators, None) if is_read else None
        )
        batch = original(iterator)
        try:
            if recorder.current in _VALIDATING:
                if self._world_size > 1:
                    self._validation_batch(iterator, batch, asked_at)
            elif id(iterator) == self._iterator:
                self._fetches += recorder.current == DATA
                if is_read:  # Samples that depend on random draws may differ by rank in a correct job.
                    self._reads_stream = False
                    self.source = stream_checksums(iterator) if generators == loaders_generators() else ()
                if self._training.is_looking:
                    self._training.fetched(iterator._num_yielded - 1, batch, recorder.steps - self._began_in)
                self._settled = None if self._training.is_looking or self._reads_stream else self._iterator
        except Exception as error:
            self._fail(error)
        return batch

    def _pass_begins(self, iterator: Any, place: int) -> None:
        recorder, self._settled = self.recorder, None
        if id(iterator) == self._iterator:  # Another iterator may have taken the address.
            self._iterator = None
        aside = recorder.held is not None or phase_of(recorder.current) in ASIDE
        # Of two passes that begin together, as in `zip(loader, loader)`, the second is no new epoch.
        if aside or (recorder.steps == self._began_in and self._iterator is not None):
            return
        identity = _identity(iterator._dataset)
        self._dataset = self._dataset or identity
        if identity == self._dataset:
            self._iterator, self._began_in = id(iterator), recorder.steps
            self._training.begins(iterator._dataset, iterator._index_sampler, from_the_start=not place)

    def _validation_batch(self, iterator: Any, batch: Any, asked_at: float) -> None:
        place = iterator._num_yielded - 1
        passes, last_place = self._validating.get(id(iterator), (None, place))
        if place <= last_place:
            if len(self._validating) > 2 * MAX_VALIDATION_LOADERS:
                self._validating.clear()
            if passes := self._validation_of(iterator._dataset, iterator._index_sampler):
                passes.begins()
        self._validating[id(iterator)] = passes, place
        if passes:
            passes.fetched(place, batch, asked_at, time.perf_counter())

    def _validation_of(self, dataset: Any, sampler: Any) -> ValidationPasses | None:
        is_stream, identity = is_a(dataset, IterableDataset), _identity(dataset)
        described = (
            Loader(sampling="stream") if is_stream else describe_sampling(dataset, samplers_in(sampler))
        )
        self._validates_on_the_rest |= identity == self._dataset and described.sampling == "custom"
        key = identity, described
        if key not in self._validation and len(self.validation) < MAX_VALIDATION_LOADERS:
            batch_size = whole_number(attribute(sampler, "batch_size"))
            self._validation[key] = ValidationPasses(dataset, described, batch_size, self._world_size)
            self.validation.append(self._validation[key])
        return self._validation.get(key)

    def _fail(self, error: Exception) -> None:
        self._failed = True
        self.close()
        self.rank.warn("stopped watching the loaders", error)


def _identity(dataset: Any) -> tuple[int, int | None]:
    return id(type(dataset)), length_of(dataset)

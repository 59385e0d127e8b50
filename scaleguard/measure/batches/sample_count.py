"""Counts the samples in each batch.

The loader's batch size is used first, and the batch confirms it or shows that it is short. Without that size,
the batch's shapes are used, and then the size that the step logs. If the first batches contradict one of
these sources, the count is unknown.
"""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from ...jobs_errors import reraise_if_the_jobs
from ...records.batching import Batching
from ..core.passive import attribute, bytes_in, named_modules
from ..facts.collector import Warn
from ..loop import Setting
from .contents import Contents, contents_of, guess_samples, measure_plain
from .loader_batches import LoaderBatches, loader_batches
from .tokens import tokens_of

BatchSize = int | Callable[[Any], int] | None

# These all lie within the default warm-up.
FIRST_BATCHES = 4
OPTION, BATCH, TRAINER = "the batch_size option", "the batch", "the trainer"
INPUT = "the model's input"


class SampleCounter:
    def __init__(self, setting: Setting, given: BatchSize, warn: Warn) -> None:
        self._given, self._warn = given, warn
        self._world_size, self._trainer_size = setting.world_size or 1, setting.batch_size or 0
        self._loader, self._time_first = LoaderBatches(), False
        try:
            self._loader = loader_batches(setting.loader)
            self._time_first = _takes_time_first(setting.models)
        except Exception as error:
            warn("could not read the loader's batch size", error)
        self._teller = "the loader"
        if self._trainer_size and not self._loader.size:
            self._loader, self._teller = LoaderBatches(self._trainer_size), TRAINER
        if setting.limits_batches:
            self._loader = LoaderBatches(self._loader.size_of(0), self._loader.certain)
        self._batches = 0
        # These are about the first batches: their lengths, the sizes that all have had, and their counts.
        self._lengths: set[int] = set()
        self._steady: set[int] | None = None
        self._counted: list[int] = []
        self._logged: set[int] = set()
        self._is_confirmed = self._has_tokens = self._counts_inputs = self._is_counted = False
        # Whenever this is replaced, rank 0 gets the new one.
        self.facts = Batching(
            manual_optimization=setting.manual_optimization,
            groups_by_length=setting.groups_by_length,
            loader_size=self._loader.size,
            whole_epochs=not setting.limits_batches,
        )

    def count(self, batch: Any) -> tuple[int, int]:
        """The batch's samples, which are 0 where they are unknown, and the elements in its tensors."""
        self._is_counted = self._given is not None and not (batch is None and callable(self._given))
        return self._measured(batch, self._is_counted)

    def skip(self, batches: int) -> None:
        """So many batches have gone by uncounted."""
        self._batches += batches

    def count_input(self, module: Any, inputs: Any) -> tuple[int, int]:
        """Like `count`, for the model's inputs in a step without a batch. They may be a part of a batch."""
        if not self._counts_inputs:
            self._counts_inputs, self._loader, self._batches = True, LoaderBatches(), 0
            self._counted, self._lengths, self._steady, self._is_confirmed = [], set(), None, False
            self._time_first |= _takes_time_first([module])
        samples, elements = self._measured(inputs, self._given is not None and not self._is_counted)
        return samples * (not self._is_counted), elements

    def inputs_disagree(self, why: str) -> None:
        if not self._is_counted:
            self.facts = replace(self.facts, source="", disagreement=why)

    def _measured(self, batch: Any, by_option: bool) -> tuple[int, int]:
        try:
            samples, elements = (0, 0) if batch is None else self._count(batch)
        except Exception as error:  # The report then asks for the batch_size option.
            reraise_if_the_jobs(error)
            samples, elements = 0, 0
        try:
            if by_option and self._given is not None:
                samples = max(int(self._given(batch)), 0) if callable(self._given) else self._given
        except Exception as error:
            self._warn("stopped calling the batch_size function", error)
            self._given = None
            self._judge()
        return samples, elements

    def trainer_counts(self, samples: object) -> None:
        """The step has told its trainer how large its batch is, as in Lightning's `log(batch_size=...)`."""
        # A size of 1 is commonly given only to have a plain mean taken.
        if self._batches <= FIRST_BATCHES and type(samples) is int and samples > 1:
            self._logged.add(samples)
            self._judge()

    def close(self) -> None:
        """Let go of the user's objects."""
        self._given = None

    def _count(self, batch: Any) -> tuple[int, int]:
        expected, self._batches = self._loader.size_of(self._batches), self._batches + 1
        samples, elements = measure_plain(batch)
        if self._batches <= FIRST_BATCHES:
            contents, tokens = contents_of(batch), tokens_of(batch)
            self._has_tokens |= tokens.number > 0
            self._is_confirmed |= expected in contents.sizes(expected)
            self._lengths.add(contents.common_length)
            self._steady = contents.sizes() if self._steady is None else self._steady & contents.sizes()
            self._counted.append(samples := self._samples_in(contents, expected))
            size = bytes_in([array for array, _ in contents.arrays]) / max(contents.elements, 1)
            self._judge(padding_counted=tokens.with_padding, element_bytes=self.facts.element_bytes or size)
            return samples, contents.elements
        if not samples or (samples != expected if expected else self._time_first):
            contents = contents_of(batch)
            samples, elements = self._samples_in(contents, expected), contents.elements
        if self.facts.source == TRAINER:
            samples = samples or self.facts.logged_size
        return samples * (not self.facts.disagreement), elements

    def _samples_in(self, contents: Contents, expected: int) -> int:
        loader, usual = self._loader, self._counted[-1] if self._counted else 0
        # An epoch may have begun unseen, so that a full batch or the last one is not where it was expected.
        for size in filter(None, (expected, loader.size, loader.last)):
            if size in contents.sizes(size):
                return size
        shown = guess_samples(contents, self._time_first, self._steady)
        shown = shown or guess_samples(contents, self._time_first, range(usual))  # It may be a short batch.
        if not loader.certain:
            return shown or expected * self._is_confirmed
        # A longer batch, or a single row of tokens, has its samples joined end to end.
        return shown if 0 < shown < loader.size and (self._is_confirmed or shown > 1) else expected

    def _judge(self, **fields: Any) -> None:
        size, counted, logged = self._loader.size, set(self._counted) - {0}, self._logged
        source, disagreement = (INPUT if self._counts_inputs else BATCH) if counted else "", ""
        if self._is_confirmed:
            source = f"{self._teller} and the batch"
        elif self._loader.certain:
            source = self._teller if size in counted or self._loader.size_of(0) in counted else source
            # Samples joined end to end seldom have the same length twice. A fixed length could as well be a
            # number of crops or windows, and a loader with batch size 1 may be passing on whole batches.
            length = max(self._lengths, default=0)
            if self._trainer_size not in (0, size):
                disagreement = f"the loader's batch size is {size:,} and the trainer's {self._trainer_size:,}"
            elif length > 1 and (size == 1 or (len(self._lengths) == 1 and not self._has_tokens)):
                disagreement = f"the loader's batch size is {size:,}, but a batch is {length:,} long"
        # A loss may be logged with the size of a full batch, of all ranks' batches, or of the tokens.
        agreeing = {one * ranks for one in (*counted, size) for ranks in (1, self._world_size)}
        if counted and logged and not (logged & agreeing or self._has_tokens or disagreement):
            disagreement = (
                f"a batch has {max(counted):,} samples, but the step logs a batch size of {max(logged):,}"
            )
        logged_size = min(logged) if len(logged) == 1 else 0
        source = "" if disagreement else source or (TRAINER if logged_size else "")
        if self._given is not None:
            source, disagreement = OPTION, ""
        facts = replace(
            self.facts, source=source, disagreement=disagreement, logged_size=logged_size, **fields
        )
        if facts != self.facts:
            self.facts = facts


def _takes_time_first(models: Iterable[Any]) -> bool:
    return any(attribute(one, "batch_first") is False for model in models for _, one in named_modules(model))

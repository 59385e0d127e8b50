"""Counts the samples in each batch, from what the loader, the trainer and the batch itself say.

The first batches show how the sources relate: along which axis a batch has the loader's number, or that it
is packed and has it nowhere, or that the sources disagree. Later batches are only read that way.
"""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ...jobs_errors import reraise_if_the_jobs
from ...records.batching import Batching
from ..core.passive import attribute, is_a, named_modules, stored_length
from ..loop import Setting
from .contents import Contents, contents_of, guess_samples, measure_plain
from .loader_batches import LoaderBatches, loader_batches
from .tokens import tokens_of

Warn = Callable[[str, Exception | None], None]
BatchSize = int | Callable[[Any], int] | None

# These all lie within the default warm-up.
FIRST_BATCHES = 4
OPTION, BATCH, TRAINER = "the batch_size option", "the batch", "the trainer"


class SampleCounter:
    def __init__(self, setting: Setting, given: BatchSize, warn: Warn) -> None:
        self._given, self._warn = given, warn
        self._world_size, self._trainer_size = setting.world_size or 1, setting.batch_size or 0
        self._loader, self._time_first = LoaderBatches(), False
        try:
            self._loader, self._time_first = loader_batches(setting.loader), _takes_time_first(setting)
        except Exception as error:
            warn("could not read the loader's batch size", error)
        self._teller = "the loader"
        if self._trainer_size and not self._loader.size:
            self._loader, self._teller = LoaderBatches(self._trainer_size), TRAINER
        if setting.limits_batches:
            self._loader = LoaderBatches(self._loader.first, self._loader.certain)
        self._batches = 0  # so far
        self._axis: int | None = None  # along which the batches have been seen to have the loader's number
        self._plain_axis: int | None = None  # set once `measure_plain` is known to give the count
        self._packed = False  # The loader's number counts, though the batches do not show it.
        self._lengths: set[int] = set()  # the first batches' common lengths
        self._steady: set[int] | None = None  # the sizes that all first batches have had
        self._has_tokens = False
        self._counted: list[int] = []  # in the first batches
        self._logged: set[int] = set()  # the batch sizes that the first steps told the trainer
        # Whenever this is replaced, rank 0 gets the new one.
        self.facts = self._own_facts = Batching(
            manual_optimization=setting.manual_optimization,
            loader_size=self._loader.size,
            whole_epochs=not setting.limits_batches,
        )

    def count(self, batch: Any) -> tuple[int, int]:
        """The batch's samples, which are 0 where they are unknown, and the elements in its tensors."""
        try:
            if self._plain_axis is None or not (sizes := measure_plain(batch, self._plain_axis))[0]:
                sizes = self._count_slowly(batch)
        except Exception as error:  # The report then asks for the batch_size option.
            reraise_if_the_jobs(error)
            sizes = 0, 0
        if self._given is None:
            return sizes
        try:
            return max(int(self._given(batch)), 0) if callable(self._given) else self._given, sizes[1]
        except Exception as error:
            self._warn("stopped calling the batch_size function", error)
            self._given = None
            self._update_facts()
            return sizes

    def trainer_counts(self, samples: object) -> None:
        """The step has told its trainer how large its batch is, as in Lightning's `log(batch_size=...)`."""
        # A size of 1 is commonly given only to have a plain mean taken.
        if self._batches <= FIRST_BATCHES and type(samples) is int and samples > 1:
            self._logged.add(samples)
            self._update_facts()

    def close(self) -> None:
        """Let go of the user's objects."""
        self._given = None

    def _count_slowly(self, batch: Any) -> tuple[int, int]:
        if batch is None:  # The step fetches for itself, or there is no data.
            return 0, 0
        self._batches += 1
        is_first = self._batches <= FIRST_BATCHES
        if not is_first and (self._packed or self.facts.disagreement) and (plain := measure_plain(batch))[0]:
            return 0 if self.facts.disagreement else self._loader.size_of(self._batches - 1), plain[1]
        contents = contents_of(batch)
        if is_first:
            self._learn(batch, contents)
        samples = self._samples_in(contents, batch)
        if is_first:
            self._counted.append(samples)
            self._update_facts()
        elif self.facts.disagreement:
            samples = 0
        elif self._batches == FIRST_BATCHES + 1 and samples and not self._packed:
            axis = self._axis or 0
            self._plain_axis = axis if measure_plain(batch, axis)[0] == samples else None
        return samples or (self.facts.logged_size if self.facts.source == TRAINER else 0), contents.elements

    def _learn(self, batch: Any, contents: Contents) -> None:
        sizes, expected, tokens = _sizes(contents, batch), self._loader.first, tokens_of(batch)
        self._has_tokens |= tokens.number > 0
        self._lengths.add(contents.common_length)
        self._steady = set(sizes) if self._steady is None else self._steady & set(sizes)
        shape = next((shape for _, shape in contents.arrays if len(shape) > 1), (0, 0))
        # Several crops of each image have their channels where a time-first batch has its samples.
        may_be_crops = len(shape) > 3 and expected and not shape[0] % expected and not self._time_first
        second = None if may_be_crops else shape[1]
        if expected and expected in sizes:
            self._axis = self._axis or 0
        elif expected and expected == second and (self._axis is None or self._loader.last not in sizes):
            self._axis = 1
        source, disagreement = self._judge(contents)
        self._own_facts = replace(
            self._own_facts, source=source, disagreement=disagreement, padding_counted=tokens.with_padding
        )

    def _judge(self, contents: Contents) -> tuple[str, str]:
        """Where the count comes from, or else how the sources disagree."""
        size, lengths, self._packed = self._loader.size, self._lengths, False
        if self._axis is not None:
            return f"{self._teller} and the batch", ""
        if not self._loader.certain:
            return BATCH if guess_samples(contents, self._time_first, self._steady) else "", ""
        if self._trainer_size not in (0, size):
            return "", f"the loader's batch size is {size:,} and the trainer's {self._trainer_size:,}"
        # Samples that are joined end to end give a length that is seldom the same twice. A fixed length is
        # as likely that of crops or windows, and a loader of single items may be handing on whole batches.
        is_fixed = len(lengths) == 1 and min(lengths) > 1 and not self._has_tokens
        if contents.arrays and (is_fixed or size == 1):
            return (
                "",
                f"the loader's batch size is {size:,}, but a batch is {contents.arrays[0][1][0]:,} long",
            )
        if 1 < min(lengths) <= max(lengths) < size and not self._has_tokens:
            return BATCH, ""  # The collate function drops samples.
        self._packed = True
        return self._teller, ""

    def _samples_in(self, contents: Contents, batch: Any) -> int:
        loader = self._loader
        if self._packed or self._own_facts.disagreement:
            return loader.size_of(self._batches - 1)
        if self._axis is None:
            return guess_samples(contents, self._time_first, self._steady) or self._guess_short(contents)
        if loader.size in (sizes := _sizes(contents, batch, self._axis)):
            return loader.size
        if loader.last in sizes:
            return loader.last
        guessed = 0 if self._axis else guess_samples(contents)
        fitting = max((size for size in sizes if size < loader.size), default=0)
        return (fitting or guessed) if loader.certain else (guessed or fitting or loader.size)

    def _guess_short(self, contents: Contents) -> int:
        """An epoch's last batch lacks the size that all the first ones had."""
        usual = self._counted[-1] if self._counted else 0
        return guess_samples(contents, self._time_first, range(usual)) if usual else 0

    def _update_facts(self) -> None:
        facts, logged, counted = self._own_facts, self._logged, set(self._counted) - {0}
        if len(logged) == 1:
            facts = replace(facts, logged_size=min(logged))
        # A loss may be logged with the size of a full batch, or with that of all ranks' batches.
        agreeing = {size * ranks for size in (*counted, self._loader.size) for ranks in (1, self._world_size)}
        if self._given is not None:
            facts = replace(facts, source=OPTION, disagreement="")
        elif facts.logged_size and not facts.source and not facts.disagreement:
            facts = replace(facts, source=TRAINER)
        # Where there are tokens, a loss is rightly weighted by their number.
        elif logged and counted and facts.source and not logged & agreeing and not self._has_tokens:
            said = f"a batch has {max(counted):,} samples, but the step logs a batch size of {max(logged):,}"
            facts = replace(facts, source="", disagreement=said)
        if facts != self.facts:
            self.facts = facts


def _sizes(contents: Contents, batch: Any, axis: int = 0) -> list[int]:
    """The batch may itself be the list of its samples."""
    return contents.sizes(axis) + ([stored_length(batch)] if is_a(batch, list, tuple) and not axis else [])


def _takes_time_first(setting: Setting) -> bool:
    """Whether a recurrent or attention layer of the model takes its input as [time, sample]."""
    modules = (module for model in setting.models for _, module in named_modules(model))
    return any(attribute(module, "batch_first") is False for module in modules)

"""Counts what the model is called with, in steps whose batch is not seen."""

from typing import Any

from ..core.instrument import Instrument, Rank
from .sample_count import SampleCounter


class ModelInputs(Instrument):
    """Only the module that a step calls first counts: once for each pass, and in a pipeline every time."""

    def __init__(self, rank: Rank, samples: SampleCounter) -> None:
        super().__init__(rank)
        self._samples = samples
        self._module = 0  # its id
        self._calls = 0  # since the latest backward pass
        self._is_ambiguous = False

    def step_begins(self, batch: Any) -> None:
        self._module = self._calls = 0

    def backward_ends(self) -> None:
        self._calls = 0

    def model_is_called(self, module: Any, inputs: Any) -> None:
        self._module = self._module or id(module)
        if id(module) != self._module or self._is_ambiguous:
            return
        self._calls += 1
        facts = self.rank.facts
        # The calls may be those of one batch's time steps, of its views, or of several batches.
        self._is_ambiguous = self._calls > 1 and not facts.latest.splitting.is_stage
        if self._is_ambiguous:
            self._samples.inputs_disagree("a step calls its model several times for one backward pass")
        else:
            self.rank.tell("input_comes", inputs)
            self.recorder.input_comes(*self._samples.count_input(module, inputs))
        if self._samples.facts is not facts.latest.batching:
            facts.update(batching=self._samples.facts)

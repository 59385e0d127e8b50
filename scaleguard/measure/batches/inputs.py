"""Counts what the model is called with, in steps whose batch is not seen."""

from typing import Any

from ..core.instrument import Instrument, Rank
from .sample_count import SampleCounter

# The first step may be seen only in part, so the third is the first that is compared with the one before.
COMPARED_STEPS = range(3, 9)
REPEATED = "a step calls its model several times for one backward pass"
IN_TURNS = "the steps train different models in turn, which may share a batch"


class ModelInputs(Instrument):
    """Counts the inputs of the module that a step calls first: once a pass, or each call in a pipeline."""

    def __init__(self, rank: Rank, samples: SampleCounter) -> None:
        super().__init__(rank)
        self._samples = samples
        self._module = self._earlier_module = 0  # the ids of this step's, and of the step before's
        self._calls = 0  # since the latest backward pass
        self._is_ambiguous = False

    def step_begins(self, batch: Any) -> None:
        self._earlier_module = self._module * (self.recorder.steps in COMPARED_STEPS)
        self._module = self._calls = 0

    def backward_ends(self) -> None:
        self._calls = 0

    def model_is_called(self, module: Any, inputs: Any) -> None:
        # The model was found in the middle of this step.
        if self.recorder.open_ended and self.recorder.steps == 1:
            return
        self._module = self._module or id(module)
        if id(module) != self._module or self._is_ambiguous:
            return
        self._calls += 1
        facts = self.rank.facts
        # The calls may be those of one batch's time steps, of its views, or of several batches.
        is_repeated = self._calls > 1 and not facts.latest.splitting.is_stage
        self._is_ambiguous = is_repeated or self._earlier_module not in (0, self._module)
        if self._is_ambiguous:
            self._samples.inputs_disagree(REPEATED if is_repeated else IN_TURNS)
        else:
            self.rank.tell("input_comes", inputs)
            self.recorder.input_comes(*self._samples.count_input(module, inputs))
        if self._samples.facts is not facts.latest.batching:
            facts.update(batching=self._samples.facts)

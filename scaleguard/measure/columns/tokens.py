"""The tokens in each step's batch, and the padding that its mask shows."""

from typing import Any

from ...jobs_errors import reraise_if_the_jobs
from ..batches.contents import is_no_batch
from ..batches.tokens import Tokens, tokens_of
from . import StepColumn

# A job whose first batches have no tokens is not searched for them again.
FIRST_BATCHES = 2


class TokenCount(StepColumn):
    name = "tokens"
    further = ("padded_tokens",)

    def __init__(self) -> None:
        self._number, self._padded, self._searches_left = 0, 0, FIRST_BATCHES

    def step_begins(self, batch: Any) -> None:
        self._number = self._padded = 0
        if not is_no_batch(batch):
            self.input_comes(batch)

    def input_comes(self, inputs: Any) -> None:
        if self._searches_left:
            try:
                tokens = tokens_of(inputs)
            except Exception as error:  # A batch that cannot be read has no tokens to count.
                reraise_if_the_jobs(error)
                tokens = Tokens()
            self._number, self._padded = self._number + tokens.number, self._padded + tokens.padded
            self._searches_left = -1 if tokens.number or self._searches_left < 0 else self._searches_left - 1

    def step_ends(self) -> float:
        return self._number

    def further_values(self) -> tuple[float, ...]:
        return (self._padded,)

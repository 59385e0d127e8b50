"""The tokens in each step's batch, and the padding that its mask shows."""

from typing import Any

from ...jobs_errors import reraise_if_the_jobs
from ..batches.tokens import Tokens, tokens_of
from . import StepColumn

# A job whose first batches have no tokens is not searched for them again.
FIRST_BATCHES = 2


class TokenCount(StepColumn):
    name = "tokens"
    further = ("padded_tokens",)

    def __init__(self) -> None:
        self._tokens, self._searches_left = Tokens(), FIRST_BATCHES

    def step_begins(self, batch: Any) -> None:
        if self._searches_left:
            try:
                self._tokens = tokens_of(batch)
            except Exception as error:  # A batch that cannot be read has no tokens to count.
                reraise_if_the_jobs(error)
                self._tokens = Tokens()
            self._searches_left = (
                -1 if self._tokens.number or self._searches_left < 0 else self._searches_left - 1
            )

    def step_ends(self) -> float:
        return self._tokens.number

    def further_values(self) -> tuple[float, ...]:
        return (self._tokens.padded,)

"""Compares the steps that overlap a background checkpoint write with the other steps."""

from dataclasses import dataclass

from ..analyse.rounds import MIN_ROUNDS, Rounds
from ..records import wording
from ..records.steps import Array


@dataclass(frozen=True)
class BackgroundSaves:
    is_saving: Array  # by round
    share: float  # of the steps
    saving_ms: float
    usual_ms: float | None  # It is None where too few steps ran without a background save.

    @property
    def sentence(self) -> str:
        opening = (
            f"A checkpoint is written in the background during {wording.percent(self.share)} of the steps"
        )
        if self.usual_ms is None:
            return f"{opening}, so there are too few others to tell how much that slows them."
        return (
            f"{opening}. Those take {wording.milliseconds(self.saving_ms)}, against "
            f"{wording.milliseconds(self.usual_ms)} for the others."
        )


def background_saves(rounds: Rounds) -> BackgroundSaves | None:
    """Step times with and without a background save, or None if no step overlapped one.

    The times leave out validation and the time for which a checkpoint blocks training.
    """
    if not (is_saving := rounds.saving_steps.max(axis=1) > 0).any():
        return None
    saving, others = rounds[is_saving], rounds[~is_saving]
    return BackgroundSaves(
        is_saving,
        saving.total_steps / rounds.total_steps,
        float(saving.per_step(saving.training_ms)),
        float(others.per_step(others.training_ms)) if len(others) >= MIN_ROUNDS else None,
    )

"""Notes the batches for which a rank runs no backward pass. Its peers then wait for a reduction in vain."""

from typing import Any

from ..core.instrument import Instrument, Rank

MAX_KEPT = 8


class SkippedBatches(Instrument):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self.needs_every_step = rank.job.world_size > 1
        self.count = 0
        self.latest: tuple[tuple[int, int], ...] = ()  # as in `Status.last_skipped`
        self._epoch, self._batch, self._is_untrained = 0, -1, False

    def fetch_begins(self) -> None:
        if self._is_untrained:
            self.count, self._is_untrained = self.count + 1, False
            self.latest = (*self.latest, (self._epoch, self._batch))[-MAX_KEPT:]

    def step_begins(self, batch: Any) -> None:
        self.step_takes_another_batch()

    def step_takes_another_batch(self) -> None:
        self.fetch_begins()
        epoch = max(self.recorder.epochs - 1, 0)
        self._batch = self._batch + 1 if epoch == self._epoch else 0
        self._epoch, self._is_untrained = epoch, True

    def batches_run_out(self) -> None:
        self.fetch_begins()

    def backward_begins(self, tensors: Any) -> None:
        self._is_untrained = False

"""Fills in the columns that the training thread gives each step, also for the brief steps that lack them."""

from collections.abc import Sequence

import numpy as np

from ...records.steps import Array, Flag, has

# A brief step's batch is taken to be the mean of this many batches that were read before it.
USUAL_BATCHES = 32
_CORE = ("trainer_step", "samples", "input_size")


class StepValues:
    def __init__(self, further: Sequence[str], of_the_batch: Sequence[str]) -> None:
        self._names, self._of_the_batch = [*_CORE, *further], [*_CORE[1:], *of_the_batch]
        self._read = np.zeros((0, len(self._of_the_batch)))  # the latest batches
        self._trainer_step = 0

    def fill(self, rows: Array, values: list[list[float]]) -> None:
        """`values` has a list for each of `rows`, whose flags are set. Most brief steps have a short one."""
        is_brief = has(rows, Flag.BRIEF)
        known = np.flatnonzero(~is_brief | (np.fromiter(map(len, values), int) > len(_CORE)))
        columns = zip(*(values[at] for at in known.tolist()), strict=False)
        for name, column in zip(self._names, columns, strict=False):
            rows[name][known] = column
        read = np.stack([rows[name][~is_brief] for name in self._of_the_batch], axis=1)
        read = np.concatenate([self._read, read])
        if is_brief.any():
            counts = np.r_[self._trainer_step, rows["trainer_step"][known]]
            rows["trainer_step"] = counts[np.searchsorted(known, np.arange(len(rows)), "right")]
            sums = np.concatenate([np.zeros((1, read.shape[1])), read]).cumsum(axis=0)
            stop = len(self._read) + np.cumsum(~is_brief)[is_brief]
            start = np.maximum(stop - USUAL_BATCHES, 0)
            usual = (sums[stop] - sums[start]) / np.maximum(stop - start, 1)[:, None]
            for name, column in zip(self._of_the_batch, usual.T, strict=True):
                rows[name][is_brief] = column
        self._read, self._trainer_step = read[-USUAL_BATCHES:], int(rows["trainer_step"][-1])

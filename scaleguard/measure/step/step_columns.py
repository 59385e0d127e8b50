"""Reads the trainer's own count of steps, and the columns that `measure/columns` defines."""

from collections.abc import Callable
from typing import Any

from ...plugins import subclasses_in
from ...records.lineage import COUNTED
from .. import columns
from ..core.instrument import Instrument, Rank


class StepColumns(Instrument):
    def __init__(self, rank: Rank, trainer_step: Callable[[], int] | None, moved: Callable[[], int]) -> None:
        """`moved` gives how far the job's count has moved since it was last called."""
        super().__init__(rank)
        self.all: list[columns.StepColumn] = [kind() for kind in subclasses_in(columns, columns.StepColumn)]
        self._wide = [column for column in self.all if column.further]
        self.names = [one.name for one in self.all] + [name for one in self._wide for name in one.further]
        self.names.append(COUNTED)
        # These columns come from the batch. The others cover all steps since they were last read.
        self.of_the_batch = [
            name
            for one in self.all
            if type(one).step_begins is not columns.StepColumn.step_begins
            for name in (one.name, *one.further)
        ]
        self._trainer_step, self._moved = trainer_step, moved

    def step_begins(self, batch: Any) -> None:
        for column in self.all:
            column.step_begins(batch)

    def input_comes(self, inputs: Any) -> None:
        for column in self.all:
            column.input_comes(inputs)

    def step_ends(self) -> None:
        done = int(self._trainer_step()) if self._trainer_step else None
        values = [column.step_ends() for column in self.all]
        for column in self._wide:
            values += column.further_values()
        values.append(self._moved())
        self.recorder.step_done(done, values)

    def close(self) -> None:
        self._trainer_step = None

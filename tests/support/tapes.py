"""A recorder without a trainer, and its tape as rows."""

from types import SimpleNamespace

import numpy as np

from scaleguard.measure.core.instrument import Rank
from scaleguard.measure.core.recorder import Recorder
from scaleguard.measure.core.rows import RowBuilder
from scaleguard.measure.facts.job import Job
from scaleguard.measure.step.collector_pauses import CollectorPauses
from scaleguard.records.steps import CALL, CORE_COLUMNS, row_type


def new_recorder(**clocks):
    def failed(error):
        raise AssertionError("the recorder failed") from error

    return Recorder(failed, lambda: None, **clocks)


def new_rank():
    """What an instrument needs of a rank, without any facts."""
    return Rank(Job(), new_recorder(), SimpleNamespace(missing=print), print)


def rows_of(recorder, pauses=None):
    """The rows of steps and of collectives, and the labels."""
    builder = RowBuilder(recorder, pauses or CollectorPauses())
    steps, calls, labels = builder.take()
    return np.frombuffer(steps, row_type(CORE_COLUMNS + builder.columns)), np.frombuffer(calls, CALL), labels

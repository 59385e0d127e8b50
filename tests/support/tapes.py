"""A recorder without a trainer, and its tape as rows."""

import numpy as np

from scaleguard.measure.fold import Fold
from scaleguard.measure.recorder import Recorder
from scaleguard.records.steps import POINT, STEP


def new_recorder(clock):
    def failed(error):
        raise AssertionError("the recorder failed") from error

    return Recorder(clock, failed, wake=lambda: None)


def rows_of(recorder):
    """STEP rows, POINT rows and labels."""
    fold = Fold(recorder.names)
    for piece in recorder.pieces:
        fold.add(piece)
    steps, points = fold.take()
    return np.frombuffer(steps, STEP), np.frombuffer(points, POINT), fold.new_labels

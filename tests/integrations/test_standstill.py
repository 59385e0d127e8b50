"""A standstill after the last step must not dilute the shares by which the steps before it are judged."""

import itertools
import time

import numpy as np
import pytest

from scaleguard.analyse.series import Series
from scaleguard.storage.reader import RunFolder
from tests.support.tiny import LOOPS, fit, ones


@pytest.mark.parametrize("kind", LOOPS)
def test_the_counters_end_with_the_last_whole_step(kind, tmp_path):
    steps = itertools.count(1)

    def after_step(_):
        time.sleep(0.02)
        if next(steps) == 30:
            time.sleep(2)
            raise TimeoutError

    with pytest.raises(TimeoutError):
        fit(kind, ones(80), tmp_path, after_step=after_step)
    folder = RunFolder(tmp_path)
    assert folder.meta.counters[0].seconds < folder.series()["seconds"][-1, 0]


def test_the_recent_counters_end_with_each_ranks_last_step():
    readings = np.zeros((5, 2), [("seconds", "f8"), ("step", "f8")])
    readings["seconds"] = np.c_[[0, 1, 2, 30, 60]]
    readings["step"] = [[0, 0], [10, 10], [20, 20], [20, 30], [20, 40]]
    assert Series(readings).between(10, np.inf) == {
        0: {"seconds": 1, "step": 10},
        1: {"seconds": 59, "step": 30},
    }

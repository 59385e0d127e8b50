"""Many steps that are read at once give the rows that they give one by one."""

import itertools

import numpy as np
import pytest

from scaleguard.measure.core import recorder as recording
from scaleguard.measure.core import rows as building
from scaleguard.measure.core.tape import UNMARKED_VALIDATION
from scaleguard.measure.step.collector_pauses import CollectorPauses
from scaleguard.records.phases import BEFORE_FORWARD, CHECKPOINT, DATA, FORWARD, OPTIMIZER, OTHER
from scaleguard.records.steps import Flag
from tests.support.tapes import new_recorder, rows_of

pytestmark = pytest.mark.quick


def random_rows(seed):
    random = np.random.default_rng(seed)
    clock = itertools.accumulate(random.exponential(0.0002, 100_000).tolist()).__next__
    recorder, pauses = new_recorder(now=clock), CollectorPauses(lambda: clock() + clock() - clock())
    slots = [BEFORE_FORWARD, FORWARD, OPTIMIZER, OTHER, UNMARKED_VALIDATION, recorder.callback_slot("log")]
    for _ in range(300):
        recorder.fetch_begins(DATA)
        recorder.batch_begins(4, 32, Flag.NO_FORWARD * int(random.integers(2)))
        for slot in random.choice(slots, 200 if random.random() < 0.02 else random.integers(6)).tolist():
            recorder.enter(slot)
        if random.random() < 0.1:
            recorder.enter(CHECKPOINT)
        for stage in ("start", "stop") * (random.random() < 0.2):
            pauses.callback(stage, {})
    recorder.stop(keep_open_step=True)
    return rows_of(recorder, pauses)[0]


@pytest.mark.parametrize("seed", range(5))
def test_both_ways_agree(seed, monkeypatch):
    monkeypatch.setattr(recording, "MAX_TAPE", 128)  # The long steps are then handed over in parts.
    at_once = random_rows(seed)
    monkeypatch.setattr(building, "MANY_STEPS", 10**6)
    one_by_one = random_rows(seed)
    assert len(at_once) == 300 and at_once["gc_phases"].any() and at_once["span_ms"].any()
    for name in at_once.dtype.names:
        np.testing.assert_allclose(at_once[name], one_by_one[name], rtol=1e-6, err_msg=name)

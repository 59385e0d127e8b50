"""The brief steps that the recorder begins by itself."""

import itertools
import math

import numpy as np
import pytest

from scaleguard.measure.core.recorder import MAX_TAPE, WAKE_AT_PARTS, Recorder
from scaleguard.records.phases import CHECKPOINT, DATA, FORWARD, OPTIMIZER, OTHER, VALIDATION
from scaleguard.records.steps import Flag
from tests.support.tapes import new_recorder, rows_of

pytestmark = pytest.mark.quick


def step(recorder, flags=Flag.BRIEF):
    """Begins a step, and returns whether it is part of a streak."""
    recorder.fetch_begins(DATA)
    if not (goes_on := recorder.streak_goes_on()):
        recorder.batch_begins(0, 0, flags)
    recorder.enter(FORWARD)
    return goes_on


def random_rows(seed, flags):
    random, now = np.random.default_rng(seed), [0.0]
    recorder, in_streaks = new_recorder(now=lambda: now[0]), 0
    for _ in range(300):
        if random.random() < 0.05:
            recorder.epoch_begins()
        in_streaks += step(recorder, flags)
        recorder.allow_streak(recorder.steps + 5, math.inf)
        for slot in random.choice([FORWARD, OPTIMIZER, OTHER] * 6 + [VALIDATION, CHECKPOINT], 5).tolist():
            recorder.enter(slot, inner=random.random() < 0.5)
            now[0] += random.random() / 1000
            if random.random() < 0.02:
                with recorder.holding():
                    recorder.enter(DATA)
                    now[0] += 0.001
    recorder.stop(keep_open_step=True)
    return rows_of(recorder)[0], in_streaks


@pytest.mark.parametrize("seed", range(3))
def test_they_have_the_rows_of_full_steps(seed):
    (brief, in_streaks), (full, none) = random_rows(seed, Flag.BRIEF), random_rows(seed, 0)
    assert 50 < in_streaks < 300 and none == 0
    assert (brief["flags"] == full["flags"] | Flag.BRIEF).all()
    np.testing.assert_allclose(brief["phases"], full["phases"], rtol=1e-5)


@pytest.mark.parametrize(("steps", "until", "length"), [(4, math.inf, 3), (100, 6.5, 2)])
def test_a_streak_ends_at_its_count_or_its_time(steps, until, length):
    recorder = new_recorder(now=itertools.count().__next__)
    step(recorder)
    recorder.allow_streak(steps, until)
    assert [step(recorder) for _ in range(6)] == [True] * length + [False] * (6 - length)


def test_a_streak_never_keeps_the_background_thread_asleep():
    woken_at = []
    recorder = Recorder(print, lambda: woken_at.append(len(recorder.parts)))
    while len(recorder.parts) <= WAKE_AT_PARTS:
        if not step(recorder):
            recorder.allow_streak(recorder.steps + 100 * (recorder.steps > 1), math.inf)
    assert woken_at == [1, WAKE_AT_PARTS]


def test_an_endless_brief_step_is_handed_over_in_bounded_pieces():
    recorder = new_recorder()
    step(recorder)
    for slot in [OPTIMIZER, OTHER] * MAX_TAPE:
        recorder.enter(slot)
    assert len(recorder.parts) >= 3 and max(len(part.entries) for part in recorder.parts) <= MAX_TAPE


def test_a_stopped_recorder_begins_no_step():
    recorder = new_recorder()
    step(recorder)
    recorder.allow_streak(100, math.inf)
    recorder.abandon()
    assert not step(recorder) and recorder.steps == 1

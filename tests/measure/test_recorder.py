from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scaleguard.analyse.split import split_calls
from scaleguard.measure.core.recorder import MAX_PARTS, MAX_TAPE, Recorder
from scaleguard.measure.core.rows import MAX_CALLS, RowBuilder
from scaleguard.measure.core.tape import Call
from scaleguard.measure.step.collector_pauses import CollectorPauses
from scaleguard.records.phases import (
    BACKWARD,
    BEFORE_FORWARD,
    CALLBACKS,
    CHECKPOINT,
    DATA,
    FORWARD,
    OTHER,
    OWN,
    VALIDATION,
)
from scaleguard.records.steps import Flag, Shape
from tests.support.tapes import new_recorder, rows_of

pytestmark = pytest.mark.untimed


class Tape:
    def __init__(self):
        self.now = 1.0
        self.recorder, self.pauses = new_recorder(now=lambda: self.now), CollectorPauses(lambda: self.now)

    def spend(self, entry, ms):
        self.recorder.enter(entry)
        self.now += ms / 1000

    def step(self):
        self.recorder.batch_begins(8, 64)

    def rows(self):
        self.recorder.stop(keep_open_step=True)
        return rows_of(self.recorder, self.pauses)


def call(shape=Shape.SYMMETRIC, phase=OTHER):
    return Call("all_reduce", "here", 1, 2, shape, phase=phase)


phases = st.sampled_from([*OWN, BEFORE_FORWARD])
events = st.one_of(
    st.tuples(st.just("enter"), phases, st.booleans()),
    st.tuples(st.sampled_from(["epoch_begins", "fetch_begins"])),
    st.tuples(st.just("batch_begins"), st.just(8), st.just(64)),
    st.tuples(st.just("enter"), st.builds(call, st.integers(0, 2), st.sampled_from(OWN))),
    st.tuples(st.just("callback"), st.sampled_from("abc")),
    st.tuples(st.just("collecting"), st.sampled_from(["start", "stop"]), st.just({})),
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.tuples(events, st.floats(0, 100)), max_size=60))
def test_any_order_of_events_gives_phases_that_sum_to_the_wall_clock(timeline):
    tape = Tape()
    tape.step()
    for (name, *args), ms in timeline:
        if name == "callback":
            tape.recorder.enter(tape.recorder.callback_slot(*args), inner=True)
        elif name == "collecting":
            tape.pauses.callback(*args)
        else:
            getattr(tape.recorder, name)(*args)
        tape.now += ms / 1000
    steps, calls, _ = tape.rows()
    assert len(steps) == 1 + sum(event[0] == "batch_begins" for event, _ in timeline)
    assert steps["phases"].min() >= 0 and steps["tail"].min() >= 0 and calls["ms"].min(initial=0) >= 0
    assert (steps["gc_phases"] <= steps["phases"] + 1e-3).all()
    assert (steps["tail"] <= steps["phases"] + 1e-3).all()
    assert steps["phases"].sum() + calls["ms"].sum() == pytest.approx(
        1000 * (tape.now - 1), rel=1e-4, abs=1e-3
    )


def test_a_fetch_that_finds_no_batch_starts_no_step():
    tape = Tape()
    tape.step()
    tape.spend(FORWARD, 10)
    tape.recorder.fetch_begins()
    tape.spend(DATA, 1)
    tape.spend(VALIDATION, 50)
    tape.recorder.epoch_begins()
    tape.recorder.fetch_begins()
    tape.spend(DATA, 30)
    tape.step()
    steps, _, _ = tape.rows()
    assert steps["phases"][:, [DATA, VALIDATION]].tolist() == [pytest.approx([1, 50]), pytest.approx([30, 0])]
    assert (steps["flags"] & Flag.EPOCH_START).tolist() == [0, Flag.EPOCH_START]


def test_validation_keeps_its_callbacks_but_not_its_checkpoint():
    tape = Tape()
    tape.step()
    tape.spend(VALIDATION, 1)
    for slot, ms in ((tape.recorder.callback_slot("Logger"), 2), (FORWARD, 4), (CHECKPOINT, 8)):
        tape.recorder.enter(slot, inner=True)
        tape.now += ms / 1000
    [step], _, _ = tape.rows()
    assert step["phases"][[VALIDATION, CHECKPOINT, CALLBACKS]].tolist() == pytest.approx([7, 8, 0])


def test_what_follows_the_last_meeting_is_the_tail_and_slow_callbacks_are_named():
    tape = Tape()
    tape.step()
    tape.spend(BACKWARD, 20)
    tape.spend(call(), 5)
    for name, ms in (("quick", 0.1), ("slow", 30), ("middling", 3)):
        tape.spend(tape.recorder.callback_slot(name), ms)
    tape.spend(call(Shape.ROOTED), 2)
    [step], calls, labels = tape.rows()
    assert step["tail"].sum() == step["tail"][CALLBACKS] == pytest.approx(33.1)
    assert [labels[label] for label in step["span_labels"]] == ["slow", "middling"]
    assert calls["in_tail"].tolist() == [0, 1] and calls["arrival_ms"][1] == pytest.approx(33.1)


def test_a_send_and_a_receive_that_are_awaited_together_share_their_transfer():
    def rank(me, ms):
        tape = Tape()
        tape.step()
        send, receive = (Call("", "", 1, 2, Shape.PAIR, sequence=sender) for sender in (me, 1 - me))
        for one in (send, receive):
            one.batch = receive
            tape.recorder.launched(one)
        tape.spend(receive, ms)
        return tape.rows()[1]

    matched, wait = split_calls(np.concatenate([rank(0, 30), rank(1, 4)]))
    assert matched.all() and wait == pytest.approx([0, 26, 0, 0], abs=0.01)


def test_an_endless_step_is_handed_over_in_bounded_pieces():
    tape = Tape()
    tape.step()
    for _ in range(3 * MAX_CALLS):
        tape.spend(VALIDATION, 1)
        tape.spend(call(phase=VALIDATION), 1)
    assert max(len(part.entries) for part in tape.recorder.parts) <= MAX_TAPE
    [step], calls, _ = tape.rows()
    assert len(calls) == MAX_CALLS + 1
    assert step["phases"].sum() + calls["ms"].sum(dtype=np.float64) == pytest.approx(6 * MAX_CALLS)


def test_a_clock_that_fails_stops_the_recorder_with_one_fault():
    faults, readings = [], iter([0.0, 1.0])
    recorder = Recorder(faults.append, lambda: None, now=lambda: next(readings))
    for phase in (DATA, FORWARD, BACKWARD):
        recorder.enter(phase)
        recorder.batch_begins(1, 1)
    recorder.stop(keep_open_step=True)
    assert len(faults) == 1 and recorder.thread is None


def test_a_reader_that_runs_only_when_the_gil_is_released_gets_every_step(monkeypatch):
    tape = Tape()
    rows = RowBuilder(tape.recorder, tape.pauses)
    monkeypatch.setattr("scaleguard.measure.core.recorder.time", SimpleNamespace(sleep=lambda _: rows.take()))
    for _ in range(2 * MAX_PARTS):
        tape.step()
    last, _, _ = tape.rows()
    assert rows.steps + len(last) == 2 * MAX_PARTS


def test_a_blocked_reader_costs_a_bounded_number_of_pauses_and_ends_the_measuring(monkeypatch):
    faults, paused_at = [], []
    recorder = Recorder(faults.append, lambda: None)
    clock = SimpleNamespace(sleep=lambda _: paused_at.append(recorder.steps))
    monkeypatch.setattr("scaleguard.measure.core.recorder.time", clock)
    for _ in range(2 * MAX_PARTS):
        recorder.batch_begins(1, 1)
    assert paused_at == list(range(2304, 4096))
    assert len(faults) == 1 and len(recorder.parts) == MAX_PARTS


def test_each_collection_is_booked_to_the_phase_that_it_interrupted():
    tape = Tape()
    tape.step()
    for entry, paused_ms in (
        (DATA, 0),
        (FORWARD, 30),
        (call(), 0),
        (tape.recorder.callback_slot("Plot"), 20),
    ):
        tape.spend(entry, 5)
        tape.pauses.callback("start", {})
        tape.now += paused_ms / 1000
        tape.pauses.callback("stop", {})
    [step], _, _ = tape.rows()
    assert step["gc_phases"][[FORWARD, CALLBACKS]].tolist() == pytest.approx([30, 20])
    assert (step["gc_phases"].sum(), step["gc_tail"]) == pytest.approx((50, 20))

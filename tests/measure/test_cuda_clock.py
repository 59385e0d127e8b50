"""The CUDA-event clock against a simulated device whose streams lag behind the host."""

import os
import threading
import time

import numpy as np
import pytest

from scaleguard.measure.core.tape import Call
from scaleguard.measure.gpu.clock import DeviceClock
from scaleguard.records.phases import BACKWARD, FORWARD, OTHER
from tests.support.device import Device
from tests.support.gpu_jobs import use
from tests.support.ranks import run_ranks
from tests.support.tapes import new_recorder, rows_of
from tests.support.tiny import fit, ones

pytestmark = pytest.mark.untimed


@pytest.fixture
def device():
    return Device()


def finish(recorder):
    recorder.stop(keep_open_step=True, patience_s=10)
    return rows_of(recorder)


def test_phases_are_the_devices_while_the_host_runs_ahead(device):
    recorder, opened = new_recorder(device=DeviceClock(device, 0)), []
    device.compute.add(after=lambda _: opened[0] if opened else None)  # The host launches everything first.
    for _ in range(7):
        recorder.batch_begins(1, 1)
        for phase, ms in ((FORWARD, 10), (BACKWARD, 20)):
            recorder.enter(phase)
            device.compute.launch(ms)
        recorder.enter(OTHER)
    assert len(recorder.device.reached) <= 1
    opened.append(time.perf_counter())
    steps, _, _ = finish(recorder)
    assert len(steps) == 7 and device.threads == {threading.get_ident()}
    assert np.median(steps["phases"][:, [FORWARD, BACKWARD]], axis=0) == pytest.approx([10, 20], abs=4)


def test_a_mark_on_another_stream_ends_an_entry_when_that_stream_is_done(device):
    recorder, opened = new_recorder(device=DeviceClock(device, 0)), []
    device.compute.add(after=lambda _: opened[0] if opened else None)
    for side_ms in (50, 20):
        recorder.batch_begins(1, 1)
        recorder.enter(BACKWARD)
        device.side.wait_for(device.compute)
        device.side.launch(side_ms)
        device.compute.launch(30)
        recorder.enter(Call("first", "first", 1, 2))
        recorder.device.mark_next_on(device.side)
        recorder.enter(Call("second", "second", 2, 2))
        device.compute.wait_for(device.side)
        device.compute.launch(5)
        recorder.enter(OTHER)
    opened.append(time.perf_counter())
    assert finish(recorder)[1]["ms"] == pytest.approx([20, 5, 0, 5], abs=0.1)


def test_events_are_pooled(device):
    recorder = new_recorder(device=DeviceClock(device, 0))
    for _ in range(200):
        recorder.batch_begins(1, 1)
        recorder.enter(FORWARD)
        recorder.enter(OTHER)
        device.item()
    assert len(finish(recorder)[0]) == 200 and device.events_made < 15


def test_no_event_is_touched_during_graph_capture(device):
    recorder = new_recorder(device=DeviceClock(device, 0))
    for step in range(6):
        device.capturing_thread = threading.get_ident() if step in (2, 3) else None
        recorder.batch_begins(1, 1)
        recorder.enter(FORWARD)
        recorder.enter(OTHER)
    steps, _, _ = finish(recorder)
    assert len(steps) == 6 and steps["phases"].min() >= 0


def test_a_device_that_never_catches_up_is_not_waited_for(device):
    recorder = new_recorder(device=DeviceClock(device, 0))
    device.compute.launch(10**7)
    recorder.batch_begins(1, 1)
    recorder.stop(keep_open_step=True, patience_s=0.05)
    assert not len(rows_of(recorder)[0]) and not device.events


def capturing_in_another_thread(rank, kind, output_dir):
    def capture(_):
        if action := {4: graph.capture_begin, 6: graph.capture_end}.get(len(steps)):
            (thread := threading.Thread(target=action)).start()
            thread.join()
        steps.append(device.compute.launch(1))

    use(device := Device())
    graph, steps = device.CUDAGraph(), []
    return (
        fit(kind, ones(12), output_dir, after_step=capture)[1].report.steps,
        device.events_recorded / 10,
        len(device.events),
    )


@pytest.mark.parametrize("kind", ["lightning", "ignite", "plain"])
def test_a_capture_in_another_thread_is_left_alone_and_no_event_outlives_the_run(kind, tmp_path):
    [(steps, events_a_step, left)] = run_ranks(capturing_in_another_thread, 1, kind, tmp_path)
    assert (steps, left) == (12, 0) and 3 <= events_a_step <= 12


def forking_in_each_step(rank, folder):
    use(device := Device())
    destroyed = []

    def after_step(_):
        alive = len(device.events)
        if not (child := os.fork()):
            os._exit(alive - len(device.events))
        destroyed.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    with device.running():
        fit("plain", ones(12), folder, after_step=after_step)
    return destroyed, device.events_made


def test_a_forked_child_destroys_no_event(tmp_path):
    [(destroyed, made)] = run_ranks(forking_in_each_step, 1, tmp_path)
    assert made and destroyed == [0] * 12

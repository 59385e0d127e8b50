"""The CUDA-event clock against a simulated device whose streams lag behind the host."""

import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch.distributed as dist

from scaleguard.measure.collectives import Collectives
from scaleguard.measure.device_clock import DeviceClock
from scaleguard.measure.gradients import Gradients
from scaleguard.measure.groups import Groups
from scaleguard.measure.tape import Call
from scaleguard.records.phases import BACKWARD, DATA, FORWARD, OTHER
from scaleguard.records.steps import Purpose
from tests.support.device import Device
from tests.support.ranks import run_ranks
from tests.support.tapes import new_recorder, rows_of


@pytest.fixture
def device():
    device = Device()
    yield device
    device.close()


def finish(recorder):
    recorder.stop(keep_open_step=True, patience_s=10)
    return rows_of(recorder)


def test_phases_are_the_devices_while_the_host_runs_ahead(device):
    recorder, gate = new_recorder(device=DeviceClock(device, 0)), threading.Event()
    device.compute.then(gate.wait)  # the host launches everything before the device starts
    for _ in range(7):
        recorder.batch_begins(1, 1)
        for phase, ms in ((FORWARD, 10), (BACKWARD, 20)):
            recorder.enter(phase)
            device.compute.launch(ms)
        recorder.enter(OTHER)
    assert not recorder.device.reached
    gate.set()
    steps, _, _ = finish(recorder)
    assert len(steps) == 7 and device.threads == {threading.get_ident()}
    assert np.median(steps["phases"][:, [FORWARD, BACKWARD]], axis=0) == pytest.approx([10, 20], abs=4)


def test_only_what_stalls_the_compute_stream_counts(device):
    recorder = new_recorder(device=DeviceClock(device, 0))
    for _ in range(7):
        recorder.fetch_begins()
        recorder.enter(DATA)
        time.sleep(0.01)  # hidden behind the device's backlog
        recorder.batch_begins(1, 1)
        recorder.enter(BACKWARD)
        device.side.wait_for(device.compute)
        device.current = device.side
        recorder.enter(Call("launch", "launch", 1, 2, blocked=True))
        device.side.launch(50)
        recorder.enter(BACKWARD)
        device.current = device.compute
        device.compute.launch(30)
        recorder.enter(Call("wait", "wait", 1, 2, blocked=True))
        device.compute.wait_for(device.side)
        recorder.enter(OTHER)
    steps, calls, _ = finish(recorder)
    assert np.median(steps["phases"][:, [DATA, BACKWARD]], axis=0) == pytest.approx([0, 30], abs=4)
    assert np.median(calls["ms"].reshape(-1, 2), axis=0) == pytest.approx([0, 20], abs=5)


def test_events_are_pooled(device):
    recorder = new_recorder(device=DeviceClock(device, 0))
    for _ in range(200):
        recorder.batch_begins(1, 1)
        recorder.enter(FORWARD)
        recorder.enter(OTHER)
        reached = threading.Event()
        device.compute.then(reached.set)
        reached.wait()  # as loss.item() does
    assert len(finish(recorder)[0]) == 200 and device.events_made < 15


def test_no_event_is_touched_during_graph_capture(device):
    recorder = new_recorder(device=DeviceClock(device, 0))
    for step in range(6):
        device.capturing = step in (2, 3)
        recorder.batch_begins(1, 1)
        recorder.enter(FORWARD)
        recorder.enter(OTHER)
    steps, _, _ = finish(recorder)
    assert len(steps) == 6 and steps["phases"].min() >= 0


def test_a_device_that_never_catches_up_is_not_waited_for(device):
    recorder, gate = new_recorder(device=DeviceClock(device, 0)), threading.Event()
    device.compute.then(gate.wait)
    recorder.batch_begins(1, 1)
    recorder.stop(keep_open_step=True, patience_s=0.05)
    gate.set()
    assert not len(rows_of(recorder)[0])


def wait_for_weights(rank):
    device = Device()
    recorder, groups = new_recorder(device=DeviceClock(device, 0)), Groups()
    gradients = Gradients(recorder, groups, Collectives(recorder, groups))
    wait_for_unshard = gradients._unshard(lambda _: device.compute.wait_for(device.side))
    parameters = SimpleNamespace(
        mesh_info=SimpleNamespace(shard_process_group=dist.group.WORLD),
        _all_gather_process_group=dist.group.WORLD,
        _all_gather_result=object(),
    )
    for _ in range(5):
        recorder.batch_begins(1, 1)
        recorder.enter(FORWARD)
        device.side.wait_for(device.compute)
        device.side.launch(20)
        wait_for_unshard(parameters)
    return finish(recorder)[1]


def test_fsdps_wait_for_its_weights_is_a_point_that_ranks_number_alike():
    first, second = run_ranks(wait_for_weights, 2)
    assert first["sequence"].tolist() == second["sequence"].tolist() and len(set(first["sequence"])) == 5
    assert set(first["purpose"]) == {Purpose.PARAMETERS} and np.median(first["ms"]) == pytest.approx(
        20, abs=5
    )

"""The CUDA-event clock against a simulated device whose streams lag behind the host."""

import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import scaleguard
from scaleguard.diagnose.stored import diagnose_folder
from scaleguard.measure.core.tape import Call
from scaleguard.measure.gpu.clock import DeviceClock
from scaleguard.records.phases import BACKWARD, DATA, FORWARD, OTHER
from scaleguard.storage.reader import RunFolder
from tests.support.device import Device
from tests.support.gpu_jobs import use
from tests.support.ranks import run_ranks
from tests.support.tapes import new_recorder, rows_of
from tests.support.tiny import fit, ones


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
        device.synchronize()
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


def train_with_fsdp2(rank, output_dir):
    """The real FSDP2 runs on the CPU, with the simulated compute stream. Each of its waits stalls that by 5
    ms."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives

    def slowed(copy):
        return lambda *args: device.compute.launch(20) or copy(*args)

    use(device := Device())
    device.foreign_wait = lambda stream: stream.launch(5)
    torch.cpu.current_stream = lambda *_: device.compute
    torch.cpu.Stream.record_event = torch.cpu.Event
    type(device.compute).wait_stream = lambda *_: None
    collectives.foreach_reduce_scatter_copy_in = slowed(collectives.foreach_reduce_scatter_copy_in)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    with scaleguard.watch(model, output_dir=output_dir, sinks=[]) as guard:
        for batch in guard.steps(torch.rand(10, 4, 8)):
            model(batch).sum().backward()
    return guard.report


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch has no FSDP2 on a CPU")
def test_fsdp2s_waits_are_communication_and_its_copies_are_not(tmp_path):
    report = run_ranks(train_with_fsdp2, 2, tmp_path)[0]
    run, _ = diagnose_folder(RunFolder(tmp_path))
    waits = {run.name(label): one.comm_ms / run.totals.job_steps for label, one in run.totals.sources.items()}
    # Each of four layers waits for its weights twice, and all but the first for the gradients before it.
    assert waits["FSDP's wait for weights"] == pytest.approx(8 * 5, abs=2)
    assert waits["FSDP's wait for gradients"] == pytest.approx(3 * 5, abs=2)
    assert report.ranks[0].phases_ms["backward"] >= 4 * 20 - 1 and "comm" not in report.unmeasured

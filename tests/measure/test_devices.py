"""Which device a job is timed on, and what becomes of that device's errors."""

import time
from types import SimpleNamespace

import pynvml
import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.utils.data import DataLoader

from scaleguard import read_report
from scaleguard.measure.core import meter
from scaleguard.measure.facts import collector
from scaleguard.measure.facts.model import main_device
from scaleguard.measure.samplers import Sampled, Sampler
from scaleguard.measure.samplers.gpu import Gpu
from scaleguard.measure.samplers.sampling import Sampling
from scaleguard.records import facts
from tests.launchers.launching import in_process
from tests.support import device as simulated
from tests.support.automatic import switch_on
from tests.support.gpu_jobs import use
from tests.support.ranks import run_ranks
from tests.support.tiny import LOOPS, fit, ones

pytestmark = pytest.mark.untimed

ASSERTION = "CUDA error: device-side assert triggered\nCompile with DSA to enable device-side assertions."


def with_four_gpus(allocated=(0, 0, 0, 0), current=0):
    vars(torch.cuda).update(
        is_initialized=lambda: True,
        device_count=lambda: 4,
        current_device=lambda: current,
        memory_allocated=allocated.__getitem__,
    )


def found_loop_without_set_device(folder, on_gpu):
    switch_on(folder, summary=0)
    chosen, model = [], torch.nn.Linear(8, 1)
    meter.device_clock = lambda device: chosen.append(str(device))
    collector.describe_device = lambda _: facts.Device()
    with FakeTensorMode():
        moved = torch.nn.Parameter(torch.empty(1, device="cuda:2"))
    optimizer = torch.optim.SGD([moved] if on_gpu else model.parameters())
    with_four_gpus()
    for batch in DataLoader(torch.ones(8, 8), 4):
        model(batch).sum().backward()
    return set(chosen), type(optimizer)


@pytest.mark.parametrize(("on_gpu", "device"), [(True, "cuda:2"), (False, "cpu")])
def test_a_found_loop_is_timed_where_its_weights_are(on_gpu, device, tmp_path):
    assert in_process(found_loop_without_set_device, tmp_path, tmp_path, on_gpu)[0][0] == {device}


def found_loop_with_offloaded_weights(folder):
    switch_on(folder, summary=0)
    chosen, optimizer = [], torch.optim.SGD(torch.nn.Linear(8, 1).parameters())
    meter.device_clock = lambda device: chosen.append(str(device))
    collector.describe_device = lambda _: facts.Device()
    with FakeTensorMode():
        loss = torch.empty((), device="cuda:2")
    next(iter(DataLoader(torch.ones(8, 8), 4)))
    with pytest.raises(RuntimeError):  # The run has begun by the time that torch refuses the made-up loss.
        loss.backward()
    return set(chosen), type(optimizer)


def test_a_found_loop_whose_weights_are_offloaded_is_timed_where_its_loss_is(tmp_path):
    assert in_process(found_loop_with_offloaded_weights, tmp_path, tmp_path)[0][0] == {"cuda:2"}


def without_a_model(rank):
    with_four_gpus()
    idle = main_device([])
    with_four_gpus((8, 0, 0, 4096))
    return str(idle), str(main_device([]))


def test_an_unknown_model_is_on_the_gpu_that_holds_the_tensors():
    assert run_ranks(without_a_model, 1) == [("cpu", "cuda:3")]


def offloaded(rank):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    mesh = dist.init_device_mesh("cpu", (2,))
    model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    with_four_gpus(current=3)
    on_cpus, mesh._device_type = main_device([model]), "cuda"
    return str(on_cpus), str(main_device([model])), str(main_device([], list(model.parameters())))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch has no FSDP2 on a CPU")
def test_fsdp2_with_cpu_offload_is_a_gpu_job():
    assert run_ranks(offloaded, 2) == [("cpu", "cuda:3", "cuda:3")] * 2


def with_a_failing_device(folder, kind, text, at_step):
    def query(_):
        raise RuntimeError(text)

    def after_step(_):
        time.sleep(0.001)
        if next(steps) == at_step:
            simulated._Event.query = query

    steps = iter(range(10))
    use(simulated.Device())
    try:
        fit(kind, ones(), folder, after_step=after_step)
    except RuntimeError as error:
        return str(error), error.__context__


@pytest.mark.parametrize("at_step", [6, 9])
@pytest.mark.parametrize("kind", LOOPS)
def test_a_kernels_error_that_surfaces_in_our_call_is_the_users(kind, at_step, tmp_path):
    raised, output = in_process(with_a_failing_device, tmp_path, tmp_path, kind, ASSERTION, at_step)
    assert raised == (ASSERTION, None) and "Training is not affected" not in output
    assert "Ended in an exception" in read_report(tmp_path).verdict


def test_a_cuda_error_of_our_own_making_is_a_warning(tmp_path):
    text = ASSERTION.replace("device-side assert triggered", "invalid resource handle")
    raised, output = in_process(with_a_failing_device, tmp_path, tmp_path, "plain", text, 6)
    assert raised is None and output.count("stopped measuring") == 1


@pytest.mark.parametrize("call", ["nvmlInit", "nvmlDeviceGetUtilizationRates"])
def test_nvml_is_asked_again_after_a_growing_pause(call):
    def fail(*_):
        tries.append(clock.now)
        raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)

    clock, tries, nvml = SimpleNamespace(now=0), [], simulated.Device().nvml
    works = getattr(nvml, call)
    gpu = Gpu(Sampled(0, facts.Device(kind="cuda")), nvml, lambda: clock.now)
    for clock.now in range(100):
        setattr(nvml, call, fail if clock.now < 60 else works)
        readings = gpu.read()
    assert 5 < len(tries) < 15 and tries[-1] - tries[-2] == 8
    assert readings["gpu.samples"] > 30 and readings["gpu.seconds"] == readings["gpu.samples"] - 1


def test_a_sampler_that_raises_is_read_again():
    class Unsteady(Sampler):
        def read(self):
            return {"count": 100 // next(divisors)}

    divisors, warnings = iter([0, 10, 0, 4]), []
    sampling = Sampling([Unsteady], Sampled(0), 0, lambda *said: warnings.append(said[0]))
    for _ in range(3):
        sampling.read(0, everything=True)
    assert sampling.latest(0, 0)["count"] == 15 and len(set(warnings)) == 1

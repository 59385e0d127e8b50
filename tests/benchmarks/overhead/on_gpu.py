"""What the device's clock costs. On a GPU, also the phase times against synchronised timing."""

import contextlib
import tempfile
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

import scaleguard
from scaleguard.measure.core import meter
from scaleguard.measure.gpu.clock import DeviceClock
from tests.benchmarks.overhead.pairs import summary

STEPS, PAIRS = 200, 12


class FreeEvent:
    """It costs the device nothing, so that what is left is ScaleGuard's own Python."""

    recorded = 0

    def __init__(self, enable_timing):
        pass

    def record(self, stream):
        FreeEvent.recorded += 1

    def query(self):
        return True

    def elapsed_time(self, end):
        return 0.1


FREE_DEVICE = SimpleNamespace(
    Event=FreeEvent,
    CUDAGraph=torch.cuda.CUDAGraph,
    current_stream=lambda _: None,
    get_device_properties=lambda _: SimpleNamespace(),
    is_current_stream_capturing=lambda: False,
    memory_stats_as_nested_dict=lambda _: {},
)


class Training:
    def __init__(self, width, device, folder):
        self.model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(8))).to(device)
        self.optimizer, self.x = (
            torch.optim.SGD(self.model.parameters(), 0.0),
            torch.randn(width, width, device=device),
        )
        self.options = {"output_dir": folder, "summary": False, "sinks": [], "thresholds": {"info": 1.0}}
        self.options["ignore"] = ["idle-devices"]

    def now(self):
        if self.x.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    def step(self, mark=lambda: 0):
        began = mark()
        loss = self.model(self.x).mean()
        forward = mark()
        loss.backward()
        backward = mark()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return began, forward, backward, mark()

    def step_us(self, watched):
        with scaleguard.watch(self.model, **self.options) if watched else contextlib.nullcontext() as guard:
            for step in guard.steps(range(STEPS)) if guard else range(STEPS):
                if step == 20:
                    began = self.now()
                self.step()
            took_s = self.now() - began
        self.report = guard.report if guard else None
        assert not guard or self.report.steps == STEPS, "ScaleGuard did not measure the whole run."
        return 1e6 * took_s / (STEPS - 20)


def without_a_device(folder):
    def with_the_clock():
        with mock.patch.object(meter, "device_clock", lambda _: DeviceClock(FREE_DEVICE, 0)):
            return training.step_us(True)

    training, pairs = Training(4, "cpu", folder), 4 * PAIRS
    added = [with_the_clock() - training.step_us(True) for _ in range(pairs)]
    events = FreeEvent.recorded / (pairs * STEPS)
    print(f"free events: {events:.1f} a step; the second clock adds {summary(added, 'us')}")


def on_the_device(width, folder):
    training = Training(width, "cuda", folder)
    added = [-training.step_us(False) + training.step_us(True) for _ in range(PAIRS)]
    truth = 1000 * np.median(np.diff([training.step(training.now) for _ in range(50)]), axis=0)
    print(f"width {width}: adds {summary(added, 'us')}; GPU busy {training.report.device_busy}")
    for phase, ms in zip(("forward", "backward", "optimizer"), truth, strict=True):
        print(f"  {phase}: {training.report.ranks[0].phases_ms[phase]:.2f} ms; synchronised {ms:.2f} ms")


def main():
    with tempfile.TemporaryDirectory() as folder:
        without_a_device(folder)
        for width in (64, 2048) if torch.cuda.is_available() else ():
            on_the_device(width, folder)
    if not torch.cuda.is_available():
        print("real events: skipped, no GPU")


if __name__ == "__main__":
    main()

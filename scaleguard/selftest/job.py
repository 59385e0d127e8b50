"""A training loop whose phases take known times. Sleeps stand for computing, on the CPU and on a GPU."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import scaleguard

from ..records.report import Report

WORK_MS = {"forward": 15.0, "backward": 30.0, "optimizer": 5.0}
STEPS, WARMUP_STEPS, WIDTH = 20, 5, 8
CALIBRATION_CYCLES = 50_000_000
# The self-test's own setup is unusual on purpose, which these rules would rightly point out.
IGNORED = (
    "idle-devices",
    "shared-device",
    "slow-transport",
    "launch-mismatch",
    "debug-mode",
    "slower-than-before",
)


@dataclass(frozen=True)
class Fault:
    """What this rank does beyond a healthy step."""

    host_ms: dict[str, float] = field(default_factory=dict)  # by phase
    device_ms: dict[str, float] = field(default_factory=dict)
    hang_s: float = 0.0  # how long the job stands still once, which every rank must allow for
    hangs: bool = False  # whether this rank's loader is the cause of that
    steps: int = STEPS


@dataclass
class Outcome:
    report: Report | None = None
    step_ms: float = 0.0  # by the job's own clock, as is `phases_ms`
    phases_ms: dict[str, float] = field(default_factory=dict)


class _InBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: torch.Tensor, work: Any) -> torch.Tensor:
        context.work = work
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        context.work("backward")
        return gradient, None


class Job(torch.nn.Module):
    def __init__(self, device: torch.device, folder: Path) -> None:
        super().__init__()
        self.layer, self._device, self._folder = torch.nn.Linear(WIDTH, 1, device=device), device, folder
        self._fault, self._cycles_per_ms = Fault(), 0.0
        if device.type == "cuda":
            for _ in range(3):  # By the last try, the GPU's clock is at full speed.
                began = self._now(True)
                torch.cuda._sleep(CALIBRATION_CYCLES)
                self._cycles_per_ms = CALIBRATION_CYCLES / (1000 * (self._now(True) - began))

    def forward(self, batch: torch.Tensor) -> Any:
        self._work("forward")
        return _InBackward.apply(self.layer(batch), self._work)  # type: ignore[no-untyped-call]

    def run(
        self,
        model: torch.nn.Module,
        fault: Fault,
        watched: bool = True,
        synchronised: bool = False,
        passes: "Callable[[Job, torch.Tensor], None] | None" = None,
    ) -> Outcome:
        """Train `model`, which is this module or a wrapper of it. `passes` replaces forward and backward."""
        self._fault, marks = fault, []
        ran_ms: list[float] = []
        optimizer = torch.optim.SGD(model.parameters(), 0.001, foreach=False)
        options = {"output_dir": self._folder, "sinks": [], "summary": False, "ignore": IGNORED}
        watch = scaleguard.watch(model, hang_timeout=fault.hang_s / 3 or None, **options) if watched else None
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(torch.zeros(1, device=self._device))
        self._now(True)
        with watch or contextlib.nullcontext():
            optimizer.register_step_pre_hook(lambda *_: self._work("optimizer"))
            for batch in watch.steps(self._batches(ran_ms)) if watch else self._batches(ran_ms):
                began = self._now(synchronised)
                loss = passes(self, batch) if passes else model(batch).mean()
                forward = self._now(synchronised)
                if loss is not None:
                    loss.backward()
                backward = self._now(synchronised)
                optimizer.step()
                marks.append((began, forward, backward, self._now(synchronised)))
                with watch.phase("logging") if watch else contextlib.nullcontext():
                    self._work("callbacks")
        phases = {
            phase: 1000 * statistics.mean(step[at + 1] - step[at] for step in marks[WARMUP_STEPS:])
            for at, phase in enumerate(WORK_MS)
        }
        return Outcome(watch.report if watch else None, ran_ms[0] / (fault.steps - WARMUP_STEPS), phases)

    def _batches(self, ran_ms: list[float]) -> Iterator[torch.Tensor]:
        began = 0.0
        for step in range(self._fault.steps):
            if step == WARMUP_STEPS:
                began = self._now(True)
            if self._fault.hangs and step == 2 * WARMUP_STEPS:
                time.sleep(self._fault.hang_s)
            self._work("data")
            yield torch.rand(4, WIDTH, device=self._device)
        ran_ms.append(1000 * (self._now(True) - began))

    def _work(self, phase: str) -> None:
        host_ms = self._fault.host_ms.get(phase, 0.0)
        device_ms = WORK_MS.get(phase, 0.0) + self._fault.device_ms.get(phase, 0.0)
        if sleep_ms := host_ms + device_ms * (self._device.type == "cpu"):
            time.sleep(sleep_ms / 1000)
        if device_ms and self._device.type == "cuda":
            torch.cuda._sleep(round(device_ms * self._cycles_per_ms))

    def _now(self, synchronised: bool) -> float:
        if synchronised and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

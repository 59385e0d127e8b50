"""On a GPU: phase times against synchronised timing, and the time added to a step."""

import tempfile
import time

import numpy as np
import torch
from ignite.engine import Engine

from scaleguard.integrations.ignite import ScaleGuardHandler
from tests.benchmarks.overhead.pairs import summary

STEPS, PAIRS = 200, 12


def measure(width, folder):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(8))).cuda()
    optimizer, x = torch.optim.Adam(model.parameters(), 0.0), torch.randn(width, width, device="cuda")

    def now():
        torch.cuda.synchronize()
        return time.perf_counter()

    def step(*_, mark=lambda: 0):
        began = mark()
        loss = model(x).mean()
        forward = mark()
        loss.backward()
        backward = mark()
        optimizer.step()
        optimizer.zero_grad()
        return began, forward, backward, mark()

    def run(guard):
        times = []
        engine = Engine(
            lambda engine, _: times.append(now()) if engine.state.iteration in (20, STEPS) else step()
        )
        if guard:
            guard.attach(engine)
        engine.run(range(STEPS))
        return (times[1] - times[0]) / (STEPS - 21)

    guard = ScaleGuardHandler(output_dir=folder, summary=False, ignore=["slower-than-before"])
    added = [1e6 * (run(guard) - run(None)) for _ in range(PAIRS)]
    truth = 1000 * np.median(np.diff([step(mark=now) for _ in range(50)]), axis=0)
    print(f"width {width}: adds {summary(added, 'us')}")
    for phase, ms in zip(("forward", "backward", "optimizer"), truth, strict=True):
        print(f"  {phase}: {guard.report.ranks[0].phases_ms[phase]:.2f} ms; synchronised {ms:.2f} ms")


def main():
    if not torch.cuda.is_available():
        print("skipped: no GPU")
        return
    with tempfile.TemporaryDirectory() as folder:
        for width in (64, 4096):
            measure(width, folder)

"""Two ranks with steps of a second and 400 collectives, beside the same job without ScaleGuard.

Sleeps stand for a device's computing, so both jobs can run at once, and the machine's drift is the same for
both. Half of the collectives are called directly, and half are functional, as DTensor's are.
"""

import contextlib
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import scaleguard
from scaleguard.measure.core.budget import LOOK_UPDATES
from scaleguard.records.meta import DEFAULT_WARMUP_STEPS
from scaleguard.records.steps import is_estimated
from scaleguard.storage.reader import RunFolder
from tests.support.ranks import Ranks

COLLECTIVES, SLEEP_S, STEPS, ROUNDS = 400, 0.0006, 120, 4
OPENING = DEFAULT_WARMUP_STEPS + LOOK_UPDATES


class Layers(torch.nn.Linear):
    def forward(self, x):
        for _ in range(COLLECTIVES // 2):
            time.sleep(SLEEP_S)
            dist.all_reduce(torch.zeros(256))
            time.sleep(SLEEP_S)
            functional.all_reduce(torch.zeros(256), "sum", dist.group.WORLD).wait()
        return super().forward(x)


def train(rank, folder):
    model, began = Layers(8, 8), []
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.0), torch.rand(STEPS + 1, 4, 8) + rank
    guard = scaleguard.watch(model, output_dir=folder, sinks=[], summary=False) if folder else None
    with guard or contextlib.nullcontext():
        for batch in guard.steps(batches) if guard else batches:
            began.append(time.perf_counter())
            model(batch).sum().backward()
            optimizer.step()
    return np.diff(began)


def one_round(guarded_first):
    """The steps with and without ScaleGuard, and which of the former were timed."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folders = [Path(name), None][:: 1 if guarded_first else -1]
        jobs = {folder: stack.enter_context(Ranks(train, 2, folder)) for folder in folders}
        guarded, bare = (jobs[folder].results(5 * STEPS)[0] for folder in (Path(name), None))
        timed = ~np.concatenate([is_estimated(block.rows) for block in RunFolder(name).blocks()])
    return guarded, bare, timed[:STEPS]


def main():
    guarded, bare, timed = map(np.array, zip(*(one_round(at % 2) for at in range(ROUNDS)), strict=True))
    added, step_s = guarded - bare, bare.mean()
    later = 100 * added[:, OPENING:].mean(axis=1) / step_s
    print(f"steps of {1000 * step_s:.0f} ms with {COLLECTIVES} collectives")
    print(f"slower by {later.mean():.2f}% after step {OPENING} (rounds: {np.round(later, 2).tolist()})")
    print(f"timed in full: {timed[:, OPENING:].mean():.1%} of those steps")
    print(f"the first {OPENING} steps take {added[:, 1:OPENING].sum(axis=1).mean():.2f} s longer")
    timed[:, 0] = False
    print(f"a timed collective costs {1e6 * added[timed].mean() / COLLECTIVES:.0f} us")

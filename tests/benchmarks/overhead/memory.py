"""Resident memory over a million steps, against the same process without ScaleGuard.

Shorter jobs show what else the figure depends on. They run meanwhile, since memory needs no quiet machine.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

MARKS = (10_000, 100_000, 300_000, 1_000_000)
VARIANTS = {
    "no-sink": "without TensorBoard",
    "own-tensorboard": "where the job has imported TensorBoard's writer itself",
    "no-bytecode": "where the modules that ScaleGuard loads have no bytecode cache",
}


def train(variant, guarded, steps):
    import torch
    from ignite.engine import Engine, Events

    model, x, readings = torch.nn.Linear(2, 2), torch.ones(8, 2), []
    torch.optim.SGD(model.parameters())  # which imports what any real job has imported
    if variant == "own-tensorboard":
        import torch.utils.tensorboard
    if variant == "no-bytecode":
        sys.pycache_prefix, sys.dont_write_bytecode = os.getcwd(), True
    engine = Engine(lambda *_: model(x) is None)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=list(MARKS)), lambda: readings.append(measure()))
    if guarded:
        from scaleguard.integrations.ignite import ScaleGuardHandler

        ScaleGuardHandler(summary=False, sinks=[] if variant == "no-sink" else ["tensorboard"]).attach(engine)
    engine.run([x] * 1000, epoch_length=steps)
    print(json.dumps(readings))


def measure():
    time.sleep(0.1)
    return psutil.Process().memory_info().rss / 2**20, len(psutil.Process().children())


def added(variant, steps=MARKS[0]):
    """At each mark, the megabytes that ScaleGuard adds and the other processes. Then the bytes on disk."""
    with tempfile.TemporaryDirectory() as folder:
        plain, guarded = (
            json.loads(subprocess.check_output([sys.executable, __file__, variant, *arguments], cwd=folder))
            for arguments in (("", str(MARKS[0])), ("guarded", str(steps)))
        )
        records = sum(path.stat().st_size for path in Path(folder).glob("*/*/steps-*.bin"))
    return [(megabytes - plain[0][0], children) for megabytes, children in guarded], records


def main():
    with ThreadPoolExecutor(2) as pool:
        long = pool.submit(added, "usual", MARKS[-1])
        short = dict(zip(VARIANTS.values(), pool.map(added, VARIANTS), strict=True))
    readings, records = long.result()
    for steps, (megabytes, children) in zip(MARKS, readings, strict=True):
        print(f"{steps:9,} steps: {megabytes:5.1f} MB more, {children} other processes")
    for what, ([(megabytes, _)], _) in short.items():
        print(f"{MARKS[0]:9,} steps: {megabytes:5.1f} MB more {what}")
    print(f"disk: {records / MARKS[-1]:.0f} bytes a step")


if __name__ == "__main__":
    train(sys.argv[1], bool(sys.argv[2]), int(sys.argv[3]))

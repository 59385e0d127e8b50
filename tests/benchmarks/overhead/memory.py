"""Resident memory over a million steps, against the same process without ScaleGuard."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

MARKS = (100_000, 300_000, 1_000_000)


def train(guarded):
    import torch
    from ignite.engine import Engine, Events

    model, x, readings = torch.nn.Linear(2, 2), torch.ones(8, 2), []
    torch.optim.SGD(model.parameters())  # which imports what any real job has imported
    engine = Engine(lambda *_: model(x) is None)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=list(MARKS)), lambda: readings.append(measure()))
    if guarded:
        from scaleguard.integrations.ignite import ScaleGuardHandler

        ScaleGuardHandler(summary=False).attach(engine)
    engine.run([x] * 1000, epoch_length=MARKS[-1] if guarded else MARKS[0])
    print(json.dumps(readings))


def measure():
    time.sleep(0.1)
    return psutil.Process().memory_info().rss / 2**20, len(psutil.Process().children())


def main():
    with tempfile.TemporaryDirectory() as folder:
        plain, guarded = (
            json.loads(subprocess.check_output([sys.executable, __file__, flag], cwd=folder))
            for flag in ("", "1")
        )
        records = sum(path.stat().st_size for path in Path(folder).glob("*/*/steps-*.bin"))
    for steps, (megabytes, children) in zip(MARKS, guarded, strict=True):
        print(f"{steps:9,} steps: {megabytes - plain[0][0]:5.1f} MB more, {children} other processes")
    print(f"disk: {records / MARKS[-1]:.0f} bytes a step")


if __name__ == "__main__":
    train(bool(sys.argv[1]))

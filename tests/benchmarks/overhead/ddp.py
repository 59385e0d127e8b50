"""Two ranks with real compute, TensorBoard and ClearML, taking turns with the same job without ScaleGuard."""

import contextlib
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch

from scaleguard.background.threads import running
from tests.benchmarks.overhead.pairs import summary
from tests.benchmarks.overhead.steps import SETTLE_S, family
from tests.benchmarks.overhead.turns import MAX_STEPS, StepLog, steps_in, take_turns
from tests.support.clearml_server import clearml_env, start_task
from tests.support.ranks import Ranks

STEP_MS, SECONDS, ALONE_S = 50, 120, 40


def train(rank, folder, guarded, layers):
    from ignite.engine import Events, create_supervised_trainer

    from scaleguard.integrations.ignite import ScaleGuardHandler

    if rank == 0:  # in both jobs, since the task has threads of its own
        start_task()
    shared = torch.nn.Linear(256, 256)
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*[shared, torch.nn.Tanh()] * layers)
    )
    engine = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.0), torch.nn.MSELoss())
    engine.add_event_handler(Events.ITERATION_COMPLETED, StepLog(folder / f"{guarded}-{rank}").note)

    @engine.on(Events.ITERATION_COMPLETED(every=200))
    def name_threads():
        ours = [thread.native_id for thread in running.copy().values()]
        (folder / f"threads-{guarded}-{rank}").write_text(json.dumps(ours))

    if guarded:
        ScaleGuardHandler(output_dir=folder / "runs").attach(engine)
    batches = [(torch.randn(256, 256) + rank, torch.randn(256, 256)) for _ in range(16)]
    engine.run(batches, epoch_length=MAX_STEPS)


def layers_for_a_step():
    torch.set_num_threads(1)
    layer, x = torch.nn.Linear(256, 256), torch.randn(256, 256, requires_grad=True)
    began = time.perf_counter()
    for _ in range(300):
        layer(x).tanh().sum().backward()
    return round(STEP_MS / 1000 / ((time.perf_counter() - began) / 300))


def background_s(process, threads):
    paths = (
        Path(f"/proc/{process.pid}/task/{thread}/schedstat") for thread in json.loads(threads.read_text())
    )
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e9


def main():
    layers = layers_for_a_step()
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, jobs, running = Path(name), {}, {}
        for guarded in (True, False):
            env = clearml_env(folder / f"home-{guarded}", quick=False)
            running[guarded] = ranks = stack.enter_context(Ranks(train, 2, folder, guarded, layers, env=env))
            log = folder / f"{guarded}-0"
            ranks.wait_for(lambda log=log: len(steps_in(log)) > 5, 90)
            if guarded:
                time.sleep(SETTLE_S)
                ranks.wait_for((folder / "threads-True-1").exists, 90)
                watched = [
                    (process, folder / f"threads-True-{rank}") for rank, process in enumerate(ranks.processes)
                ]
                before = np.array([background_s(*each) for each in watched])
                time.sleep(ALONE_S)
                shares = (np.array([background_s(*each) for each in watched]) - before) / ALONE_S
                report = json.loads(next(folder.glob("runs/*/report.json")).read_text())
                records = sum(path.stat().st_size for path in folder.glob("runs/*/steps-*.bin"))
            jobs[guarded] = [each for p in ranks.processes for each in family(psutil.Process(p.pid))], log
        step_s = take_turns(jobs, SECONDS, 2.0)
    print(f"steps of {1000 * np.median(step_s[False]):.0f} ms")
    print(f"slower by {summary(100 * (step_s[True] / step_s[False] - 1), '%', 2)}")
    print(
        f"ScaleGuard's threads, running alone: {shares[0]:.2%} of a core on rank 0, {shares[1]:.2%} on rank 1"
    )
    print(
        "wait, ms a step: "
        + ", ".join(f"rank {r['rank']} {r['phases_ms']['wait']:.2f}" for r in report["ranks"])
    )
    print(f"disk: {records / (2 * report['steps']):.0f} bytes per rank and step")

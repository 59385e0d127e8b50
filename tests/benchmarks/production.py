"""Goodput beside a stopwatch, and what a bad endpoint costs: python -m tests.benchmarks.production"""

import contextlib
import json
import logging
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import scaleguard
from tests.goodput import job as program
from tests.launchers.launching import command
from tests.support.endpoint import endpoint
from tests.support.ranks import free_port

TRAINERS = ("unchanged", "watch", "lightning", "ignite", "transformers")
ROUNDS = 5


def goodput_row(trainer, seed):
    """A torchrun job of two ranks is killed twice and hangs once, at random steps and on random ranks."""
    draw = random.Random(f"{trainer} {seed}")
    kinds = draw.sample(["kill", "kill", "hang"], 3)
    faults = [[kind, 200 * at + draw.randrange(90, 200), draw.randrange(2)] for at, kind in enumerate(kinds)]
    plan = {
        "trainer": trainer,
        "steps": 700,
        "step_s": 0.08,
        "save_every": 80,
        "save_s": 0.5,
        "faults": faults,
    }
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "plan.json").write_text(json.dumps(plan))
        launch = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--max-restarts=3"
        before = ("-m", "scaleguard", "run", "--", sys.executable) * (trainer == "unchanged")
        variables = {
            "SCALEGUARD_OUTPUT_DIR": "runs",
            "SCALEGUARD_HANG_TIMEOUT": 8,
            "SCALEGUARD_ON_HANG": "exit",
        }
        began = time.monotonic()
        command(*before, *launch, program.__file__, ".", cwd=name, timeout_s=400, **variables)
        wall_s = time.monotonic() - began
        job, (useful_s, repeated) = scaleguard.read_goodput(Path(name) / "runs"), program.stopwatch(name)
    states = ", ".join(attempt.state for attempt in job.attempts)
    shares = f"{job.goodput:.1%} | {useful_s / wall_s:.1%}"
    return f"| {trainer} | {states} | {shares} | {job.repeated_steps} | {repeated} |"


class Always(scaleguard.Rule):
    name, immediate = "always", True

    def check(self, run):
        yield scaleguard.Finding(
            rule=self.name, severity="warning", message="A finding to post.", fix="None."
        )


def timed_job(**options):
    """The seconds of 200 steps, those after the last step, and the warnings about the endpoint."""
    model, records, handler = torch.nn.Linear(8, 1), [], logging.Handler()
    handler.emit = records.append
    logging.getLogger("scaleguard").handlers = [handler]
    with tempfile.TemporaryDirectory() as folder:
        with scaleguard.watch(
            model, output_dir=folder, sinks=[], summary=False, rules=[Always()], **options
        ) as guard:
            began = time.monotonic()
            for batch in guard.steps(torch.randn(200, 4, 8)):
                model(batch).sum().backward()
                time.sleep(0.015)
            ended = time.monotonic()
        warnings = sum("not affected" in record.getMessage() for record in records)
        return ended - began, time.monotonic() - ended, warnings


def endpoint_rows():
    with contextlib.ExitStack() as stack:
        silent, refusing = (
            stack.enter_context(endpoint(lambda _, s=status: s)).url for status in (None, 403)
        )
        addresses = {"dead": f"http://127.0.0.1:{free_port()}", "never answers": silent, "refuses": refusing}
        cases = {"none": {}} | {
            f"{option} {kind}": {option: url}
            for option in ("webhook", "prometheus")
            for kind, url in addresses.items()
        }
        timed_job()
        rounds = [[timed_job(**options) for options in cases.values()] for _ in range(ROUNDS)]
    for case, results in zip(cases, zip(*rounds, strict=True), strict=True):
        steps_s, end_s, warnings = zip(*results, strict=True)
        medians = f"{statistics.median(steps_s):.2f} s | {statistics.median(end_s):.2f} s"
        yield f"| {case} | {medians} | {sorted(set(warnings))} |"


if __name__ == "__main__":
    print("| Job | Attempts | Goodput | Stopwatch | Repeated | Truly repeated |")
    for trainer in TRAINERS:
        print(goodput_row(trainer, sys.argv[1:]), flush=True)
    print("| Endpoint | 200 steps | End of the run | Warnings |", *endpoint_rows(), sep="\n")

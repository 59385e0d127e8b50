"""Microseconds added to a step, beside the peers. All jobs share one core with their own threads."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from tests.benchmarks.overhead.pairs import summary
from tests.benchmarks.overhead.turns import signal_all, steps_in, take_turns
from tests.support.ranks import free_port

JOB = Path(__file__).with_name("tiny_job.py")
TRACEML = JOB.parents[3] / ".venv-traceml/bin/traceml"
# ScaleGuard's threads have slowed to their lasting pace by then.
SETTLE_S, SECONDS_PER_JOB = 16, 10


def command(trainer, tool, tensors, log):
    arguments = [trainer, tool, str(tensors), str(log)]
    if (trainer, tool) == ("plain", "scaleguard"):
        return [sys.executable, "-m", "scaleguard", "run", "--", sys.executable, str(JOB), *arguments]
    if tool != "traceml":
        return [sys.executable, str(JOB), *arguments]
    local = ["--aggregator-bind-host=127.0.0.1", "--aggregator-host=127.0.0.1", "--master-addr=127.0.0.1"]
    ports = [f"--aggregator-port={free_port()}", f"--master-port={free_port()}"]
    return [str(TRACEML), "run", *local, *ports, str(JOB), "--args", *arguments]


def family(process):
    with contextlib.suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def measure(trainer, tools):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        jobs = {}
        for tool, tensors in tools:
            log = Path(folder) / f"{tool}-{tensors}"
            output = stack.enter_context(log.with_suffix(".out").open("w"))
            process = psutil.Popen(
                command(trainer, tool, tensors, log), cwd=folder, stdout=output, stderr=subprocess.STDOUT
            )
            stack.callback(process.wait)
            stack.callback(lambda process=process: signal_all(family(process), signal.SIGKILL))
            while len(steps_in(log)) < 100:
                assert process.poll() is None, log.with_suffix(".out").read_text()
                time.sleep(0.3)
            jobs[tool, tensors] = family(process), log
            # The process that trains; TraceML's aggregator keeps the other core.
            for each in jobs[tool, tensors][0]:
                if any(str(log) == mapped.path for mapped in each.memory_maps()):
                    for thread in each.threads():
                        os.sched_setaffinity(thread.id, {max(os.sched_getaffinity(0))})
            signal_all(jobs[tool, tensors][0], signal.SIGSTOP)
        time.sleep(SETTLE_S / 2)
        take_turns(jobs, SETTLE_S / 2, 0.2)
        return {
            name: 1e6 * seconds
            for name, seconds in take_turns(jobs, SECONDS_PER_JOB * len(jobs), 0.5).items()
        }


def report(trainer, tensors, peers):
    step_us = measure(trainer, [(tool, tensors) for tool in ("none", "scaleguard", *peers)])
    plain = step_us["none", tensors]
    for (tool, _), own in step_us.items():
        figure = f"{np.median(own):.0f} us a step" if tool == "none" else f"adds {summary(own - plain, 'us')}"
        print(f"{trainer:12} {tool:11} {tensors:5} tensors  {figure}", flush=True)


def main(trainers=("lightning", "ignite", "plain", "transformers")):
    traceml = ["traceml"] * TRACEML.exists()
    peers = {"lightning": ["empty", *traceml], "ignite": ["profiler"]}
    for trainer in trainers:
        # Each further job that takes turns inflates the periodic work a step, so the sizes run apart.
        report(trainer, 10, peers.get(trainer, traceml))
        if trainer in peers:
            report(trainer, 2000, [])

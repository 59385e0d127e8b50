"""`scaleguard report`, the import, and the start and end of a run."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.jobs import TRAINERS, Job, run_job
from tests.support.simulated import Job as Simulated

REPEATS = 5
REPORT = """
import re, sys
from scaleguard.cli import main
try:
    main()
finally:
    assert "torch" not in sys.modules
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
IMPORT = """
import time, {trainer}
began = time.perf_counter()
import scaleguard.integrations.{ours}
imported = time.perf_counter()
import scaleguard.live.session
print(imported - began, time.perf_counter() - imported)
"""


def python(code, *arguments):
    """With bytecode cached, as it is in an installed package."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    began = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True, env=env)
    return time.perf_counter() - began, [float(word) for word in output.splitlines()[-1].split()]


def main():
    with tempfile.TemporaryDirectory() as folder:
        for steps in (10_000, 100_000):
            run = Simulated(8, steps).write(Path(folder), steps_per_packet=40)
            seconds, [kilobytes] = sorted(python(REPORT, "report", str(run)) for _ in range(REPEATS))[
                REPEATS // 2
            ]
            print(f"report, 8 ranks, {steps:,} steps: {seconds:.2f} s, {kilobytes / 1024:.0f} MB", flush=True)
        for trainer, ours in (("lightning.pytorch", "lightning"), ("ignite.engine", "ignite")):
            runs = [python(IMPORT.format(trainer=trainer, ours=ours))[1] for _ in range(3)]
            first, later = (1000 * statistics.median(column) for column in zip(*runs, strict=True))
            print(
                f"import after {trainer}: {first:.0f} ms, and {later:.0f} ms when training starts", flush=True
            )
        for trainer in TRAINERS:
            jobs = (run_job(Job(trainer, options={"sinks": None}), Path(folder)) for _ in range(REPEATS))
            ends = [max(rank.returned_at - rank.ended_at for rank in result.ranks) for result in jobs]
            print(
                f"end of a two-rank {trainer} run: {statistics.median(ends):.2f} s, at most {max(ends):.2f} s"
            )

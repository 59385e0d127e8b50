"""Starts the self-test's processes and gathers their checks."""

import contextlib
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist

from .. import __version__
from ..records import wording
from .result import Check, SelfTest

MAX_RANKS = 8
# Starting CUDA and NCCL is slow on some machines, so this is far more than the checks need.
TIMEOUT_S = 300.0


def run_selftest(progress: Callable[[str], None]) -> SelfTest:
    began, gpus = time.monotonic(), torch.cuda.device_count()
    on_nccl = gpus > 1 and dist.is_available() and dist.is_nccl_available()
    world_size, backend = (min(gpus, MAX_RANKS), "nccl") if on_nccl else (1 + dist.is_available(), "gloo")
    progress(f"planting faults in one process, and then in {world_size} on {backend}")
    with tempfile.TemporaryDirectory() as folder:
        checks = _launch(Path(folder), world_size, backend)
    machine = {
        "scaleguard": __version__,
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    machine |= {"system": f"{platform.system()} {platform.machine()}", "cores": str(os.cpu_count())}
    if gpus:
        machine |= {"CUDA": str(torch.version.cuda), "GPUs": f"{gpus} x {torch.cuda.get_device_name(0)}"}
    passed = all(check.passed for check in checks)
    return SelfTest(passed=passed, seconds=round(time.monotonic() - began, 1), machine=machine, checks=checks)


def _launch(folder: Path, world_size: int, backend: str) -> list[Check]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SCALEGUARD")}
    logs = [folder / f"{rank}.log" for rank in range(world_size)]
    (results := folder / "checks.jsonl").touch()
    deadline, processes = time.monotonic() + TIMEOUT_S, []
    with contextlib.ExitStack() as stack:
        for rank, log in enumerate(logs):
            command = [
                sys.executable,
                "-m",
                f"{__package__}.checks",
                str(folder),
                str(rank),
                str(world_size),
                backend,
            ]
            output = stack.enter_context(log.open("wb"))
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=variables, stdout=output, stderr=output))
            )
            stack.callback(processes[-1].kill)
        while (
            None in (codes := [one.poll() for one in processes])
            and not any(codes)
            and time.monotonic() < deadline
        ):
            time.sleep(0.05)
    checks = [msgspec.json.decode(line, type=Check) for line in results.read_bytes().splitlines()]
    if set(codes) != {0}:
        found = f"no end after {TIMEOUT_S:.0f} s"
        if crashed := [rank for rank, code in enumerate(codes) if code]:
            last_line = (logs[crashed[0]].read_text("latin-1").strip().splitlines() or [""])[-1]
            found = f"{wording.ranks(crashed[:1])} ended with status {codes[crashed[0]]}: {last_line[:300]}"
        checks.append(Check("the job runs", backend, "it ends", found, False))
    return checks

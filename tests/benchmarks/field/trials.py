"""Runs one job once, with each rank on a core of its own, and leaves nothing running."""

import contextlib
import json
import os
import shutil
import signal
import time
from dataclasses import dataclass, field

import psutil

from tests.benchmarks.field.processes import fresh, has_ended
from tests.support.hosts import namespace_hosts
from tests.support.jobs import WARMUP_STEPS
from tests.support.ranks import free_port

HANG_TIMEOUT_S = 3
# A slow machine is a process that is stopped for this long, after it has run for as long.
THROTTLE_S = 0.004


@dataclass(frozen=True)
class Trial:
    library: str
    world_size: int
    fault: str = ""  # "rank", "function", "loader", "link", "leak", "hang" or "paced"
    amount: float = 0  # in seconds a step, bytes a step or bits a second
    rank: int | None = None  # the one with the fault; None is all
    guarded: bool = True
    fixed: str = ""  # the rule whose fix the job applies
    epochs: int = 2
    repeat: int = 0  # tells runs of the same trial apart
    variables: dict = field(default_factory=dict)
    timeout_s: float = 120

    @property
    def name(self):
        marks = self.fault or "as-is", self.fixed and f"without-{self.fixed}", "bare" * (not self.guarded)
        again = f"again-{self.repeat}" if self.repeat else ""
        return "-".join(filter(None, (self.library, str(self.world_size), *marks, again)))


@dataclass
class Outcome:
    trial: Trial
    output: str
    report: dict | None
    ranks: list[dict] = field(default_factory=list)  # the observers' results; empty where the job did not end

    @property
    def findings(self):
        """The warnings of the final report that stand by themselves."""
        found = self.report["findings"] if self.report else []
        return [one for one in found if one["severity"] != "info" and one.get("explained_by") is None]

    @property
    def step_s(self):
        steps = self.ranks[0]["steps"][WARMUP_STEPS:]
        return (self.ranks[0]["ended"] - steps[0][0]) / len(steps)

    @property
    def samples_per_s(self):
        counts = [[step[1] for step in rank["steps"][WARMUP_STEPS:]] for rank in self.ranks]
        return sum(sum(count) / len(count) for count in counts) / self.step_s

    def cpu_s(self, rank):
        """The time of a mean step that the rank's training thread was on a core."""
        steps = self.ranks[rank]["steps"][WARMUP_STEPS:]
        return (steps[-1][6] - steps[0][6]) / (len(steps) - 1)

    @property
    def weights(self):
        return [rank["weights"] for rank in self.ranks]

    @property
    def loading_share(self):
        first, *_, last = self.ranks[0]["steps"][WARMUP_STEPS:]
        return (last[5] - first[5]) / (last[0] - first[0])

    @property
    def repeats_order(self):
        """Whether the second of two epochs fetched the same indices as the first."""
        indices = [step[4] for step in self.ranks[0]["steps"]]
        return indices[: len(indices) // 2] == indices[len(indices) // 2 :]

    @property
    def planted_s(self):
        """The time of a mean step that the planted fault took, on the rank where that is longest."""
        spans = [rank["steps"][WARMUP_STEPS:] for rank in self.ranks]
        return max((steps[-1][2] - steps[0][2]) / (len(steps) - 1) for steps in spans)


def run(trial, results, start=fresh, core=0):
    """Run the trial, unless the folder `results` already has it, and read what it left."""
    folder = results / trial.name
    if not (folder / "ended").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with contextlib.ExitStack() as stack:
            hosts = (
                stack.enter_context(namespace_hosts(2, {1: trial.amount})) if trial.fault == "link" else None
            )
            port = free_port()
            processes = [
                stack.enter_context(start(trial, _request(trial, folder, rank, core + rank, port, hosts)))
                for rank in range(trial.world_size)
            ]
            _wait(trial, folder, processes)
        shutil.rmtree(folder / "saved", ignore_errors=True)
        (folder / "ended").touch()
    output = "".join(path.read_text() for path in sorted(folder.glob("*.out")))
    ranks = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    return Outcome(trial, output, _report(folder), ranks if len(ranks) == trial.world_size else [])


def _report(folder):
    return next((json.loads(path.read_text()) for path in folder.glob("scaleguard_logs/*/report.json")), None)


def _request(trial, folder, rank, core, port, hosts):
    variables = {"FIELD_EPOCHS": trial.epochs, **trial.variables}
    if trial.world_size > 1:
        variables |= {
            "MASTER_ADDR": hosts[0].address if hosts else "127.0.0.1",
            "MASTER_PORT": port,
            "WORLD_SIZE": trial.world_size,
            "RANK": rank,
            "LOCAL_WORLD_SIZE": 1 if hosts else trial.world_size,
            "LOCAL_RANK": 0 if hosts else rank,
            "NODE_RANK": rank if hosts else 0,
        }
    if hosts:
        variables |= hosts[rank].env
    if trial.fixed:
        variables["FIELD_FIXED"] = trial.fixed
    if trial.fault == "hang":
        variables["SCALEGUARD_HANG_TIMEOUT"] = HANG_TIMEOUT_S
    cores = sorted(os.sched_getaffinity(0))
    (output := folder / f"{rank}.out").touch()
    return {
        "folder": str(folder),
        "output": str(output),
        "core": cores[core % len(cores)],
        "variables": {name: str(value) for name, value in variables.items()},
        "namespaces": [f"/proc/{hosts[rank].keeper_pid}/ns/{kind}" for kind in ("net", "uts")]
        if hosts
        else [],
        "arguments": [f"{rank}.json", trial.fault * (trial.rank in (None, rank)), str(trial.amount)],
    }


def _wait(trial, folder, processes):
    """Wait until the job ends or fails, or until its hang has been explained."""
    deadline = time.monotonic() + trial.timeout_s
    while time.monotonic() < deadline:
        ended = [rank for rank, process in enumerate(processes) if has_ended(process)]
        if len(ended) == len(processes) or not all((folder / f"{rank}.json").exists() for rank in ended):
            return
        if trial.fault == "hang" and "[hang]" in (folder / "0.out").read_text():
            time.sleep(1)
            return
        if (
            trial.fault == "rank"
            and (folder / "scaleguard_logs").exists()
            and not (folder / "0.json").exists()
        ):
            _throttle(processes[trial.rank])
        else:
            time.sleep(0.1)


def _throttle(process):
    for _ in range(20):
        for number in (signal.SIGSTOP, signal.SIGCONT):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
            time.sleep(THROTTLE_S)

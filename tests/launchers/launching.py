"""Starts launchers and commands, and checks what a job with one slow rank left behind."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from scaleguard import read_report
from tests.support.ranks import Ranks

ROOT = Path(__file__).parents[2]
SLOW_JOB = str(Path(__file__).with_name("slow_job.py"))
_RANK_VARIABLES = "MASTER_ADDR MASTER_PORT WORLD_SIZE RANK LOCAL_WORLD_SIZE LOCAL_RANK NODE_RANK".split()  # noqa: SIM905


def on_machines(function, variables, folder, *args, hosts=None):
    """Run `function(index, *args)` in `folder`, once for each of `variables`, and with no other launcher's.

    Returns the results and the outputs.
    """
    count = len(variables)
    with Ranks(_with_only, count, variables, folder, function, args, hosts=hosts, group=False) as ranks:
        return ranks.results(), [ranks.output(index) for index in range(count)]


def in_process(function, folder, *args, **variables):
    """The result and the output of `function(*args)` in one new process."""
    results, outputs = on_machines(_without_index, [variables], folder, function, args)
    return results[0], outputs[0]


def _without_index(_, function, args):
    return function(*args)


def _with_only(index, variables, folder, function, args):
    for name in _RANK_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update({name: str(value) for name, value in variables[index].items()})
    os.chdir(folder)
    return function(index, *args)


def torchrun(index, arguments_by_node):
    """torchrun's own agent. It forks its workers, which saves each of them the imports."""
    from torch.distributed.run import main

    main(["--start-method=fork", "--monitor-interval=0.1", "--run-path", *map(str, arguments_by_node[index])])


def command(*arguments, cwd, timeout_s=150, python=sys.executable, **variables):
    """Run `python *arguments` to its successful end, and return all that it printed."""
    with subprocess.Popen(
        [python, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=os.setpgrp,  # As for `Ranks`, the session stays the same.
    ) as process:
        try:
            output = process.communicate(timeout=timeout_s)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # torchrun passes this on to its workers' sessions
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output
    return output


def runs_under(folder):
    return sorted(path.parent for path in Path(folder).rglob("run.json"))


def only_report(folder, writer=""):
    """The report of the one run under `folder`, which must lie in its subfolder `writer`."""
    [run] = runs_under(folder)
    assert run.is_relative_to(Path(folder, writer))
    return read_report(run)


def assert_blames(report, rank, place=""):
    [finding] = [f for f in report.findings if f.severity != "info"]
    assert (finding.rule, finding.ranks, finding.phase) == ("straggler", [rank], "forward")
    assert f"Rank {rank} ({place or report.ranks[rank].host})" in finding.message
    assert all(each.steps == report.steps for each in report.ranks)

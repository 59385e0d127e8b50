"""`scaleguard scale` on real commands."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from scaleguard import ScaleGuardError
from scaleguard.cli import app, trial
from scaleguard.live.stalls import stall_of
from scaleguard.records.packet import Status
from tests.support.simulated import Job

TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node={ranks}"
ENDLESS = Path(__file__).with_name("endless.py")
# It ignores SIGTERM, and so does its grandchild, which has left its parent and its session.
STUBBORN = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
open(f"{os.environ['SCALEGUARD_OUTPUT_DIR']}/{os.getpid()}.pid", "w").close()
time.sleep(100)
"""


@contextlib.contextmanager
def started(folder, *words):
    command = [sys.executable, "-m", "scaleguard", "scale", *map(str, words)]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    environ = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=folder, env=environ, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def left_running(folder):
    pids = [int(path.stem) for path in folder.rglob("*.pid")]
    assert pids
    return list(filter(psutil.pid_exists, pids))


def wait_for(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def scale(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # click 8.1 mixes the two streams unless it is told not to.
    runner = CliRunner(**{"mix_stderr": False} if hasattr(CliRunner(), "mix_stderr") else {})
    return lambda *words: runner.invoke(app, ["scale", *map(str, words)], catch_exceptions=False)


@pytest.mark.serial
def test_an_endless_job_with_a_straggler_is_measured_as_by_a_stopwatch(tmp_path):
    options = "--ranks", "1,3,2", "--steps", 25, "--json", "--html", "study.html"
    with started(tmp_path, *options, "--", *TORCHRUN, ENDLESS, "crash=3") as process:
        output, progress = process.communicate(timeout=170)
    study = json.loads(output)
    one, two = ([*map(float, Path(study["folder"], f"{size}.times").read_text().split())] for size in (1, 2))
    stopwatch = (one[-1] - one[4]) / (two[-1] - two[4])
    assert (len(one), len(two), [run["world_size"] for run in study["runs"]]) == (30, 30, [1, 2])
    assert study["runs"][1]["efficiency"] == pytest.approx(stopwatch, abs=0.05) and stopwatch < 0.6
    estimate = json.loads(Path(study["runs"][1]["run_dir"], "report.json").read_text())["efficiency"]
    assert estimate == pytest.approx(stopwatch, abs=0.05)
    assert "rank 1 is slow in forward" in study["runs"][1]["cause"]
    assert [size["ranks"] for size in study["forecast"]["forecasts"]] == [4, 8]
    [failed] = study["failed_sizes"]
    assert failed["ranks"] == 3 and "MemoryError: no room" in failed["reason"] and process.returncode == 1
    assert "[3/3] 2 ranks: step" in progress and not left_running(tmp_path)
    page = (tmp_path / "study.html").read_text()
    assert "no room for the model" in page and "Forecast, with" in page


def test_a_size_that_hangs_is_explained_and_ended(scale, tmp_path):
    with pytest.raises(ScaleGuardError, match=r"On 2 ranks, the job hung\. .*[Rr]ank 1"):
        scale("--ranks", 2, "--timeout", 4, "--", *TORCHRUN, ENDLESS, "hang=2")
    assert not left_running(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_command(tmp_path, number):
    with started(tmp_path, "--ranks", "1,2", "--", sys.executable, "-c", STUBBORN, "{ranks}") as process:
        wait_for(lambda: len(list(tmp_path.rglob("*.pid"))) == 2)
        process.send_signal(number)
        errors = process.communicate(timeout=30)[1]
    if number == signal.SIGKILL:
        wait_for(lambda: not left_running(tmp_path))
    else:
        assert (process.returncode, left_running(tmp_path)) == (130, []) and "Traceback" not in errors


def replaying(tmp_path, then="true", **jobs):
    """A command that leaves a simulated run for each size, where the real one would."""
    for name, job in jobs.items():
        job.write(tmp_path, name)
    return "--", "sh", "-c", f'cp -r of{{ranks}} "$SCALEGUARD_OUTPUT_DIR" && {then}'


def test_the_table_has_each_cause_and_the_forecast_and_a_launcher_that_lingers_is_ended(
    scale, tmp_path, monkeypatch
):
    monkeypatch.setattr(trial, "GRACE_S", 0.1)
    jobs = {"of1": Job(1), "of2": Job(2, comm_ms=20), "of4": Job(4).add("data", 60, ranks=[3])}
    result = scale("--ranks", "1,2,4", *replaying(tmp_path, "sleep 100", **jobs))
    assert result.exit_code == 0
    for part in ("speed-up", "communication takes 20 ms", "rank 3 is slow in data", "16 ranks on 16 hosts"):
        assert part in result.stdout


def test_a_slow_start_that_is_at_work_is_no_hang(scale, tmp_path):
    stall = stall_of({0: Status(idle_s=200)})
    Job(1, steps=0).set(state="running", stalls=(stall,)).write(tmp_path, "starting")
    *shell, script = replaying(tmp_path, of1=Job(1))
    slowly = 'cp -r starting "$SCALEGUARD_OUTPUT_DIR"; echo downloading; sleep 1'
    assert scale("--ranks", 1, *shell, f"{slowly}; {script}").exit_code == 0


def test_one_size_that_works_still_counts(scale, tmp_path):
    jobs = {"of1": Job(1, steps=4), "of2": Job(2, steps=30), "of4": Job(2), "of8": Job(8).set(state="failed")}
    result = scale("--ranks", "1,2,4,8,16", "--json", "--html", "a.html", *replaying(tmp_path, **jobs))
    study = json.loads(result.stdout)
    assert [run["world_size"] for run in study["runs"]] == [2] and "after 25 of 50" in study["notes"][0]
    reasons = "in warm-up", "trained on 2 ranks", "broke off", "status 1: cp"
    assert all(said in size["reason"] for said, size in zip(reasons, study["failed_sizes"], strict=True))
    assert result.exit_code == 1 and study["verdict"].startswith("No scaling was measured")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("--ranks", "1,2"), "needs a command"),
        (("--ranks", "1,2", "--", "true"), "has no {ranks}"),
        (("--ranks", "1,2", "--", "echo", "{ranks}"), "trained nothing"),
        (("--ranks", "1", "--", "no-such-launcher", "{ranks}"), "no such program"),
        (("--ranks", "1", "--", "sh", "-c", "kill -9 $$ # {ranks}"), "signal 9"),
        (("--ranks", "1", "--timeout", "0.3", "--", "sleep", "{ranks}00"), "hung before its first step"),
        (("--ranks", "0,two", "--", "echo", "{ranks}"), "--ranks takes"),
        (("--ranks", "1", "--timeout", "nan", "--", "echo", "{ranks}"), "--timeout"),
    ],
)
def test_a_command_that_cannot_be_measured_is_named(scale, monkeypatch, words, said):
    monkeypatch.setattr(trial, "SHORTEST_START_S", 0)
    with pytest.raises(ScaleGuardError, match=said):
        scale(*words)

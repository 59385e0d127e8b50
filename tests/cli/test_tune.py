"""`scaleguard tune` and `scaleguard run --apply` on real commands."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from scaleguard import ScaleGuardError, read_report
from scaleguard.cli import app
from scaleguard.cli.trial import Trial
from tests.cli.test_scale import wait_for

JOB = str(Path(__file__).parents[1] / "tune" / "job.py")
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"


@contextlib.contextmanager
def started(folder, *words, **variables):
    command = [sys.executable, "-m", "scaleguard", *map(str, words)]
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    environ = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    with subprocess.Popen(command, cwd=folder, env=environ, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(folder, *words, **variables):
    with started(folder, *words, **variables) as process:
        output, errors = process.communicate(timeout=400)
    assert process.returncode == 0, errors
    return output


def running_in(folder):
    found = psutil.process_iter(["cwd"])
    return [process for process in found if process.info["cwd"] == str(folder)]


@pytest.mark.long
@pytest.mark.timeout(420)
def test_a_starved_job_is_tuned_and_the_saved_file_feeds_it(tmp_path):
    (tmp_path / "checkpoint.txt").write_text("mine")
    command = "--", sys.executable, JOB, "slow-data", "augments"
    options = "--steps", 30, "--json", "--save", "tuned.toml", "--html", "tuned.html"
    result = json.loads(finished(tmp_path, "tune", *options, *command))
    assert result["confirmed"] and 1 < result["speedup_low"] < result["speedup"] < result["speedup_high"]
    assert (
        result["trials"][0]["kept"]
        and "the same loss. Only the random draws" in result["trials"][0]["reason"]
    )
    file, line = result["edits"][0]["place"].rsplit(":", 1)
    assert "= DataLoader(" in (tmp_path / file).read_text().splitlines()[int(line) - 1]
    assert (tmp_path / "checkpoint.txt").read_text() == "mine" and not running_in(tmp_path)
    assert "num_workers" in (tmp_path / "tuned.html").read_text() and not list(tmp_path.rglob(".notes*"))
    finished(
        tmp_path,
        "run",
        "--apply",
        "tuned.toml",
        *command,
        SCALEGUARD_STOP_AFTER="31",
        SCALEGUARD_OUTPUT_DIR="real",
    )
    report = read_report(tmp_path / "real")
    assert report.applied["num_workers"] == str(result["settings"]["num_workers"])
    assert report.ranks[0].phases_ms["data"] < 30, "without workers, each batch sleeps for 30 ms"


@pytest.mark.serial
def test_a_straggler_is_named_and_costs_no_trial(tmp_path):
    output = finished(tmp_path, "tune", "--steps", 60, "--", *TORCHRUN, JOB, "straggler")
    assert "straggler on rank 1" in output and "late_on_rank_one" in output and "1 run of 59 steps" in output


def test_ctrl_c_after_a_crashed_trial_reports_that_and_leaves_nothing(tmp_path):
    (tmp_path / "tuned.toml").write_text("threads = 3")
    command = sys.executable, JOB, "slow-data", "crashes-in-workers"
    with started(
        tmp_path, "tune", "--steps", 20, "--json", "--save", "tuned.toml", "--", *command
    ) as process:
        wait_for(lambda: any(tmp_path.glob("scaleguard_logs/tune-*/3.log")), timeout_s=120)
        process.send_signal(signal.SIGINT)
        result = json.loads(process.communicate(timeout=60)[0])
    assert process.returncode == 130 and result["interrupted"] and not running_in(tmp_path)
    assert "It breaks the job" in result["trials"][0]["reason"] and not result["settings"]
    assert (tmp_path / "tuned.toml").read_text() == "threads = 3" and not (
        tmp_path / "checkpoint.txt"
    ).exists()


@pytest.mark.untimed
def test_a_run_records_what_was_applied_and_nothing_is_without_the_flag(tmp_path):
    (tmp_path / "tuned.toml").write_text("anomaly_detection = false\nnum_workers = 1\nbucket_cap_mb = 5")
    command, short = ("--", sys.executable, JOB, "anomaly"), {"SCALEGUARD_STOP_AFTER": "5"}
    finished(tmp_path, "run", "--apply", "tuned.toml", *command, **short)
    report = read_report(tmp_path / "scaleguard_logs")
    assert report.applied == {"anomaly_detection": "false", "num_workers": "1"}
    assert any("nothing to change for bucket_cap_mb=5" in note for note in report.notes)
    assert "debug-mode" not in [finding.rule for finding in report.findings]
    finished(
        tmp_path, "run", *command, SCALEGUARD_APPLIED='{"settings": {"anomaly_detection": false}}', **short
    )
    report = read_report(tmp_path / "scaleguard_logs")
    assert not report.applied and "debug-mode" in [finding.rule for finding in report.findings]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["tune"], "needs a command"),
        (["tune", "--", "train.py"], "Try: python train.py"),
        (["tune", "--budget", "10", "--", "true"], "with its unit"),
        (["tune", "--budget", "0m", "--", "true"], "more than nothing"),
        (["tune", "--also", "amp", "--", "true"], "mixed_precision"),
        (["tune", "--save", "train.py", "--", "true", "train.py"], "named twice"),
        (["tune", "--save", "notes.txt", "--", "true"], "is no file of settings"),
        (["tune", "--", "false"], "could not be measured: the command ended with status 1"),
        (["tune", "--budget", "0.5 sec", "--", "sleep", "60"], "ended during the first run"),
        (["run", "--apply", "missing.toml", "--", "true"], "cannot read missing.toml"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, monkeypatch, words, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("My notes")
    with pytest.raises(ScaleGuardError, match=said):
        CliRunner().invoke(app, words, catch_exceptions=False)


def test_ctrl_c_just_as_a_trial_starts_leaves_nothing(tmp_path, monkeypatch):
    keepers = []

    def interrupted(*args, start=subprocess.Popen, **kwargs):
        keepers.append(start(*args, **kwargs))
        signal.raise_signal(signal.SIGINT)
        return keepers[-1]

    monkeypatch.setattr(subprocess, "Popen", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Trial(tmp_path / "1.log", 10, 60).run(["sleep", "30"], os.environ, print)
    finally:
        signal.signal(signal.SIGINT, before)
    assert keepers[0].returncode is not None

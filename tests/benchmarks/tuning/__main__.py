"""Tunes each job, and then times it by its own stopwatch: unchanged, with `--apply`, and fixed by hand."""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT, JOBS = Path(__file__).parents[3], Path(__file__).with_name("jobs")
FIELD, DOCTOR = ROOT / ".venv-field/bin/python", ROOT / ".venv-train-doctor/bin/train-doctor"


@dataclass(frozen=True)
class Case:
    ranks: int
    by_hand: list[dict]  # Each of these fixes is timed, and the best one counts.
    updates: tuple[int, int]  # The stopwatch leaves out the first so many, and then times so many.
    python: str = sys.executable
    options: tuple[str, ...] = ()


NO_RECOMPUTING = {"gradient_checkpointing": False, "optim": "adamw_torch_fused"}
CASES = {
    "language": Case(1, [NO_RECOMPUTING], (6, 60), str(FIELD), ("--also", "all")),
    "photos": Case(1, [{"num_workers": 1}, {"num_workers": 2}, {"threads": 2}], (10, 80), str(FIELD)),
    "volumes": Case(2, [{"threads": 1}], (10, 40), str(FIELD)),
    "molecules": Case(2, [{"detect_anomaly": False, "find_unused_parameters": False}], (10, 120), str(FIELD)),
    "storage": Case(1, [{"num_workers": 4}, {"num_workers": 8}, {"num_workers": 16}], (40, 100)),
    "epochs": Case(1, [{"persistent_workers": True}], (15, 60)),
    "garbage": Case(2, [{"gc": "freeze"}, {"gc": "disable"}], (10, 100)),
    "accumulation": Case(2, [{"no_sync": True}, {"no_sync": True, "gradient_as_bucket_view": True}], (2, 16)),
}


def command_of(name, case):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={case.ranks}"]
    return [case.python, *launcher * (case.ranks > 1), str(JOBS / f"{name}.py")]


def output_of(words, folder, **variables):
    environ = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    return subprocess.run(words, cwd=folder, env=environ, capture_output=True, text=True, timeout=1200)


def tuned(name, case, folder):
    words = [case.python, "-m", "scaleguard", "tune", "--json", "--save", "tuned.toml", *case.options]
    began, done = time.monotonic(), output_of([*words, "--", *command_of(name, case)], folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), time.monotonic() - began


def by_the_doctor(name, case, folder):
    """Its fix as one by hand, and its seconds."""
    began, done = (
        time.monotonic(),
        output_of([DOCTOR, "fix", "--no-card", "--", *command_of(name, case)], folder),
    )
    assert "proven" in done.stdout, done.stdout + done.stderr
    workers = re.search(r"proven changes?: .*num_workers=(\d+)", done.stdout)
    return {"num_workers": int(workers[1])} if workers else {}, time.monotonic() - began


def update_s(name, case, folder, fix, options=()):
    (result := Path(folder, "seconds")).unlink(missing_ok=True)
    words = [case.python, "-m", "scaleguard", "run", *options, "--", *command_of(name, case)]
    done = output_of(
        words, folder, TUNING_FIX=json.dumps(fix), TUNING_STOPWATCH=json.dumps([*case.updates, str(result)])
    )
    assert result.exists(), done.stderr
    return float(result.read_text())


def measure(name, case, rounds, folder):
    result, tune_s = tuned(name, case, folder)
    print(f"{name}: {result['verdict']} {result['runs']} runs, {tune_s:.0f} s")
    for trial in result["trials"]:
        speedup = trial["speedup"] or math.nan
        print(f"  {trial['change']}: {speedup:.2f}, {trial['pairs']} pairs. {trial['reason']}")
    print("  write:", "; ".join(f"{Path(edit['place']).name} {edit['text']}" for edit in result["edits"]))
    doctors, doctor_s = by_the_doctor(name, case, folder) if case.ranks == 1 else (None, None)
    sides = {json.dumps(fix): (fix, ()) for fix in ({}, *case.by_hand, doctors or {})}
    sides["--apply"] = {}, ("--apply", "tuned.toml")
    seconds = {side: [] for side in sides}
    for number in range(rounds):
        for side in list(sides)[:: -1 if number % 2 else 1]:
            seconds[side].append(update_s(name, case, folder, *sides[side]))
    speedups = {
        side: statistics.geometric_mean(seconds["{}"]) / statistics.geometric_mean(own)
        for side, own in seconds.items()
    }
    for side, own in seconds.items():
        print(f"  {speedups[side]:.2f} {side}: {' '.join(f'{1000 * one:.1f}' for one in own)} ms")
    best, applied = max(speedups[json.dumps(fix)] for fix in case.by_hand), speedups["--apply"]
    is_within = result["speedup_low"] <= applied <= result["speedup_high"]
    print(
        f"  claimed {result['speedup']:.2f}, fresh {applied:.2f} ({'within' if is_within else 'outside'} the "
        f"interval), by hand {best:.2f}: {(1 - 1 / applied) / (1 - 1 / best):.0%} of the time that saves"
    )
    if doctors is not None:
        print(
            f"  train-doctor: {doctors or 'nothing'}, {speedups[json.dumps(doctors)]:.2f}, {doctor_s:.0f} s"
        )


def nothing_to_gain(tries, folder):
    results = [tuned("sound", Case(1, [], (0, 0), options=("--steps", "8")), folder)[0] for _ in range(tries)]
    tried, kept = (sum(bool(result[key]) for result in results) for key in ("trials", "settings"))
    print(f"sound: of {tries} tries, {tried} made a trial and {kept} kept a change")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*CASES, "sound"], help=f"of {', '.join(CASES)} and sound")
    parser.add_argument("--rounds", type=int, default=3, help="how often the stopwatch times each side")
    parser.add_argument("--tries", type=int, default=20, help="on the job with nothing to gain")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in options.jobs:
        with tempfile.TemporaryDirectory() as folder:
            if name == "sound":
                nothing_to_gain(options.tries, folder)
            else:
                measure(name, CASES[name], options.rounds, folder)


main()

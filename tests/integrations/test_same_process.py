"""A script that depends on the state of its process behaves the same with ScaleGuard on."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from scaleguard import Sink
from tests.launchers.launching import command, in_process, runs_under
from tests.support.automatic import switch_on
from tests.support.ranks import Ranks
from tests.support.tiny import LOOPS, fit, ones

pytestmark = pytest.mark.untimed

WAYS = (*LOOPS, "transformers", "found")
AT_STEP = 8


class LooksAtItsThread(Sink):
    """Log handlers and trackers do this, and `threading` would then list the thread."""

    def write(self, update):
        assert threading.current_thread().name.startswith("scaleguard")


def train(way, guarded, action):
    """Train in the working folder, and run `action` after one step in the middle."""
    steps = iter(range(99))

    def after_step(*_, **__):
        time.sleep(0.03)
        if next(steps) == AT_STEP:
            action()

    os.environ["SCALEGUARD"] = str(int(guarded))
    if way == "transformers":
        from transformers import TrainerCallback

        from tests.integrations.transformers.test_callback import make_trainer

        callback = type("Acts", (TrainerCallback,), {"on_step_end": after_step})()
        make_trainer(Path(), {"sinks": [LooksAtItsThread()]}, [callback], max_steps=12)[0].train()
    elif way == "found":
        if guarded:
            switch_on("runs", summary=0)
        fit("plain", DataLoader(torch.ones(48, 8), 4), after_step=after_step)
    else:
        fit(way, ones(12), "runs", after_step=after_step, sinks=[LooksAtItsThread()])


def process_state(way, guarded):
    def look():
        trainers_own = signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
        caught = int(Path("/proc/self/status").read_text().partition("SigCgt:")[2].split()[0], 16)
        caught &= 2**31 - 1  # glibc takes the next two for itself once there is a thread.
        functions = sys.exit, os.fork, dist.destroy_process_group, torch.Tensor.backward
        seen.append(
            {
                "handlers": (trainers_own, caught),
                "wake-up descriptor": signal.set_wakeup_fd(-1),
                "mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
                "threads": sorted(type(thread).__name__ for thread in threading.enumerate()),
                "built in": [type(function).__name__ for function in functions[:2]],
                "pickled": [pickle.loads(pickle.dumps(function)) is function for function in functions],
            }
        )

    seen = []
    train(way, guarded, look)
    look()
    return seen


@pytest.mark.parametrize("way", WAYS)
def test_signals_threads_and_builtins_are_the_same_during_and_after_training(way, tmp_path):
    (off, _), (on, output) = (in_process(process_state, tmp_path, way, guarded) for guarded in (False, True))
    assert on == off and len(on) == 2 and len(runs_under(tmp_path)) == 1
    assert "Training is not affected" not in output


def send(number=signal.SIGTERM):
    os.kill(os.getpid(), number)
    time.sleep(0.2)  # Any thread that can take the signal does so meanwhile.


def chains():
    def save_and_pass_on(*given):
        print("saved", flush=True)
        if callable(earlier):
            earlier(*given)
        else:
            signal.signal(signal.SIGTERM, earlier)
            signal.raise_signal(signal.SIGTERM)

    earlier = signal.signal(signal.SIGTERM, save_and_pass_on)
    send()


def saves_with_signals_blocked():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
    send(signal.SIGUSR1)
    send()
    if signal.sigtimedwait([signal.SIGUSR1], 0):
        print("saved", flush=True)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def signalled(rank, way, action):
    import tqdm

    tqdm.tqdm.monitor_interval = 0  # Its thread would take a blocked signal, with or without ScaleGuard.
    try:
        train(way, True, action)
    except SystemExit:
        os._exit(143)


@pytest.mark.parametrize("action", [chains, saves_with_signals_blocked])
@pytest.mark.parametrize("way", WAYS)
def test_a_job_saves_on_sigterm_and_then_ends(way, action):
    with Ranks(signalled, 1, way, action) as ranks:
        ranks.processes[0].join(60)
        assert "saved" in ranks.output(0)
        assert ranks.processes[0].exitcode == (143 if way == "lightning" else -signal.SIGTERM)


def joins_threads_and_runs_event_loops():
    import trio

    train("found", True, lambda: None)
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()
    warnings.simplefilter("error")
    return trio.run(trio.sleep, 0), asyncio.run(asyncio.sleep(0))


def test_a_script_can_join_all_threads_and_use_trio_while_its_run_is_open(tmp_path):
    assert in_process(joins_threads_and_runs_event_loops, tmp_path)[0] == (None, None)


def test_the_git_tree_stays_clean_before_and_after_training(tmp_path):
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    in_process(train, tmp_path, "found", True, int)
    status = "sh", "-c", "ls -A; git status --porcelain --untracked-files=all"
    output = command("-m", "scaleguard", "run", "--", *status, cwd=tmp_path, SLURM_JOB_ID=1)
    assert runs_under(tmp_path) and ".scaleguard-untrained" in output and "??" not in output

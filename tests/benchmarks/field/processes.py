"""Starts the ranks of a trial: as a command of their own, or forked from one that has done the imports."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from tests.benchmarks.field.libraries import LIBRARIES

# Each rank has one core, and the same order of sets in every run.
VARIABLES = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


def _command(library, guarded):
    guard = [sys.executable, "-m", "scaleguard", "run", "--"] * guarded
    return [*guard, sys.executable, str(Path(__file__).with_name("observer.py")), library]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def _killed_at_the_end(pid):
    try:
        yield psutil.Process(pid)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)


@contextlib.contextmanager
def fresh(trial, request):
    with (
        open(request["output"], "a") as output,
        subprocess.Popen(
            [
                "taskset",
                "-c",
                str(request["core"]),
                *_command(trial.library, trial.guarded),
                *request["arguments"],
            ],
            cwd=request["folder"],
            env=os.environ | VARIABLES | request["variables"],
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as child,
        _killed_at_the_end(child.pid) as process,
    ):
        yield process


class Forks(contextlib.ExitStack):
    """One library, imported once with `scaleguard run` and once without. The first use starts both."""

    def __init__(self, library, folder):
        super().__init__()
        self._library, self._folder, self._servers, self._lock = library, folder, [], threading.Lock()

    def _start(self):
        # The test hosts have no route to the model hub, so the ranks use what is fetched here.
        if model := LIBRARIES[self._library].hub_model:
            fetch = f"import transformers; transformers.pipeline(model={model!r}, task='text-generation')"
            subprocess.run([sys.executable, "-c", fetch], check=True)
        for guarded in (False, True):
            server = subprocess.Popen(
                _command(self._library, guarded),
                cwd=self._folder,
                env=os.environ | VARIABLES | {"HF_HUB_OFFLINE": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            self._servers.append(self.enter_context(server))
            self.callback(server.kill)
        for server in self._servers:
            if "ready\n" not in server.stdout:
                sys.exit(f"{self._library} cannot be imported.")

    def __call__(self, trial, request):
        with self._lock:
            if not self._servers:
                self._start()
            server = self._servers[trial.guarded]
            print(json.dumps(request), file=server.stdin, flush=True)
            return _killed_at_the_end(int(server.stdout.readline()))

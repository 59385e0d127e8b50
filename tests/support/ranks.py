"""Runs a function on several real processes, with a timeout, and leaves nothing running.

The processes fork from a server that has imported torch and the trainers once, so a job starts in a moment.
"""

import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


@dataclass
class Said:
    """One record of ScaleGuard's logger."""

    at: float  # time.time()
    level: int
    text: str


class Ranks:
    """Running processes. `function(rank, *args)` runs in each, in a gloo group unless `group` is False."""

    def __init__(self, function, world_size, *args, hosts=None, env=None, group=True):
        self._temporary = tempfile.TemporaryDirectory()
        self._folder = Path(self._temporary.name)
        port = free_port()
        self.processes = []
        for rank in range(world_size):
            per_host = world_size // len(hosts) if hosts else world_size
            variables = {
                "MASTER_ADDR": hosts[0].address if hosts else "127.0.0.1",
                "MASTER_PORT": port,
                "WORLD_SIZE": world_size,
                "RANK": rank,
                "LOCAL_WORLD_SIZE": per_host,
                "LOCAL_RANK": rank % per_host,
                "NODE_RANK": rank // per_host,
            }
            variables = variables if world_size > 1 else {}
            variables |= (env(rank) if callable(env) else env) or {}
            host = hosts[rank // per_host] if hosts else None
            setup = self._folder, rank, variables, host, group and world_size > 1
            self.processes.append(_context.Process(target=_main, args=(*setup, function, args)))
            self.processes[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            for kill in (os.killpg, os.kill) if process.is_alive() else (os.killpg,):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(process.pid, signal.SIGKILL)
            process.join()
        self._temporary.cleanup()

    def output(self, rank):
        path = self._folder / f"{rank}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def said(self, rank):
        return [pickle.loads(path.read_bytes()) for path in sorted(self._folder.glob(f"{rank}.log.*.said"))]

    def wait_for(self, condition, timeout_s=30):
        """Poll until `condition()` gives something, and return that."""
        deadline = time.monotonic() + timeout_s
        while not (result := condition()):
            crashed = any(process.exitcode == 1 for process in self.processes)
            assert not crashed or condition(), f"a rank raised\n{self._outputs()}"
            assert time.monotonic() < deadline, f"nothing after {timeout_s} s\n{self._outputs()}"
            time.sleep(0.02)
        return result

    def results(self, timeout_s=90):
        codes = lambda: [process.exitcode for process in self.processes]  # noqa: E731
        self.wait_for(lambda: None not in codes() or any(codes()), timeout_s)
        assert not any(codes()), f"exit codes {codes()}\n{self._outputs()}"
        return [
            pickle.loads((self._folder / f"{rank}.result").read_bytes())
            for rank in range(len(self.processes))
        ]

    def _outputs(self):
        return "\n".join(
            f"--- rank {rank}\n{self.output(rank)[-6000:]}" for rank in range(len(self.processes))
        )


def run_ranks(function, world_size, *args, **options):
    with Ranks(function, world_size, *args, **options) as ranks:
        return ranks.results()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class _Keeper(logging.Handler):
    """Each record gets a file of its own, since some tests limit the size of every file."""

    def __init__(self, path):
        super().__init__(logging.INFO)
        self._path = path

    def emit(self, record):
        print(record.getMessage(), file=sys.stderr)
        path = Path(f"{self._path}.{time.monotonic_ns():020}")
        path.write_bytes(pickle.dumps(Said(time.time(), record.levelno, record.getMessage())))
        path.rename(f"{path}.said")


def _main(folder, rank, variables, host, group, function, args):
    import torch
    import torch.distributed as dist

    os.setpgrp()  # In a session of its own, a rank's priority would not count against other tests.
    os.chdir(folder)
    output = os.open(folder / f"{rank}.out", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    multiprocessing.set_start_method("fork", force=True)
    os.environ.update({name: str(value) for name, value in variables.items()})
    warnings.simplefilter("ignore")
    logging.getLogger("scaleguard").addHandler(_Keeper(folder / f"{rank}.log"))
    logging.getLogger("scaleguard").setLevel(logging.INFO)
    torch.set_num_threads(1)
    try:
        if host:
            host.enter()
        if group:
            dist.init_process_group("gloo")
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(rank, *args)))
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)

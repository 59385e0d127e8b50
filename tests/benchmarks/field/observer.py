"""Runs one rank of a job unchanged, with a stopwatch, a count of samples and a planted fault around it.

    python observer.py LIBRARY [RESULT_FILE FAULT AMOUNT]

It uses nothing of ScaleGuard. The result file is JSON. Given only the library, it imports that once, and then
forks a rank for each line of standard input, since the imports take longer than most jobs.
"""

import ctypes
import functools
import hashlib
import importlib
import json
import os
import runpy
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import torch
from libraries import LIBRARIES
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data._utils.fetch import _MapDatasetFetcher

HANGS_AT_STEP = 12
kept = []


def rebuild_index(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        for number in range(2000):
            number * number


def read_remote_file(seconds):
    time.sleep(seconds)


def keep_outputs(size):
    kept.append(torch.ones(int(size), dtype=torch.uint8))


def wait_for_lock(_):
    threading.Event().wait()


def wait_for_device(seconds):
    time.sleep(seconds)


IN_STEP = {"function": rebuild_index, "leak": keep_outputs, "hang": wait_for_lock, "paced": wait_for_device}


class Observer:
    def __init__(self, library, fault, amount):
        self.library, self.fault, self.amount = library, fault, amount
        self.model, self.process = None, psutil.Process()
        self.planted_s, self.loading_s, self.index = 0.0, 0.0, None
        self.ended = None  # when the latest update, validation batch or checkpoint did
        # For each step: when it began, its samples, the seconds planted before it, the memory held, the
        # first index that was last fetched, the seconds spent fetching before it, and its thread's time on
        # a core.
        self.steps = []

    def plant(self, function):
        began = time.perf_counter()
        function(self.amount)
        self.planted_s += time.perf_counter() - began

    def step_begins(self, model, args, kwargs):
        self.model = model
        memory = self.process.memory_info()
        samples = self.library.samples(*args, **kwargs)
        held = memory.rss - memory.shared
        now, cpu_s = time.perf_counter(), time.thread_time()
        self.steps.append((now, samples, self.planted_s, held, self.index, self.loading_s, cpu_s))
        if self.fault in IN_STEP and (self.fault != "hang" or len(self.steps) == HANGS_AT_STEP):
            self.plant(IN_STEP[self.fault])

    def watch(self, owner, name):
        method = getattr(owner, name)

        @functools.wraps(method)
        def watched(model, *args, **kwargs):
            if model.training and torch.is_grad_enabled():
                self.step_begins(model, args, kwargs)
            return method(model, *args, **kwargs)

        setattr(owner, name, self.clocked(watched))

    def note_end(self, *_):
        self.ended = time.perf_counter()

    def clocked(self, function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            result = function(*args, **kwargs)
            self.note_end()
            return result

        return call

    def install(self):
        kind, name = self.library.method.split(".")
        owner = getattr(importlib.import_module(self.library.module), kind)
        if self.library.is_subclassed:  # The script's own class does not exist yet.
            owner.__init_subclass__ = classmethod(lambda subclass: self.watch(subclass, name))
        else:
            self.watch(owner, name)
        if name == "training_step" and not self.library.is_subclassed:
            owner.validation_step = self.clocked(owner.validation_step)
        torch.save = self.clocked(torch.save)
        register_optimizer_step_post_hook(self.note_end)
        fetch = _MapDatasetFetcher.fetch

        def watched_fetch(fetcher, indices):
            self.index = int(indices[0])
            if self.fault == "loader":
                self.plant(read_remote_file)
            began = time.perf_counter()
            batch = fetch(fetcher, indices)
            self.loading_s += time.perf_counter() - began
            return batch

        _MapDatasetFetcher.fetch = watched_fetch

    def result(self):
        weights = hashlib.sha256()
        for parameter in self.model.parameters():
            weights.update(parameter.detach().contiguous().numpy())
        gradient_bytes = sum(4 * p.numel() for p in self.model.parameters() if p.requires_grad)
        return {
            "steps": self.steps,
            "ended": self.ended,
            "launched": time.perf_counter() - (time.time() - self.process.create_time()),
            "weights": weights.hexdigest(),
            "gradient_bytes": gradient_bytes,
        }


def serve(library):
    """Fork a process for each request and print its id. Only those processes return, with their arguments."""
    for module in (library.module, "torch._dynamo", *library.more_modules):
        importlib.import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    for line in sys.stdin:
        if pid := os.fork():
            print(pid, flush=True)
            continue
        request = json.loads(line)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        os.sched_setaffinity(0, [request["core"]])
        os.chdir(request["folder"])
        os.environ.update(request["variables"])
        output = os.open(request["output"], os.O_WRONLY | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        for namespace in request["namespaces"]:
            if ctypes.CDLL(None).setns(os.open(namespace, os.O_RDONLY), 0):
                sys.exit(f"cannot enter {namespace}")
        return request["arguments"]
    os._exit(0)


def main(name, *arguments):
    result_file, fault, amount = arguments or serve(LIBRARIES[name])
    observer = Observer(LIBRARIES[name], fault, float(amount))
    observer.install()
    script = Path(__file__).with_name("jobs") / observer.library.script
    sys.path[0], sys.argv = str(script.parent), [str(script)]
    runpy.run_path(str(script), run_name="__main__")
    Path(result_file).write_text(json.dumps(observer.result()))


if __name__ == "__main__":
    main(*sys.argv[1:])

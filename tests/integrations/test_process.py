"""Signals, exits, forks and threads. `make stress` repeats each of these 50 times."""

import dis
import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from scaleguard import Sink
from scaleguard.background.threads import running
from tests.support.jobs import Job, run_job
from tests.support.leftovers import leftovers
from tests.support.ranks import Ranks
from tests.support.tiny import LOOPS, QUIET, Net, fit, ones
from tests.support.trainers import build

TIMES = int(os.environ.get("STRESS_TIMES", 3))
every_loop = pytest.mark.parametrize("kind", LOOPS)
pytestmark = [pytest.mark.untimed, pytest.mark.timeout(180 + 20 * TIMES)]


class Preempted(Exception):
    pass


def preempt(number, frame):
    raise Preempted


def preempt_once(*_):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    raise Preempted


def comes_through(kind, output_dir, handler, **options):
    """Whether the handler's exception ends the training. Lightning turns a Ctrl-C into an exit."""
    gc.collect()  # An earlier trainer's own `__del__` would drop the signal, with or without ScaleGuard.
    swallows_ctrl_c = kind == "lightning" and sys.modules["lightning"].__version__.startswith(
        ("2.2.", "2.3.")
    )
    signal.signal(signal.SIGALRM, preempt if swallows_ctrl_c else handler)
    try:
        fit(kind, output_dir=output_dir, **options)
    except (Preempted, KeyboardInterrupt, SystemExit):
        return True
    return False


def interrupted_while_collecting(rank, kind, output_dir):
    def collect(batch):
        # Collecting takes far longer than the timer, so the signal is there when our callback is called.
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        gc.collect()
        return batch

    heap = [[number] for number in range(400_000)]
    handlers = [signal.default_int_handler, preempt] * TIMES
    return [comes_through(kind, output_dir, one, data=ones(1), inputs=collect) for one in handlers], len(heap)


@every_loop
def test_a_signal_during_a_collection_is_not_lost(kind, tmp_path):
    with Ranks(interrupted_while_collecting, 1, kind, tmp_path) as ranks:
        assert ranks.results(60 + 10 * TIMES)[0][0] == [True] * 2 * TIMES


def interrupted_at_each_line(rank, kind, output_dir):
    """Sends a signal as the training thread reaches one line of ours, for lines all over a run."""
    root, outcomes = str(Path(sys.modules["scaleguard"].__file__).parents[1]), []

    def attempt(target, handler):
        lines, sent = itertools.count(), []

        def trace(frame, event, _):
            name = frame.f_code.co_filename
            if not name.startswith((f"{root}/scaleguard/", f"{root}/integrations/")):
                return None
            # Python runs no handler at a bare `try:`, which is an instruction that does nothing.
            idle = frame.f_code.co_code[frame.f_lasti] == dis.opmap["NOP"]
            if event == "line" and next(lines) == target and not frame.f_code.co_flags & 0x20 and not idle:
                sent.append(f"{name}:{frame.f_lineno}")
                sys.settrace(None)
                signal.raise_signal(signal.SIGALRM)
            return trace

        def start_tracing(batch):
            if not next(lines):
                sys.settrace(trace)
            return batch

        came = comes_through(kind, output_dir, handler, data=ones(4), inputs=start_tracing)
        sys.settrace(None)
        return sent, came, next(lines)

    total = attempt(-1, preempt)[2]
    for at in range(1, total, max(total // (8 * TIMES), 1)):
        sent, came, _ = attempt(at, (preempt, preempt_once, signal.default_int_handler)[len(outcomes) % 3])
        time.sleep(0.1 * bool(running))
        outcomes.append((sent, came == bool(sent), torch.autograd.backward.__code__.co_filename))
    return [one for one in outcomes if not one[1] or "torch" not in one[2]], len(outcomes), total


@every_loop
def test_a_signal_in_any_line_of_ours_comes_through_and_leaves_no_wrapper(kind, tmp_path):
    with Ranks(interrupted_at_each_line, 1, kind, tmp_path) as ranks:
        [(wrong, tries, lines)] = ranks.results(60 + 10 * TIMES)
    assert wrong == [] and tries >= 8 * TIMES - 1 and lines > 500


EXITS = """
import datetime, gc, os, sys, time
import torch.distributed as dist
from scaleguard import Sink
from tests.support.tiny import fit, ones

class InTorch(Sink):
    def write(self, update):
        store = dist.HashStore()
        while True:
            try:
                store.wait(["nothing"], datetime.timedelta(seconds=0.02))
            except Exception:
                pass

fit("plain", ones(), sys.argv[1])
gc.freeze()
codes, left = [], int(sys.argv[2])
while left:
    children = []
    for _ in range(min(left, 10)):
        if not (child := os.fork()):
            fit("plain", ones(), sys.argv[1], sinks=[InTorch()])
            sys.exit(0)
        children.append(child)
    codes += [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    left -= len(children)
print(codes)
"""


def test_a_thread_of_ours_inside_torch_does_not_abort_the_exit(tmp_path):
    command = [sys.executable, "-c", EXITS, tmp_path, str(TIMES)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120 + 10 * TIMES, cwd=Path(__file__).parents[2]
    )
    assert done.stdout.strip() == str([0] * TIMES), done.stderr


def what_outlives_the_run(rank, job, output_dir):
    gc.disable()
    group = dist.new_group()
    before = sys.getrefcount(group)
    training = build(job, rank, output_dir)
    training.network.register_forward_pre_hook(lambda *_: dist.all_reduce(torch.zeros(1), group=group))
    training.run()
    net = Net()
    fit("plain", ones(), output_dir, net=net)
    model, net = weakref.ref(net), None
    return sys.getrefcount(group) - before, model()


def test_no_process_group_or_model_is_held_after_the_run(tmp_path):
    """A gloo group that outlives `destroy_process_group` can abort the process as it ends."""
    assert run_job(Job("plain", steps=4), tmp_path, what_outlives_the_run).ranks == [(0, None)] * 2


LOCK = threading.Lock()


class HoldsALock(Sink):
    def write(self, update):
        with LOCK:
            time.sleep(0.3)


def fork_while_a_lock_is_held(rank, kind, output_dir):
    def fork(_):
        if len(codes) < TIMES and LOCK.locked():
            if not (child := os.fork()):
                os._exit(
                    int(
                        not LOCK.acquire(blocking=False)
                        or "torch" not in torch.autograd.backward.__code__.co_filename
                    )
                )
            codes.append(os.waitpid(child, 0)[1])
        time.sleep(0.01)

    codes = []
    while len(codes) < TIMES:
        fit(kind, ones(30), output_dir, after_step=fork, sinks=[HoldsALock()])
    return codes


@every_loop
def test_a_forked_child_inherits_no_lock_and_no_wrapper(kind, tmp_path):
    with Ranks(fork_while_a_lock_is_held, 1, kind, tmp_path) as ranks:
        assert ranks.results(60 + 10 * TIMES) == [[0] * TIMES]


def in_threads(rank, kind, output_dir):
    def train(steps):
        start.wait()
        report = fit(kind, ones(steps), output_dir, after_step=lambda _: time.sleep(0.002))[1].report
        return report and (report.steps == steps and report.work.accumulation == 1)

    def one_at_a_time(source):
        with LOCK:
            return request(source)

    # Lightning patches DataLoader while it asks for one, and that by itself fails in threads.
    from lightning.pytorch.loops import fit_loop

    request, fit_loop._request_dataloader = fit_loop._request_dataloader, one_at_a_time
    sys.setswitchinterval(1e-5)
    start, outcomes = threading.Barrier(3), []
    with ThreadPoolExecutor(3) as pool:
        for _ in range(TIMES):
            outcomes.append(list(pool.map(train, (20, 30, 40))))
    return outcomes, leftovers()


@every_loop
def test_trainers_in_threads_neither_raise_nor_mix_their_records(kind, tmp_path):
    with Ranks(in_threads, 1, kind, tmp_path) as ranks:
        [(outcomes, left)] = ranks.results(60 + 10 * TIMES)
        assert "one trainer at a time" in ranks.output(0)
    assert all(True in one and False not in one for one in outcomes) and left == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("inner", LOOPS)
@every_loop
def test_a_trainer_inside_a_run_is_no_part_of_its_steps(kind, inner, tmp_path):
    def train_another(_):
        if next(steps) == 7:
            assert fit(inner, ones(20), tmp_path / "inner")[1].report is None

    steps = itertools.count()
    report = fit(kind, ones(10), tmp_path, after_step=train_another)[1].report
    assert report.steps == 10 and not (tmp_path / "inner").exists() and leftovers() == []


@pytest.mark.filterwarnings("ignore")
def test_the_learning_rate_finder_inside_a_fit(tmp_path):
    import lightning.pytorch as pl

    from scaleguard.integrations.lightning import ScaleGuardCallback

    class Module(Net, pl.LightningModule):
        lr, steps = 0.001, 0

        def training_step(self, batch):
            self.steps += 1
            time.sleep(0.01)
            return self(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    class EachEpoch(pl.callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    class Counts(pl.Callback):
        steps = 0

        def on_train_batch_start(self, *_):
            self.steps += 1

    guard, counts = ScaleGuardCallback(output_dir=tmp_path, sinks=[], summary=False), Counts()
    callbacks = [guard, counts, EachEpoch(num_training_steps=25, early_stop_threshold=None)]
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=3, callbacks=callbacks, default_root_dir=tmp_path, **QUIET
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.ones(40, 8), 4))
    phases = guard.report.ranks[0].phases_ms
    assert guard.report.steps == counts.steps >= 20 and leftovers() == []
    # The trainer's max_epochs ends the search before it has taken all the steps that it was asked for.
    searched = module.steps - counts.steps
    assert searched >= 10 and phases["callbacks"] * (counts.steps - 5) >= searched * 10

"""Plain loops as people write them, whose steps and validation have to be found."""

import gc
import itertools
import multiprocessing
import os
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import scaleguard
from scaleguard import read_report
from scaleguard.autostart.environment import switched_on
from tests.launchers.launching import ROOT, in_process, runs_under
from tests.support.automatic import switch_on
from tests.support.brief import make_steps_brief

pytestmark = pytest.mark.untimed

STEPS, BATCH, VALIDATION_S = 8, 4, 0.05


class Script:
    def __init__(self):
        self.model = torch.nn.Linear(2, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.loader, self.held_out = self.new_loader(), DataLoader(torch.randn(14, 2), 7)

    def new_loader(self, **options):
        return DataLoader(torch.randn(STEPS * BATCH, 2), BATCH, **options)

    def step(self, batch):
        self.optimizer.zero_grad()
        self.model(batch).sum().backward()
        self.optimizer.step()

    def epoch(self, loader=None):
        for batch in self.loader if loader is None else loader:
            self.step(batch)

    def look_at(self, batch):
        self.model(batch)
        time.sleep(VALIDATION_S)

    def validate(self, loader=None):
        with torch.no_grad():
            for batch in self.held_out if loader is None else loader:
                self.look_at(batch)


def validation_without_no_grad(s):
    for _ in range(3):
        s.model.train()
        s.epoch()
        s.model.eval()
        for batch in s.held_out:
            s.look_at(batch)


def validation_first_and_in_mid_epoch(s):
    s.validate()
    for _ in range(3):
        for index, batch in enumerate(s.loader):
            s.step(batch)
            if index == 5:
                s.validate()


def validation_on_the_training_loader(s):
    for _ in range(3):
        s.epoch()
        s.validate(itertools.islice(s.loader, 2))


def no_grad_inside_the_loop(s):
    for _ in range(3):
        s.epoch()
        for batch in DataLoader(torch.randn(21, 2), 7):
            with torch.no_grad():
                s.look_at(batch)


def new_data_each_epoch(s):
    for _ in range(3):
        s.epoch(s.new_loader())
        s.validate()


def persistent_workers(s):
    loader = s.new_loader(num_workers=1, persistent_workers=True)
    for _ in range(3):
        s.epoch(loader)
        s.validate()


def two_loaders_zipped(s):
    other = s.new_loader()
    for _ in range(3):
        for batch, more in zip(s.loader, other, strict=True):
            s.step(batch + more)
        s.validate()


def counting_steps(s):
    batches = (batch for _ in itertools.count() for batch in s.loader)
    for step in range(3 * STEPS):
        s.step(next(batches))
        if step % STEPS == STEPS - 1:
            s.validate()


def gradients_without_backward(s):
    for _ in range(3):
        for batch in s.loader:
            [s.model.weight.grad] = torch.autograd.grad(s.model(batch).sum(), s.model.weight)
            s.optimizer.step()
        s.validate()


def run(loop, **options):
    switch_on("runs", **options)
    loop(Script())


def run_briefly(loop):
    make_steps_brief()
    run(loop)


def only(folder):
    [path] = runs_under(folder)
    return read_report(path)


@pytest.mark.parametrize(
    "loop",
    [
        validation_without_no_grad,
        validation_first_and_in_mid_epoch,
        validation_on_the_training_loader,
        no_grad_inside_the_loop,
        new_data_each_epoch,
        persistent_workers,
        two_loaders_zipped,
        counting_steps,
        gradients_without_backward,
    ],
)
@pytest.mark.parametrize("job", [run, run_briefly])
def test_steps_and_validation_are_found(loop, job, tmp_path):
    _, output = in_process(job, tmp_path, loop)
    report = only(tmp_path)
    assert (report.measured_in_full < 0.5) == (job is run_briefly)
    assert "Training is not affected" not in output
    assert report.steps == 3 * STEPS and report.work.batch_size == BATCH
    assert report.ranks[0].phases_ms["validation"] * (3 * STEPS - 5) >= 6000 * VALIDATION_S
    assert not report.verdict.startswith("Ended")


def idle_afterwards(s):
    for step, batch in enumerate(DataLoader(torch.randn(20 * BATCH, 2), BATCH)):
        if step == STEPS:
            break
        s.step(batch)
    model, s.model, s.optimizer = weakref.ref(s.model), None, None
    gc.collect()
    assert model() is None
    time.sleep(2.5)


def test_what_follows_training_is_neither_a_step_nor_a_hang_and_can_free_the_model(tmp_path):
    _, output = in_process(run, tmp_path, idle_afterwards, SCALEGUARD_HANG_TIMEOUT=0.5)
    report = only(tmp_path)
    assert report.steps == STEPS and report.step_ms < 400 and "hang" not in output


def compiled_step(s):
    step = torch.compile(s.step, backend="eager")
    for batch in itertools.chain(s.loader, s.loader):
        step(batch)


def test_a_compiled_step(tmp_path):
    _, output = in_process(run, tmp_path, compiled_step)
    assert only(tmp_path).steps == 2 * STEPS and "scaleguard/" not in output and "could not" not in output


EXITS = """
import sys
from tests.integrations.automatic.test_found_loops import Script
Script().epoch()
sys.exit(int(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("status", "verdict"), [(3, "Ended with exit status 3 on rank 0 at step 8."), (0, "Too short")]
)
def test_an_exit_with_an_error_status_is_no_healthy_end(status, verdict, tmp_path):
    environ = switched_on(os.environ | {"PYTHONPATH": str(ROOT), "SCALEGUARD_SINKS": "none"})
    done = subprocess.run([sys.executable, "-c", EXITS, str(status)], cwd=tmp_path, env=environ, timeout=120)
    assert done.returncode == status and only(tmp_path).verdict.startswith(verdict)


def logs_its_error_and_exits(s):
    s.epoch()
    try:
        raise OverflowError
    except OverflowError:
        sys.exit(1)


def test_a_child_process_that_logs_its_error_and_exits_has_failed(tmp_path):
    (child := multiprocessing.get_context("forkserver").Process(target=run_in, args=(tmp_path,))).start()
    child.join(60)
    child.kill()
    assert only(tmp_path).verdict.startswith("Ended in an exception on rank 0 at step 8: OverflowError.")


def run_in(folder):
    os.chdir(folder)
    run(logs_its_error_and_exits)


def no_loader(s):
    for _ in range(20):
        s.step(torch.ones(4, 2))


def cached_batches(s):
    s.epoch(itertools.islice(itertools.cycle(s.loader), 40))


def batches_from_a_thread(s):
    with ThreadPoolExecutor(1) as pool:
        batches = iter(DataLoader(torch.randn(20 * BATCH, 2), BATCH))
        s.epoch(pool.submit(next, batches).result() for _ in range(20))


def targets_without_gradients(s):
    for _ in range(20):
        with torch.no_grad():
            s.model(torch.ones(9, 2))
        s.step(torch.ones(BATCH, 2))


def an_inner_optimizer_on_each_step(s):
    for _ in range(20):
        torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
        s.step(torch.ones(BATCH, 2))


def validation_with_gradients(s):
    for step in range(20):
        s.step(torch.ones(BATCH, 2))
        if step % 5 == 4:
            s.model.eval()
            for batch in s.held_out:
                s.model(batch)
            s.model.train()


@pytest.mark.parametrize(
    "loop",
    [
        no_loader,
        batches_from_a_thread,
        targets_without_gradients,
        an_inner_optimizer_on_each_step,
        validation_with_gradients,
    ],
)
def test_a_loop_without_a_loader_is_measured_from_its_second_update(loop, tmp_path):
    _, output = in_process(run, tmp_path, loop)
    report = only(tmp_path)
    assert "Training is not affected" not in output and report.ranks[0].phases_ms["data"] is None
    assert (report.steps, report.work.batch_size, report.samples_source) == (19, BATCH, "the model's input")


def test_a_loop_that_outlives_its_loader_is_measured_on(tmp_path):
    in_process(run, tmp_path, cached_batches)
    assert only(tmp_path).steps == 40 - STEPS


def warm_up_and_then_a_loader(s):
    no_loader(s)
    for _ in range(3):
        s.epoch()


def a_sweep_without_a_loader(_):
    for _ in range(2):
        Script().epoch(torch.ones(40, BATCH, 2))


@pytest.mark.parametrize(
    ("loop", "steps"), [(warm_up_and_then_a_loader, [21, 22]), (a_sweep_without_a_loader, [39, 39])]
)
def test_another_training_after_one_without_a_loader_has_its_own_run(loop, steps, tmp_path):
    in_process(run, tmp_path, loop)
    assert [read_report(path).steps for path in runs_under(tmp_path)] == steps


def one_call_for_each_time_step(s):
    for _ in range(20):
        sum(s.model(torch.ones(BATCH, 2)).sum() for _ in range(3)).backward()
        s.optimizer.step()


def an_actor_and_a_critic(s):
    critic = Script()
    for _ in range(10):
        for one in (s, critic):
            one.step(torch.ones(BATCH, 2))


@pytest.mark.parametrize(
    ("loop", "why"), [(one_call_for_each_time_step, "several times"), (an_actor_and_a_critic, "in turn")]
)
def test_samples_are_unknown_where_several_calls_may_share_a_batch(loop, why, tmp_path):
    in_process(run, tmp_path, loop)
    report = only(tmp_path)
    assert report.steps == 19 and why in report.unmeasured["samples_per_s"]


def neither_loader_nor_backward(s):
    for _ in range(20):
        s.model.weight.grad = torch.ones(1, 2)
        s.optimizer.step()


def test_a_loop_whose_steps_cannot_be_told_is_pointed_to_watch(tmp_path):
    _, output = in_process(run, tmp_path, neither_loader_nor_backward)
    assert output.count("cannot tell this loop's steps") == 1 and "scaleguard.watch" in output
    assert not runs_under(tmp_path)


def only_evaluates(s):
    s.validate()
    for batch in s.loader:
        s.model(batch)


def test_a_process_that_does_not_train_leaves_nothing(tmp_path):
    _, output = in_process(run, tmp_path, only_evaluates)
    assert not output and not list(tmp_path.iterdir())


def watched_after_a_found_loop(s):
    s.epoch()
    with scaleguard.watch(s.model, name="watched") as guard:
        s.epoch(guard.steps(s.loader))
        s.epoch(guard.steps(s.loader))


def test_a_loop_under_watch_is_measured_once_and_by_that(tmp_path):
    in_process(run, tmp_path, watched_after_a_found_loop)
    reports = map(read_report, runs_under(tmp_path))
    assert [(report.name, report.steps) for report in reports] == [("", STEPS), ("watched", 2 * STEPS)]

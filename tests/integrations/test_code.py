"""Real jobs in which a function is at fault, and those in which the machine is."""

import inspect

import pytest
import torch

from scaleguard import read_report, watch
from tests.launchers.launching import in_process
from tests.support import guilty
from tests.support.guilty import Guilty
from tests.support.jobs import Delay, Job, run_job
from tests.support.ranks import run_ranks
from tests.support.tiny import fit


def assert_names(finding, name):
    first = finding.code[0]
    lines, start = inspect.getsourcelines(getattr(guilty, name))
    assert (first.function, first.file, first.own) == (name, guilty.__file__, True)
    assert start < first.line < start + len(lines) and first.share > 0.5
    assert f"{name} (guilty.py:{first.line})" in finding.message and name in finding.fix


@pytest.mark.timed
@pytest.mark.parametrize(
    ("trainer", "phase", "name", "doing"),
    [
        ("lightning", "forward", "rebuild_mask", "holding the GIL"),
        ("ignite", "backward", "wait_for_lock", "is blocked"),
        ("plain", "data", "query_database", "is blocked"),
    ],
)
def test_a_function_that_only_the_straggler_runs(trainer, phase, name, doing, tmp_path):
    delay = Delay(phase, ranks=(1,), action=Guilty(name, 40))
    result = run_job(Job(trainer, steps=35, delays=(delay,)), tmp_path)
    [finding] = result.serious
    assert (finding.rule, finding.ranks, finding.phase) == ("straggler", [1], phase)
    assert_names(finding, name)
    assert doing in finding.message and "device" not in finding.fix and "machine" not in finding.fix
    assert finding.code[0].activity == ("computing" if name in guilty.COMPUTING else "blocked")
    [shown] = [time for time in result.report.functions if time.function == name]
    assert result.report.function_ranks == [1] and shown.peers_ms == 0 and 25 < shown.ms < 60
    stored = read_report(tmp_path)
    assert stored.findings[0].code == finding.code and stored.functions == result.report.functions


def slow_before_the_model(rank, folder):
    model, late = (
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)),
        Guilty("wait_for_lock", 40),
    )
    with watch(model, output_dir=folder, sinks=[]) as guard:
        for batch in guard.steps(torch.randn(30, 2, 4) + rank):
            if rank:
                late()
            model(batch).sum().backward()
    return guard.report


@pytest.mark.timed
def test_a_function_between_the_batch_and_the_models_call(tmp_path):
    finding = run_ranks(slow_before_the_model, 2, tmp_path)[0].findings[0]
    assert (finding.rule, finding.ranks, finding.phase) == ("straggler", [1], "to_device")
    assert_names(finding, "wait_for_lock")


@pytest.mark.timed
def test_the_same_code_that_is_merely_slower_points_at_the_machine(tmp_path):
    delays = Delay("forward", 30, (1,)), Delay("backward", 50, (1,))
    [finding] = run_job(Job("plain", delays=delays), tmp_path).serious
    assert not finding.code and finding.evidence["at_fault"] == "machine" and "device" in finding.fix


@pytest.mark.timed
def test_a_function_in_a_loader_worker(tmp_path):
    delay = Delay("data", action=Guilty("query_database", 80))  # Two workers then yield every 40 ms.
    job = Job("lightning", 1, steps=24, forward_ms=5, backward_ms=5, workers=2, delays=(delay,))
    result = run_job(job, tmp_path)
    assert result.serious[0].rule == "input-bound" and "loader workers' time" in result.serious[0].message
    assert_names(result.serious[0], "query_database")


@pytest.mark.serial
@pytest.mark.parametrize(("phase", "trainer"), [("callbacks", "ignite"), ("other", "plain")])
def test_a_function_beside_the_step(phase, trainer, tmp_path):
    delay = Delay(phase, action=Guilty("update_average", 40))
    [finding] = run_job(Job(trainer, 1, steps=24, delays=(delay,)), tmp_path).serious
    assert (finding.rule, finding.phase) == ("slow-callback", phase)
    assert_names(finding, "update_average")


@pytest.mark.timed
def test_a_function_that_sets_in_late(tmp_path):
    delay = Delay("forward", start=30, action=Guilty("query_database", 40))
    [finding] = run_job(Job("plain", 1, steps=55, delays=(delay,)), tmp_path).serious
    assert finding.rule == "slowdown" and "did not run before" in finding.message
    assert_names(finding, "query_database")


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        Guilty("query_database", 15)()
        return torch.rand(8)


def spawned_workers(folder):
    seen = []
    for output_dir in (None, folder):
        torch.manual_seed(0)
        context = "spawn" if output_dir else "fork"
        # A worker that is not kept would end its interpreter within the last fetch, which takes seconds.
        options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
        loader = torch.utils.data.DataLoader(Slow(), 2, **options)
        seen.append(batches := [])
        guard = fit("plain", loader, output_dir, inputs=lambda x, kept=batches: kept.append(x.tolist()) or x)[
            1
        ]
    return seen, guard.report


def test_a_spawned_worker_is_seen_and_yields_the_same(tmp_path):
    (seen, report), _ = in_process(spawned_workers, tmp_path, tmp_path)
    assert seen[0] == seen[1]
    assert_names(
        next(finding for finding in report.findings if finding.rule == "input-bound"), "query_database"
    )

"""Jobs that are killed, and what each reader says of them."""

import functools
import json
import multiprocessing
import os
import re
import shutil
import signal
import sys
import time

import pytest
import torch
from click.testing import CliRunner

from scaleguard import ScaleGuardError, compare_runs, read_report
from scaleguard.cli import app
from scaleguard.cli.sources import UnpackedRun
from scaleguard.diagnose.stored import diagnose_folder
from scaleguard.integrations.tensorboard.liveness import as_it_stands, liveness
from scaleguard.integrations.tensorboard.runs import RunList
from scaleguard.present.view import run_words
from scaleguard.records.launch import DIED, LOST_PEER, Ending, by_likely_cause
from scaleguard.storage.presence import read_notes
from scaleguard.storage.reader import RunFolder
from tests.integrations.test_endings import catching
from tests.launchers.launching import in_process, runs_under
from tests.support import simulated
from tests.support.jobs import EVERY_LOOP, Delay, Job, started
from tests.support.ranks import Ranks
from tests.support.tiny import Net, fit, ones


def job(trainer="plain", *delays, **fields):
    return Job(trainer, steps=5000, forward_ms=10, backward_ms=10, delays=delays, **fields)


def is_under_way(folder, ranks):
    """Whether steps are recorded, and so many ranks know of each other."""
    runs = runs_under(folder)
    return runs and RunFolder(runs[0]).reported_steps() > 20 and len(read_notes(runs[0]).arrivals) == ranks


def fails_on(folder):
    return CliRunner().invoke(app, ["report", str(folder), "--fail-on", "warning"]).exit_code == 1


def death_in(folder):
    report = read_report(folder)
    [death] = [finding for finding in report.findings if finding.rule == "job-died"]
    assert (report.healthy, death.severity) == (False, "critical") and fails_on(folder)
    return death, report


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_all_ranks_are_killed_at_once(number, tmp_path):
    with started(job(), tmp_path / "runs") as ranks:
        ranks.wait_for(lambda: is_under_way(tmp_path, 2))
        [run], tab = runs_under(tmp_path), RunList({tmp_path: ""}, None)
        [entry] = tab.runs((None, "")).values()
        assert "The run is still going." in read_report(run).notes
        copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
        tab.view(entry, (None, ""))
        for each in (signal.SIGSTOP, number, signal.SIGCONT):
            for process in ranks.processes:
                os.kill(process.pid, each)
        ranks.wait_for(lambda: not any(process.is_alive() for process in ranks.processes))
    death, report = death_in(run)
    assert death.ranks == [] and f"The job died at step {report.steps} or soon after." in report.verdict
    assert liveness(tab.pulse(entry, (None, "")), time.time())["state"] == "died"
    assert any("The job died" in text for text in compare_runs([run, copy]).warnings)
    assert "died" not in read_report(copy).verdict
    deadline = time.monotonic() + 30  # The tab rests a moment after each diagnosis.
    while "job-died" not in tab.view(entry, (None, "")).verdict:
        assert time.monotonic() < deadline


def die_once_watched(folder, watchers):
    if is_under_way(folder, watchers):
        time.sleep(2.1)  # The peers look for newcomers at least this often.
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(("trainer", "victim"), list(zip(EVERY_LOOP, (1, 0, 2), strict=True)))
def test_the_rank_that_went_first_is_named(trainer, victim, tmp_path):
    dies = Delay("forward", ranks=(victim,), action=functools.partial(die_once_watched, tmp_path, 3))
    with started(job(trainer, dies, world_size=3), tmp_path, catching) as ranks:
        ranks.wait_for(lambda: not any(process.is_alive() for process in ranks.processes))
    death, report = death_in(tmp_path)
    assert death.ranks == [victim] and f"rank {victim} (" in report.verdict
    assert report.steps <= death.evidence["step"] <= report.steps + 2


def stuck_until_killed(folder, rank):
    """Under NCCL, the other ranks notice nothing, and the launcher kills them."""
    # Both stop in the same step. Otherwise rank 1 could wait for rank 0 in backward, and never die.
    torch.distributed.broadcast(stops := torch.tensor(int(bool(is_under_way(folder, 2)))), 0)
    if stops:
        time.sleep(2.1)
        os.kill(os.getpid(), signal.SIGKILL) if rank else time.sleep(600)


def test_the_first_rank_is_known_even_if_the_launcher_kills_the_others(tmp_path):
    waits = [
        Delay("forward", ranks=(r,), action=functools.partial(stuck_until_killed, tmp_path, r))
        for r in (0, 1)
    ]
    with started(job("plain", *waits), tmp_path, catching) as ranks:
        ranks.wait_for(lambda: any(read_notes(run).departures for run in runs_under(tmp_path)))
    assert death_in(tmp_path)[0].ranks == [1]


def on_its_own_disk(rank, job, output_dir):
    catching(rank, job, output_dir / f"disk{rank}")


def test_a_rank_on_another_machine_is_named_by_its_silence(tmp_path):
    dies = Delay("forward", ranks=(1,), action=functools.partial(die_once_watched, tmp_path, 1))
    with started(job("ignite", dies, world_size=3), tmp_path, on_its_own_disk) as ranks:
        ranks.wait_for(lambda: not any(process.is_alive() for process in ranks.processes))
    assert death_in(tmp_path / "disk0")[0].ranks == [1]


def killed_with_a_child(rank, folder):
    def after_step(_):
        time.sleep(0.01)
        if is_under_way(folder, 1):
            multiprocessing.Process(target=time.sleep, args=(600,)).start()
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)

    fit("plain", ones(5000), folder, after_step=after_step)


def test_a_child_that_outlives_the_job_does_not_keep_it_alive(tmp_path):
    with Ranks(killed_with_a_child, 1, tmp_path) as ranks:
        ranks.wait_for(lambda: not ranks.processes[0].is_alive())
        assert death_in(tmp_path)[0].evidence["certain"]


def parent_of_a_killed_rank(folder):
    import scaleguard

    def rank():
        with guard:
            for batch in guard.steps(ones(5000)):
                net(batch).sum().backward()
                time.sleep(0.01)
                if is_under_way(folder, 1):
                    os.kill(os.getpid(), signal.SIGKILL)

    guard = scaleguard.watch(net := Net(), output_dir=folder, sinks=[])
    (child := multiprocessing.Process(target=rank)).start()
    child.join(60)
    return guard.report.verdict


def test_the_parent_of_a_killed_rank_is_told(tmp_path):
    assert "The job died" in in_process(parent_of_a_killed_rank, tmp_path, tmp_path)[0]


@pytest.mark.timed
def test_a_job_that_is_only_stopped_has_not_died(tmp_path):
    with started(job(world_size=1), tmp_path) as ranks:
        ranks.wait_for(lambda: is_under_way(tmp_path, 1))
        os.kill(ranks.processes[0].pid, signal.SIGSTOP)
        [path] = tmp_path.glob("*/run.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | {"heard_at": time.time() - 3600}))
        report = read_report(tmp_path)
    assert report.healthy is None and "the records stop at step" in report.verdict


def breaks_down(folder):
    from scaleguard.live.coordinator import Coordinator

    def after_step(_):
        time.sleep(0.01)
        if runs_under(folder):
            Coordinator.tick = None

    fit("plain", ones(100), folder, after_step=after_step)


def test_a_fault_of_ours_is_no_death_of_the_job(tmp_path):
    assert "stopped measuring" in in_process(breaks_down, tmp_path, tmp_path)[1]
    assert "without an ending" in read_report(tmp_path).verdict and not fails_on(tmp_path)


@pytest.mark.parametrize(("silent_s", "healthy"), [(60, True), (180, False)])
def test_on_another_machine_the_last_sign_of_life_decides(silent_s, healthy, tmp_path):
    run = simulated.Job(2).set(state="running", heard_at=time.time() - silent_s).write(tmp_path)
    report = read_report(run)
    assert report.healthy is healthy and ("died or froze at step" in report.verdict) is not healthy


@pytest.mark.parametrize(("may_go_on", "healthy"), [(True, None), (False, False)])
def test_a_trackers_old_copy_is_dead_only_if_its_task_is(may_go_on, healthy, tmp_path):
    run = simulated.Job(2).set(state="running", heard_at=time.time() - 1800).write(tmp_path)
    assert diagnose_folder(UnpackedRun(run, may_go_on))[1].healthy is healthy


def test_the_tabs_copy_of_a_silent_run_is_not_shown_as_healthy(tmp_path):
    from scaleguard.integrations.tensorboard.entries import Pulse

    view = run_words(*diagnose_folder(RunFolder(simulated.Job(2).write(tmp_path))))
    live, dead = (as_it_stands(view, liveness(Pulse(state="running", heard_at=0), now)) for now in (9, 999))
    assert (live.tone, dead.tone) == ("healthy", "critical") and dead.verdict.startswith("Died or frozen")


def test_a_newest_run_without_metadata_is_not_passed_over(tmp_path):
    for name in ("20250101-000000-000aaaaaa", "20250101-000001-000aaaaaa"):
        earlier = simulated.Job(2).write(tmp_path, name)
    (tmp_path / "20240101-000000-000aaaaaa").mkdir()
    assert read_report(tmp_path).healthy
    (tmp_path / "20250102-000000-000bbbbbb").mkdir()
    with pytest.raises(ScaleGuardError, match=f"000bbbbbb, has no run.json.*{earlier.name}"):
        read_report(tmp_path)
    assert any("000bbbbbb" in note for note in compare_runs([tmp_path]).notes)


def leaves_early(rank, folder):
    def leave(_):
        time.sleep(0.02)
        if rank == 1 and is_under_way(folder, 2):
            sys.exit(0)

    try:
        fit(
            "plain",
            ones(5000),
            folder,
            net=torch.nn.parallel.DistributedDataParallel(Net()),
            after_step=leave,
        )
    finally:
        os._exit(3)


def test_a_rank_that_exits_in_mid_run_is_named_beside_the_lost_connection(tmp_path):
    with Ranks(leaves_early, 2, tmp_path) as ranks:
        ranks.wait_for(lambda: not any(process.is_alive() for process in ranks.processes))
    assert re.search(r"lost connection.* Rank 1 .* had left training at step", read_report(tmp_path).verdict)


def one_fit(fails):
    fit("plain", torch.utils.data.DataLoader(torch.ones(40, 8), 4))
    return 1 / (not fails)


def pool_of_fits(folder):
    from tests.support.automatic import switch_on

    switch_on(folder, summary=0)
    with multiprocessing.Pool(2) as pool:
        for task in [pool.apply_async(one_fit, [fails]) for fails in (False, False, False, True)]:
            task.wait()
    return sorted(RunFolder(run).meta.state for run in runs_under(folder))


def joblib_fits(folder):
    import joblib

    from tests.support.automatic import switch_on

    switch_on(folder, summary=0)
    joblib.Parallel(2, backend="multiprocessing")([joblib.delayed(one_fit)(False)] * 2)
    return [RunFolder(run).meta.state for run in runs_under(folder)]


def test_fits_in_joblibs_pool_are_finished(tmp_path):
    assert in_process(joblib_fits, tmp_path, tmp_path)[0] == ["finished"] * 2


def test_fits_in_a_pool_end_with_their_tasks(tmp_path):
    assert in_process(pool_of_fits, tmp_path, tmp_path)[0] == ["failed", "finished", "finished", "finished"]


@pytest.mark.parametrize(
    ("seen", "culprits", "said"),
    [
        (
            [(LOST_PEER, 0), (DIED, 2), ("SignalException", 1), (DIED, 3)],
            [2],
            "The job died at step 9: rank 2",
        ),
        ([("OverflowError", 1), (DIED, 2)], [], "Ended in an exception on rank 1 at step 9: OverflowError."),
    ],
)
def test_only_a_death_before_any_exception_is_blamed(seen, culprits, said, tmp_path):
    endings = by_likely_cause(Ending(how=how, ranks=(rank,), step=9) for how, rank in seen)
    death, report = death_in(simulated.Job(4).set(state="failed", endings=endings).write(tmp_path))
    assert death.ranks == culprits and said in report.verdict

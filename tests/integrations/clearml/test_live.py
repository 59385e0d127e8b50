"""Real jobs that log to ClearML and TensorBoard with no options."""

import json
from collections import Counter

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from scaleguard import read_report
from scaleguard.cli.sources import open_run
from tests.support.clearml_server import (
    clearml_env,
    clearml_server,
    offline_events,
    offline_session,
    python,
    start_task,
)
from tests.support.jobs import TRAINERS, Delay, Job, run_job, started

SLOW_RANK = (Delay("backward", 40, ranks=(1,)),)


def with_a_task(rank, job, output_dir, env, close=True):
    from tests.support.trainers import build

    task = start_task(env) if rank == 0 else None
    training = build(job, rank, output_dir)
    if job.trainer == "lightning":
        from lightning.pytorch.loggers import CSVLogger

        training.arguments["logger"] = CSVLogger(output_dir.parent / "trainer")
    trained = training.run()
    if task and close:
        task.close()
    return trained


@pytest.mark.parametrize("trainer", TRAINERS)
def test_both_trackers_get_the_run_once(trainer, tmp_path):
    job = Job(trainer=trainer, delays=SLOW_RANK, options={"sinks": None})
    result = run_job(job, tmp_path / "runs", with_a_task, clearml_env(tmp_path / "home"))
    assert result.faults() == []

    (file,) = (tmp_path / ("trainer" if trainer == "lightning" else "runs")).rglob("events.out.tfevents.*")
    board = EventAccumulator(str(file.parent)).Reload()
    assert board.Scalars("scaleguard.wait_ms/rank_0")[-1].value > 20
    written = [
        one.tensor_proto.string_val[0].decode() for one in board.Tensors("scaleguard.findings/straggler")
    ]
    assert len(set(written)) == len(written) and result.report.findings[0].headline in written[-1]

    session = offline_session(tmp_path / "home")
    scalars = [event for event in offline_events(session) if event["type"] == "training_stats_scalar"]
    points = Counter((e["metric"], e["variant"], e["iter"]) for e in scalars if e["metric"] != "Summary")
    assert set(points.values()) == {1}
    assert ("ScaleGuard wait_ms", "rank_0", 30) in points
    # ClearML has not captured what went to TensorBoard.
    assert all(metric.startswith("ScaleGuard ") for metric, _, _ in points)
    assert "scaleguard:straggler" in json.loads((session / "task.json").read_text())["tags"]
    assert read_report(open_run(str(session)).path).ranks == result.report.ranks


@pytest.mark.timed
def test_a_server_that_stops_answering_costs_one_warning(tmp_path):
    job = Job(world_size=1, steps=60, options={"sinks": None})
    with clearml_server() as server:
        env = clearml_env(tmp_path / "home", server)
        with started(job, tmp_path / "runs", with_a_task, env, False) as ranks:
            ranks.wait_for(lambda: list(tmp_path.glob("runs/*/run.json")))
            server.answering.clear()
            # ClearML's own exit waits for its server, so that comes back once ScaleGuard has given up.
            ranks.wait_for(lambda: [said for said in ranks.said(0) if "ClearMLSink" in said.text])
            server.answering.set()
            (trained,) = ranks.results()
            assert sum(said.text.endswith("Training is not affected.") for said in ranks.said(0)) == 1
    assert trained.report.steps == 60
    assert trained.returned_at - trained.ended_at < 5 + 2  # the promise, and room for a busy machine
    assert list(tmp_path.glob("runs/*/tensorboard/events.*"))


SHORT_FITS = """
import multiprocessing, time
import scaleguard
from tests.support.clearml_server import start_task

def train():
    with scaleguard.watch(sinks=["clearml"], summary=False) as guard:
        for _ in guard.steps(range(30)):
            with guard.phase("forward"):
                time.sleep(0.01)

if __name__ == "__main__":
    task = start_task()
    task.set_initial_iteration(500)  # The reporting process was forked before this, and never learns of it.
    child = multiprocessing.get_context("fork").Process(target=train)
    child.start()
    child.join(60)
    train()
"""


@pytest.mark.serial
def test_short_runs_do_not_wait_for_the_sdks_cycle_and_all_arrives(tmp_path):
    """By default the SDK reports from a process that looks for work every 5 s."""
    (tmp_path / "job.py").write_text(SHORT_FITS)
    with clearml_server() as server:
        done = python(tmp_path, clearml_env(tmp_path / "home", server, quick=False), "job.py")
        assert done.returncode == 0 and "Training is not affected" not in done.stderr, done.stderr
        (task_id,) = server.tasks
        assert server.single_values(task_id)["scaleguard/steps"] == 30
        report = json.loads(server.artifact(task_id, "scaleguard-report"))
        assert report["run_dir"].endswith(max(tmp_path.glob("scaleguard_logs/*")).name)
        assert len(server.files) == 3

"""The trackers log at the trainer's own step, as read back by their own readers."""

import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from scaleguard.integrations.tensorboard import TensorBoardSink
from tests.support.jobs import Job, run_job
from tests.support.trainers import build


def resumed(rank, job, folder):
    from clearml import Task

    first = build(job, rank, folder)
    Task.set_offline(True)
    first.fit()
    task = Task.init("tests", "resumed", auto_resource_monitoring=False, auto_connect_frameworks=False)
    job.options["sinks"] += [TensorBoardSink(folder / "board"), "clearml"]
    second = build(job, rank, folder)
    if job.trainer == "lightning":
        first.trainer.save_checkpoint(folder / "last.ckpt")
        second.arguments["max_epochs"] = 2
        second.fit(ckpt_path=folder / "last.ckpt")
        step = second.trainer.global_step
    else:
        second.engine.load_state_dict(first.engine.state_dict())
        second.engine.run(second.loader, max_epochs=2)
        step = second.engine.state.iteration
    task.close()
    return step, second.guard.report.steps, task.get_offline_mode_folder()


@pytest.mark.parametrize(("trainer", "last"), [("lightning", 12), ("ignite", 48)])
def test_after_a_resume_with_accumulation(trainer, last, tmp_path):
    env = {"CLEARML_CACHE_DIR": str(tmp_path / "clearml"), "CLEARML_NO_DEFAULT_SERVER": "1"}
    job = Job(trainer, 1, steps=24, accumulate=4, env=env, options={"sinks": []})
    [(step, batches, offline)] = run_job(job, tmp_path, resumed).ranks
    assert (step, batches) == (last, 24)
    [run] = (tmp_path / "board").iterdir()
    board = [point.step for point in EventAccumulator(str(run)).Reload().Scalars("scaleguard.step/step_ms")]
    events = [
        event for line in (offline / "metrics.jsonl").read_text().splitlines() for event in json.loads(line)
    ]
    clearml = [event["iter"] for event in events if event.get("variant") == "step_ms"]
    for steps in (board, clearml):
        assert steps == sorted(set(steps)) and steps[0] > last / 2 and steps[-1] == last

"""The trackers log at the trainer's own step, as read back by their own readers."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from scaleguard.integrations.tensorboard import TensorBoardSink
from tests.support.clearml_server import clearml_env, offline_events, offline_session, start_task
from tests.support.jobs import Job, run_job
from tests.support.trainers import build

pytestmark = pytest.mark.untimed


def resumed(rank, job, folder, env):
    first = build(job, rank, folder)
    first.fit()
    task = start_task(env)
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
    return step, second.guard.report.steps


@pytest.mark.parametrize(("trainer", "last"), [("lightning", 12), ("ignite", 48)])
def test_after_a_resume_with_accumulation(trainer, last, tmp_path):
    job = Job(trainer, 1, steps=24, accumulate=4, options={"sinks": []})
    [(step, batches)] = run_job(job, tmp_path, resumed, clearml_env(tmp_path / "home")).ranks
    assert (step, batches) == (last, 24)
    [run] = (tmp_path / "board").iterdir()
    board = [point.step for point in EventAccumulator(str(run)).Reload().Scalars("scaleguard.step/step_ms")]
    events = offline_events(offline_session(tmp_path / "home"))
    clearml = [event["iter"] for event in events if event.get("variant") == "step_ms"]
    for steps in (board, clearml):
        assert steps == sorted(set(steps)) and steps[0] > last / 2 and steps[-1] == last

"""Continued tasks and long runs, with the real SDK against a server on loopback."""

import json

import pytest

from tests.support import clearml_web as web
from tests.support.clearml_server import clearml_env, clearml_server, python

pytestmark = pytest.mark.untimed

PRELUDE = """
from scaleguard.integrations.clearml import ClearMLSink
from tests.support.clearml_server import start_task
from tests.support.simulated import Job
from tests.support.updates import feed, updates, with_everything
"""
WEEK_S = 7 * 86_400


@pytest.fixture
def server():
    with clearml_server() as running:
        yield running


def run(folder, server, script):
    done = python(folder, clearml_env(folder / "home", server), "-c", PRELUDE + script)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_continued_task_shows_the_new_runs_values_and_no_stale_plot_or_tag(tmp_path, server):
    script = """
task = start_task()
sink = ClearMLSink()
sink.write(with_everything("runs"))
sink.close()
"""
    run(tmp_path, server, script)
    script = f"""
task = start_task(reuse_last_task_id={next(iter(server.tasks))!r}, continue_last_task=True)
assert task.get_initial_iteration() == 201
feed(ClearMLSink(), Job(2, 40), "runs", name="second")
"""
    run(tmp_path, server, script)
    ((task_id, task),) = server.tasks.items()
    values = server.single_values(task_id)
    assert (values["scaleguard/world_size"], values["scaleguard/steps"]) == (2, 40)
    assert task["last_iteration"] == 241
    assert task["tags"] == ["scaleguard:healthy"]
    assert "nothing to show" in str(web.task_plots(server.events)["ScaleGuard 05 connections"])
    assert len(server.files) == 3
    assert json.loads(server.artifact(task_id, "scaleguard-report"))["steps"] == 40


def test_a_week_sends_a_bounded_amount_and_leaves_three_files(tmp_path, server):
    script = f"""
import os
from scaleguard.integrations.clearml import log
from scaleguard.integrations.clearml.artifacts import _staged

# The allowances are a fiftieth of the real ones, so that a week's worth is quick to send.
for pace in (log.SCALARS, log.PLOTS, log.REPORTS, log.RECORDS):
    pace.update(free_bytes=pace["free_bytes"] / 50, bytes_per_s=pace["bytes_per_s"] / 50)
task = start_task()
*every, last = updates(Job(8, 600).add("backward", 40, ranks=[1]), "runs", every=10)
with open(f"{{last.report.run_dir}}/series.npy", "wb") as file:
    file.write(os.urandom(2_000_000))
writer = log.TaskLog(task)
for index, update in enumerate(every):
    writer.write(update, index * {WEEK_S} / len(every))
    if any(path.exists() for path in _staged.values()):
        task.flush(wait_for_uploads=True)
assert task.artifacts["scaleguard-report-html"].size < 100_000
writer.write(last, {WEEK_S})
"""
    run(tmp_path, server, script)
    (task_id,) = server.tasks
    allowed, one_more_and_the_last = (3 * 35e6 + 650e6) / 50, 2 * 2.5e6 + 5.5e6
    assert allowed / 2 < server.received_bytes < allowed + one_more_and_the_last
    assert len(server.files) == 3
    assert b"Plotly.react" in (page := server.artifact(task_id, "scaleguard-report-html")) and len(page) > 1e6

"""What ClearML's own SDK records of a simulated run, offline and against a server on loopback."""

import contextlib
import json
import shutil
import sys
import zipfile
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

import scaleguard
from scaleguard import ScaleGuardError, read_report
from scaleguard.cli.sources import open_run
from scaleguard.integrations.clearml import ClearMLSink
from tests.launchers.launching import in_process
from tests.support import clearml_web as web
from tests.support.automatic import switch_on
from tests.support.browser import MARKUP, chromium, visit
from tests.support.clearml_server import (
    clearml_env,
    clearml_server,
    offline_events,
    offline_session,
    python,
    start_task,
)
from tests.support.tiny import Net, fit

pytestmark = pytest.mark.untimed

JOBS = f"""
import sys
from tests.support.clearml_server import start_task
from scaleguard.integrations.clearml import ClearMLSink
from tests.support.simulated import Job
from tests.support.updates import feed

task = start_task(name="wide/deep net")
task.add_tags(["mine", "scaleguard:baseline"])
sink = ClearMLSink()
feed(sink, Job(2, 40).add("data", 40), "runs", name="first")
if not task.is_offline():  # The web app adds a tag like this, unseen by the SDK.
    task.session.send_request("tasks", "edit", json={{"task": task.id, "tags": [*task.get_tags(), "later"]}})
feed(sink, Job(4, 100).add("backward", 40, ranks=[1]).facts([1], host={MARKUP!r}), "runs", name="second")
assert task.get_status() != "completed" and not {{"plotly.graph_objs", "torch"}} & set(sys.modules)
"""


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("offline")
    env = clearml_env(folder / "home")
    done = python(folder, env, "-c", JOBS)
    assert done.returncode == 0, done.stderr
    session = offline_session(folder / "home")
    events = offline_events(session)
    return SimpleNamespace(
        folder=folder,
        env=env,
        session=session,
        task=json.loads((session / "task.json").read_text()),
        scalars=[event for event in events if event["type"] == "training_stats_scalar"],
        plots=[event for event in events if event["type"] == "plot"],
        report=read_report(folder / "runs" / "second"),
    )


def last_plots(offline):
    return {title.split()[-1]: plot for title, plot in web.task_plots(offline.plots).items()}


def test_scalars_hold_each_ranks_phases_and_the_jobs_figures(offline):
    last = {(event["metric"], event["variant"]): event["value"] for event in offline.scalars}
    assert last["ScaleGuard backward_ms", "rank_1"] == pytest.approx(70, abs=1)
    assert last["ScaleGuard wait_ms", "rank_0"] == pytest.approx(40, abs=1)
    assert last["ScaleGuard comm_ms", "rank_3"] == pytest.approx(1, abs=0.1)
    assert last["ScaleGuard throughput", "samples_per_s"] == pytest.approx(
        offline.report.samples_per_s, rel=0.02
    )
    assert last["ScaleGuard efficiency", "estimated"] == pytest.approx(offline.report.efficiency, abs=0.02)
    assert last["ScaleGuard bandwidth", "bits_per_s"] > 0


def test_no_point_is_logged_twice_and_a_second_fit_continues_the_charts(offline):
    points = Counter(
        (e["metric"], e["variant"], e["iter"]) for e in offline.scalars if e["metric"] != "Summary"
    )
    assert set(points.values()) == {1}
    assert max(iteration for _, _, iteration in points) == 140


def test_single_values_line_runs_up(offline):
    values = {event["variant"]: event["value"] for event in offline.scalars if event["metric"] == "Summary"}
    assert values["scaleguard/world_size"] == 4
    assert values["scaleguard/samples_per_s"] == pytest.approx(offline.report.samples_per_s, rel=1e-3)
    assert max(len(f"{value:.10g}") for value in values.values()) <= 8
    assert values["scaleguard/wait_ms"] == pytest.approx(30, abs=1)


def test_plots_are_refreshed_in_place(offline):
    places = Counter((event["metric"], event["variant"], event["iter"]) for event in offline.plots)
    assert min(places.values()) > 1
    assert len(places) == len(last_plots(offline))


def test_tables_name_the_finding_and_each_rank(offline):
    plots = last_plots(offline)
    findings, ranks = (plots[key]["data"][0] for key in ("findings", "ranks"))
    assert "straggler on rank 1" in findings["cells"]["values"][1][0]
    columns = dict(zip(ranks["header"]["values"], ranks["cells"]["values"], strict=True))
    assert columns["rank"] == ["0", "▶ 1", "2", "3"]
    assert float(columns["backward"][1]) == pytest.approx(70, abs=1)


def test_recorded_plots_draw_with_names_as_typed(offline, tmp_path):
    from scaleguard.present.page import plotly_script

    (tmp_path / "blank.html").write_text("<!DOCTYPE html><meta charset=utf-8>")
    with chromium() as browser, visit(browser, (tmp_path / "blank.html").as_uri()) as seen:
        seen.page.add_script_tag(path=plotly_script())
        draw = """async (plot) => {
            const place = document.body.appendChild(document.createElement("div"));
            await Plotly.newPlot(place, plot.data, plot.layout);
            return place.textContent;
        }"""
        texts = {name: seen.page.evaluate(draw, plot) for name, plot in last_plots(offline).items()}
        for key in ("phases", "lateness", "ranks", "hosts"):
            # Tables turn spaces into line breaks.
            assert MARKUP.replace(" ", "") in texts[key].replace(" ", "")
        assert "stragglerfrom the start" in texts["progress"]
        assert (seen.errors, seen.outside) == ([], [])


def test_tags_are_the_last_fits_findings_beside_the_users_own(offline):
    assert sorted(offline.task["tags"]) == ["mine", "scaleguard:baseline", "scaleguard:straggler"]


ENDS = """
from dataclasses import replace
from tests.support.clearml_server import start_task
from scaleguard import Alert
from scaleguard.integrations.clearml import ClearMLSink
from tests.support.simulated import Job
from tests.support.updates import updates

task, sink = start_task(), ClearMLSink()
first = next(updates(Job(2, 100).add("backward", 40, ranks=[1]), "runs"))
sink.write(first)
assert task.get_tags() == ["scaleguard:straggler"]
sink.write(replace(first, new_findings=[], alerts=[Alert("ended", first.new_findings[0])]))
assert task.get_tags() == []
"""


def test_a_warnings_tag_goes_when_it_ends(tmp_path):
    done = python(tmp_path, clearml_env(tmp_path / "home"), "-c", ENDS)
    assert done.returncode == 0, done.stderr


def test_artifacts_hold_the_report_and_nothing_stays_behind(offline):
    keys = {artifact["key"] for artifact in offline.task["execution"]["artifacts"]}
    assert keys == {"scaleguard-records", "scaleguard-report", "scaleguard-report-html"}
    (report,) = offline.session.glob("data/**/scaleguard-report/*")
    assert json.loads(report.read_text())["findings"][0]["ranks"] == [1]
    (page,) = offline.session.glob("data/**/*.html")
    assert "straggler on rank 1" in page.read_text()
    assert not list(offline.folder.glob("runs/**/scaleguard-*"))


@pytest.mark.parametrize("form", ["folder", "zip", "artifact"])
def test_a_copied_session_reads_as_the_run(offline, tmp_path, form):
    if form == "folder":
        source = shutil.copytree(offline.session, tmp_path / "copy")
    else:
        (artifact,) = offline.session.glob("data/**/*.zip")
        source = shutil.copy(f"{offline.session}.zip" if form == "zip" else artifact, tmp_path)
    report = read_report(open_run(str(source)).path)
    assert (report.ranks, report.findings) == (offline.report.ranks, offline.report.findings)


def test_compare_takes_an_offline_tasks_id(offline):
    done = python(
        offline.folder, offline.env, "-m", "scaleguard", "compare", "runs/first", offline.task["id"], "--json"
    )
    runs = [(run["name"], run["world_size"]) for run in json.loads(done.stdout)["runs"]]
    assert runs == [("first", 2), ("wide\u2215deep net", 4)], done.stderr


def test_report_takes_a_task_id_from_a_server(tmp_path):
    with clearml_server() as server:
        env = clearml_env(tmp_path / "home", server)
        done = python(tmp_path, env, "-c", JOBS)
        assert done.returncode == 0, done.stderr
        (task,) = server.tasks.values()
        assert sorted(task["tags"]) == ["later", "mine", "scaleguard:baseline", "scaleguard:straggler"]
        assert len(server.files) == 3
        shutil.rmtree(tmp_path / "runs")

        done = python(tmp_path, env, "-m", "scaleguard", "report", task["id"], "--json")
        assert json.loads(done.stdout)["findings"][0]["ranks"] == [1], done.stderr

        server.tasks["3" * 32] = task | {"id": "3" * 32}
        done = python(tmp_path, env, "-m", "scaleguard", "compare", task["id"], "3" * 32, "--json")
        names = [run["name"] for run in json.loads(done.stdout)["runs"]]
        assert len(set(names)) == 2 and all(name.startswith("wide\u2215deep net, ") for name in names)

        server.tasks["1" * 32] = task | {"id": "1" * 32, "execution": {"artifacts": []}}
        asking = """
from scaleguard import ScaleGuardError
from scaleguard.integrations.clearml.fetch import from_task
for task_id, timeout_s in (("1" * 32, 60), ("2" * 32, 60)):
    try:
        from_task(task_id, timeout_s)
    except ScaleGuardError as error:
        print(error)
"""
        without_records, unknown = python(tmp_path, env, "-c", asking).stdout.splitlines()
        assert "has no artifact named scaleguard-records" in without_records
        assert "2" * 32 in unknown

        server.answering.clear()
        silent = python(tmp_path, env, "-c", asking.replace("60", "0.2")).stdout
        assert "did not answer within 0.2 s" in silent


@pytest.mark.parametrize(("method", "ending"), [("fork", "task.close()"), ("spawn", "pass")])
def test_a_child_process_delivers_its_run_and_exits(tmp_path, method, ending):
    (tmp_path / "job.py").write_text(f"""
import multiprocessing
from scaleguard.integrations.clearml import ClearMLSink
from tests.support.clearml_server import start_task
from tests.support.simulated import Job
from tests.support.updates import feed

def train():
    feed(ClearMLSink(), Job(2, 40), "runs")

if __name__ == "__main__":
    task = start_task()
    task.get_logger().report_scalar("loss", "train", 1, 0)
    task.flush(wait_for_uploads=True)
    child = multiprocessing.get_context({method!r}).Process(target=train)
    child.start()
    child.join(45)
    child.kill()
    assert child.exitcode == 0
    task.add_tags(["mine"])
    {ending}
""")
    done = python(tmp_path, clearml_env(tmp_path / "home"), "job.py")
    assert done.returncode == 0, done.stderr
    session = offline_session(tmp_path / "home")
    assert {"loss", "ScaleGuard wait_ms", "ScaleGuard 04 phases"} <= {
        e["metric"] for e in offline_events(session)
    }
    assert read_report(open_run(str(session)).path).steps == 40
    with zipfile.ZipFile(f"{session}.zip") as packed:
        for task in (json.loads(packed.read("task.json")), json.loads((session / "task.json").read_text())):
            assert sorted(task["tags"]) == ["mine", "scaleguard:healthy"]
            assert len(task["execution"]["artifacts"]) == 3


def test_a_wrong_task_fails_at_construction():
    with pytest.raises(ScaleGuardError, match="'abc123'"):
        ClearMLSink("abc123")


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "clearml", None)
    with pytest.raises(ScaleGuardError, match="pip install clearml"):
        ClearMLSink()
    with pytest.raises(ScaleGuardError, match="pip install clearml"):
        open_run("a" * 32)


def closes_its_task(folder, env, way):
    task = start_task(env)
    switch_on(folder / "runs", sinks="")
    net, loader = Net(), torch.utils.data.DataLoader(torch.randn(160, 8), 4)
    with scaleguard.watch(net) if way == "watch" else contextlib.nullcontext() as guard:
        fit("plain", guard.steps(loader) if guard else loader, net=net)
        task.close()


@pytest.mark.parametrize("way", ["found", "watch"])
def test_a_plain_loops_last_report_comes_before_it_closes_its_task(way, tmp_path):
    with clearml_server() as server:
        _, output = in_process(
            closes_its_task, tmp_path, tmp_path, clearml_env(tmp_path / "home", server), way
        )
        [task_id] = server.tasks
        assert json.loads(server.artifact(task_id, "scaleguard-report"))["steps"] == 40
    assert (
        server.single_values(task_id)["scaleguard/steps"] == 40 and "Training is not affected" not in output
    )

import json
import os
import subprocess
import sys
import zipfile
from importlib.metadata import version

import msgspec
import pytest
from click.testing import CliRunner

from scaleguard import ScaleGuardError
from scaleguard.cli import app
from tests.support.probes import probe_of
from tests.support.simulated import Job

pytestmark = pytest.mark.untimed


@pytest.fixture
def run(tmp_path):
    return Job(2, 150).add("backward", 10, ranks=[1]).write(tmp_path / "runs")


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)


def traced_steps(path):
    events = json.loads(path.read_text())["traceEvents"]
    steps = sorted({event["args"]["step"] for event in events if event.get("cat") == "step"})
    return steps[0], steps[-1]


def test_the_verdict_comes_first_and_json_equals_the_stored_report(run):
    assert report(run).stdout.startswith("ScaleGuard: Warning: straggler on rank 1")
    assert json.loads(report(run, "--json").stdout) == json.loads((run / "report.json").read_text())


@pytest.mark.parametrize(("level", "code"), [("info", 1), ("warning", 1), ("critical", 0)])
def test_fail_on_sets_the_exit_code_after_the_page_is_written(run, tmp_path, level, code):
    assert report(run, "--fail-on", level, "--html", tmp_path / "page.html").exit_code == code
    assert "straggler on rank 1" in (tmp_path / "page.html").read_text("utf-8")


def test_page_and_trace_need_neither_torch_nor_plotly_and_leave_json_clean(run, tmp_path):
    script = """
import sys
sys.modules.update(torch=None, clearml=None, tensorboard=None)
from scaleguard.cli import main
try:
    main()
finally:
    assert "plotly" not in sys.modules
"""
    page, trace = tmp_path / "new folder" / "é.html", tmp_path / "trace.json"
    command = [sys.executable, "-c", script, "report", run, "--json", "--html", page, "--trace", trace]
    done = subprocess.run(command, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    assert json.loads(done.stdout)["steps"] == 150
    assert page.stat().st_size > 1_000_000
    assert traced_steps(trace) == (51, 150)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [("20-30", (20, 30)), ("0:5", (1, 5)), ("140-", (140, 150)), ("7", (7, 7)), ("145-900", (145, 150))],
)
def test_steps_choose_the_traces_range(run, tmp_path, steps, expected):
    output = report(run, "--trace", tmp_path / "trace.json", "--steps", steps).stdout
    assert traced_steps(tmp_path / "trace.json") == expected
    assert "steps {} to {}".format(*expected) in output


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ("many", "'many'"),
        ("-", "'-'"),
        ("30-20", "holds no step"),
        ("0", "holds no step"),
        ("151-", "ends at step 150"),
    ],
)
def test_a_wrong_range_is_named_and_writes_nothing(run, tmp_path, steps, cause):
    with pytest.raises(ScaleGuardError, match=cause):
        report(run, "--trace", tmp_path / "trace.json", f"--steps={steps}")
    assert not (tmp_path / "trace.json").exists()


def test_options_that_cannot_work_say_why(run, tmp_path):
    page, empty = tmp_path / "page.html", Job(2, 0).write(tmp_path / "empty")
    for arguments, cause in [
        ((run, "--steps", "1-2"), "add --trace"),
        ((run, "--probe", "probe.json"), "add --html"),
        ((run, "--html", page, "--probe", tmp_path / "none.json"), "none.json"),
        ((run, "--html", tmp_path), "cannot write"),
        ((run, "--trace", run / "run.json" / "trace.json"), "cannot write"),
        ((run, "--trace", run / "run.json"), "the run's own files"),
        ((empty, "--trace", page), "no steps"),
    ]:
        with pytest.raises(ScaleGuardError, match=cause):
            report(*arguments)


def test_probe_adds_the_link_matrix(run, tmp_path):
    (tmp_path / "links.json").write_bytes(msgspec.json.encode(probe_of(4, slow=2)))
    report(run, "--html", tmp_path / "page.html", "--probe", tmp_path / "links.json")
    assert "node1 ↔ node2: 94 Mbit/s" in (tmp_path / "page.html").read_text("utf-8")


def test_a_zipped_run_is_read_and_nothing_else_in_it_is_unpacked(run, tmp_path):
    from scaleguard.cli.sources import open_run

    with zipfile.ZipFile(archive := tmp_path / "records.zip", "w") as packed:
        for path in run.iterdir():
            packed.write(path, path.name)
        packed.writestr("notes.txt", "")
        packed.writestr("steps-1/other.bin", "")
    assert {path.name for path in open_run(str(archive)).path.iterdir()} == {
        path.name for path in run.glob("[!.]*")
    }
    document = json.loads(report(archive, "--json").stdout)
    assert (document["steps"], document["run_dir"]) == (150, str(archive))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("session.zip", "not a zip", "cannot unpack"),
        ("session/task.json", "[", "is not a ClearML task"),
        ("session/task.json", '{"execution": {"artifacts": []}}', "no artifact named scaleguard-records"),
    ],
)
def test_a_clearml_source_without_a_run_says_why(tmp_path, name, content, cause):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    with pytest.raises(ScaleGuardError, match=cause):
        report(tmp_path / name.split("/")[0])


def test_a_run_is_found_by_the_name_that_findings_give_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ScaleGuardError, match="name a run folder"):
        report()
    older, _ = (Job(size).write(tmp_path / "scaleguard_logs") for size in (3, 2))
    assert json.loads(report(older.name, "--json").stdout)["world_size"] == 3


def test_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"scaleguard {version('scaleguard')}\n"


@pytest.mark.parametrize(
    ("words", "status"),
    [(["report"], 0), (["report", "--json", "--fail-on", "warning"], 1), (["compare"], 0), (["goodput"], 0)],
)
def test_a_closed_pipe_costs_neither_the_page_nor_the_exit_status(run, tmp_path, words, status):
    Job(2).add("backward", 10, ranks=[1]).write(run.parent)
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "scaleguard", *words, run.parent, "--html", tmp_path / "page.html"]
    with open(writing, "wb") as pipe:
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, timeout=60)
    assert (done.returncode, done.stderr) == (status, b"")
    assert (tmp_path / "page.html").read_text("utf-8").endswith("</html>\n")

import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from scaleguard import ScaleGuardError
from scaleguard.cli import app
from scaleguard.records.launch import DIED, Ending
from tests.support.simulated import Job

pytestmark = pytest.mark.untimed

HOST = "[bold]nœud\x1b[2J<b>"


@pytest.fixture
def runs(tmp_path):
    return [str(job.write(tmp_path)) for job in (Job(1), Job(2, comm_ms=49).facts(host=HOST))]


def compare(*arguments):
    return CliRunner().invoke(app, ["compare", *arguments], catch_exceptions=False)


def test_table_opens_with_the_verdict_and_keeps_names_as_text(runs):
    output = compare(*runs).stdout
    assert output.startswith("ScaleGuard: More ranks are no faster")
    assert "Weak scaling" in output and "communication-bound" in output
    assert r"[bold]nœud\x1b[2J<b>" in output


def test_json_and_html(runs, tmp_path):
    page = tmp_path / "pages" / "é.html"
    document = json.loads(compare(*reversed(runs), "--json", "--html", str(page)).stdout)
    assert [(run["world_size"], round(run["efficiency"], 1)) for run in document["runs"]] == [
        (2, 0.5),
        (1, 1),
    ]
    assert document["format"] == 1 and "More ranks are no faster" in page.read_text("utf-8")
    with pytest.raises(ScaleGuardError, match="cannot write"):
        compare(*runs, "--html", str(tmp_path))


@pytest.mark.parametrize(
    ("option", "code"),
    [
        ("--min-efficiency=80%", 1),
        ("--min-efficiency=0.8", 1),
        ("--min-efficiency=0.4", 0),
        ("--max-slowdown=10%", 0),
    ],
)
def test_exit_code_for_ci(runs, option, code):
    result = compare(*runs, option)
    assert (result.exit_code, "Failed:" in result.stdout) == (code, bool(code))


@pytest.mark.parametrize("value", ["80", "high", "-1", "nan", "8%%", ""])
def test_limit_that_is_no_share(runs, value):
    with pytest.raises(ScaleGuardError, match="--min-efficiency"):
        compare(*runs, f"--min-efficiency={value}")


def test_as_a_program_on_an_ascii_pipe_and_without_torch(runs):
    def run(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "scaleguard", "compare", *arguments]
        environment = os.environ | {"PYTHONIOENCODING": "ascii"}
        return subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment)

    good, bad = run(*runs), run(runs[0], "gone")
    assert good.returncode == 0 and " torch\n" not in good.stderr
    assert bad.returncode == 2 and "gone" in bad.stderr and "Traceback" not in bad.stderr


def test_of_two_runs_a_killed_one_is_the_reference_only_where_a_limit_checks_the_other(tmp_path):
    killed = Job(2, 9).set(state="failed", endings=(Ending(how=DIED, ranks=(0,), step=9),))
    runs = [str(job.write(tmp_path)) for job in (killed, Job(2).add("forward", 30))]
    assert json.loads(compare(*runs, "--json").stdout)["reference"] == 1
    assert compare(*runs, "--max-slowdown", "10%").exit_code == 1


def test_runs_of_one_size_have_no_efficiency_and_a_gain_is_a_share_of_the_references_time(tmp_path):
    output = compare(*(str(job.write(tmp_path)) for job in (Job(2).add("data", 150), Job(2)))).stdout
    assert "efficiency" not in output and ["data", "-75%"] in [line.split() for line in output.splitlines()]


def test_a_verdict_that_must_rest_on_a_killed_run_says_so_and_numbered_runs_get_their_folders(tmp_path):
    killed = Job(1, 9).set(state="failed", endings=(Ending(how=DIED, ranks=(0,), step=9),))
    runs = [job.write(tmp_path) for job in (killed, Job(2))]
    assert "This is uncertain" in compare(str(tmp_path)).stdout.splitlines()[0]
    runs.append(Job(2).write(tmp_path))
    output = compare(str(tmp_path)).stdout
    assert "uncertain" not in output and f"Run 3 is {runs[2].name}." in output

"""No output replaces a record, `~` expands, and a URL never becomes a local folder."""

import os
from importlib.metadata import requires
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner
from packaging.requirements import Requirement

import scaleguard
from scaleguard import ScaleGuardError
from scaleguard.cli import app
from scaleguard.integrations.ignite import ScaleGuardHandler
from scaleguard.integrations.tensorboard import TensorBoardSink
from tests.support.probes import probe_of
from tests.support.simulated import Job

pytestmark = pytest.mark.untimed

WRITERS = [
    "report runs/a --html",
    "report runs/a --trace",
    "compare runs/a runs/b --html",
    "probe --output",
]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name, size in (("a", 1), ("b", 2), ("c", 2)):
        Job(size).write(tmp_path / "runs", name)
    Path("links.json").write_bytes(msgspec.json.encode(probe_of(2, slow=1)))
    return tmp_path


def run(words):
    return CliRunner().invoke(app, words.split(), catch_exceptions=False)


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("command", WRITERS)
@pytest.mark.parametrize(
    "target",
    [
        "runs/a/run.json",
        "~/runs/c/report.json",
        "runs/b/../c/steps-000001.bin",
        "runs/a/steps-000002.bin",
        "runs/c/hang-rank-1.json",
        "link",
    ],
)
def test_no_output_replaces_a_record_of_any_run(command, target):
    os.symlink("runs/c/run.json", "link")
    before = files()
    with pytest.raises(ScaleGuardError, match="the run's own files"):
        run(f"{command} {target}")
    assert files() == before


def test_a_hard_link_to_a_record_leaves_the_record_alone():
    os.link("runs/a/run.json", "page.html")
    run("report runs/a --html page.html")
    assert scaleguard.read_report("runs/a").steps == 60


@pytest.mark.parametrize(
    "words", [*(f"{w} links.json" for w in WRITERS[:3]), "report runs/a --html x --trace x"]
)
def test_no_output_replaces_a_probes_result_or_another_output(words):
    before = files()
    with pytest.raises(ScaleGuardError, match="choose another name"):
        run(words)
    assert files() == before


@pytest.mark.parametrize(
    "words",
    [
        "report ~/runs/a --html ~/out/file --probe ~/links.json",
        "report ~/runs/a --trace ~/out/file",
        "compare ~/runs --html ~/out/file",
        "compare ~/runs/a ~/runs/b --html file://{home}/out/file",
    ],
)
def test_the_home_folder_expands(words, home):
    run(words.format(home=home))
    assert (home / "out/file").stat().st_size and not Path("~").exists()


@pytest.mark.parametrize("url", ["s3://bucket/x", "gs://bucket/x"])
@pytest.mark.parametrize(
    "words", [*WRITERS, "report", "compare", "compare runs/a", "forecast", "forecast runs/a --probe"]
)
def test_a_command_refuses_a_url(words, url):
    before = files()
    with pytest.raises(ScaleGuardError, match=f"{url} is a URL"):
        run(f"{words} {url}")
    assert files() == before


@pytest.mark.parametrize("url", ["s3://bucket/x", Path("s3://bucket/x")], ids=repr)
def test_functions_and_options_know_a_url_even_as_a_path(url):
    for call in (scaleguard.read_report, lambda url: ScaleGuardHandler(output_dir=url)):
        with pytest.raises(ScaleGuardError, match="s3://bucket/x is a URL"):
            call(url)
    assert TensorBoardSink(url).log_dir == "s3://bucket/x"


def test_installing_scaleguard_does_not_bring_rich():
    """Lightning changes its progress bar and its model summary wherever rich is installed."""
    needed = [Requirement("scaleguard[lightning,ignite,tensorboard,clearml]")]
    for one in needed:
        for inner in map(Requirement, requires(one.name) or ()):
            wanted = not inner.marker or any(inner.marker.evaluate({"extra": e}) for e in one.extras or [""])
            if wanted and inner.name not in [known.name for known in needed]:
                needed.append(inner)
    names = {one.name.lower() for one in needed}
    assert {"click", "torch", "protobuf"} <= names and "rich" not in names

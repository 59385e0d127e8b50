"""A wheel and a git URL each install into a new environment, and run there outside the checkout."""

import json
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.launchers.launching import ROOT, command

pytestmark = pytest.mark.untimed

SOURCES = {"scaleguard": "scaleguard", "integrations": "scaleguard/integrations"}
SAMPLE_RUN = ROOT / "tests/storage/samples/format-1"
# The dependencies are this environment's, so nothing is fetched.
OFFLINE = "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"
TRAINING = """
import importlib.util, torch
from ignite.engine import Engine
from scaleguard.integrations.ignite import ScaleGuardHandler

assert importlib.util.find_spec("integrations") is None and importlib.util.find_spec("tests") is None
model = torch.nn.Linear(2, 1)
trainer = Engine(lambda _, batch: model(batch).sum().backward())
handler = ScaleGuardHandler(sinks=["tensorboard"]).attach(trainer)
trainer.run(torch.randn(9, 4, 2))
assert handler.report.steps == 9
"""


@pytest.fixture
def clone(tmp_path):
    """The working tree's package, as a git repository."""
    folder = tmp_path / "clone"
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Test"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True, capture_output=True, timeout=30)
    return folder


def install(what, clone):
    """Returns the new environment's folder of programs. The clone is gone afterwards."""
    environment = clone.with_name("environment")
    venv.create(environment, symlinks=True)
    [site] = environment.glob("lib/*/site-packages")
    # A plain path, so that the .pth files there, the editable install's among them, are not run.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = "-m", "pip", "install", "--ignore-installed", "--no-compile", *OFFLINE
    command(*pip, what, cwd=environment, python=environment / "bin/python")
    wanted = {
        Path(target, path.relative_to(clone / source))
        for source, target in SOURCES.items()
        for path in (clone / source).rglob("*")
        if path.is_file()
    }
    shutil.rmtree(clone)
    assert {path.relative_to(site) for path in (site / "scaleguard").rglob("*") if path.is_file()} == wanted
    [metadata] = site.glob("scaleguard-*.dist-info")
    assert {path.name for path in site.iterdir()} == {"dependencies.pth", "scaleguard", metadata.name}
    assert (metadata / "entry_points.txt").read_text().count("callbacks_factory") == 4
    return environment / "bin"


def test_a_wheel_built_from_the_source_archive_trains(clone, tmp_path):
    command("-m", "build", "--no-isolation", "--outdir", tmp_path, clone, cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    programs = install(wheel, clone)
    output = command("-c", TRAINING, cwd=tmp_path, python=programs / "python")
    assert "Training is not affected" not in output and list(tmp_path.glob("scaleguard_logs/**/*tfevents*"))


def test_a_git_url_gives_the_command_and_its_page(clone, tmp_path):
    programs = install(f"git+{clone.as_uri()}", clone)
    arguments = "report", SAMPLE_RUN, "--json", "--html", "page.html"
    output = command(*arguments, cwd=tmp_path, python=programs / "scaleguard")
    report = json.JSONDecoder().raw_decode(output[output.index("{") :])[0]
    assert report["steps"] == json.loads((SAMPLE_RUN / "report.json").read_text())["steps"]
    assert (ROOT / "scaleguard/present/page.css").read_text() in (tmp_path / "page.html").read_text()

"""The manual's snippets run, its links lead somewhere, and its generated parts are current."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

from scaleguard.cli import app
from scaleguard.diagnose.catalogue import reference
from tests.api_reference import api_reference
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.untimed

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *MANUAL]
GUIDES = [page for page in ROOT.glob("docs/*.md") if page.stem not in ("architecture", "overhead")]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_snippets(rank, pages):
    import lightning.pytorch as pl
    import torch
    from ignite.engine import create_supervised_trainer

    from scaleguard.integrations.lightning import ScaleGuardCallback
    from tests.support.simulated import Job

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch[0]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    loader = torch.utils.data.DataLoader([(torch.randn(2), torch.randn(1)) for _ in range(40)], 4)
    Job(2).write(Path("scaleguard_logs"), "known-good")
    for name, world_size in (("one-gpu", 1), ("four-gpus", 4)):
        Job(world_size).write(Path("logs") / name)
    ran = 0
    for page in pages:
        model = torch.nn.Linear(2, 1)
        optimizer, loss_fn = torch.optim.SGD(model.parameters()), torch.nn.MSELoss()
        names = {
            "model": model,
            "optimizer": optimizer,
            "loss_fn": loss_fn,
            "loader": loader,
            "module": Module(),
        }
        names |= {"Trainer": pl.Trainer, "ScaleGuardCallback": ScaleGuardCallback}
        names["engine"] = create_supervised_trainer(model, optimizer, loss_fn)
        for snippet in snippets(page):
            exec(compile(snippet, page.name, "exec"), names)
            ran += 1
            if isinstance(guard := names.get("guard"), ScaleGuardCallback) and guard.report is None:
                pl.Trainer(max_epochs=1, callbacks=[guard]).fit(Module(), loader)
                assert guard.report.samples_per_s and not [
                    note for note in guard.report.notes if "failed" in note
                ]
    return ran


def exported_names(rank, modules):
    return sorted(
        f"{module}.{name}" for module in modules for name in importlib.import_module(module).__all__
    )


def test_every_snippet_runs():
    assert run_ranks(run_snippets, 1, PAGES) == [sum(len(snippets(page)) for page in PAGES)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_rule_reference_is_current():
    assert (ROOT / "docs/reference/rules.md").read_text() == reference(), "run `make docs`"


def test_the_api_reference_is_current():
    assert (ROOT / "docs/reference/api.md").read_text() == api_reference(), "run `make docs`"


def test_the_api_reference_has_exactly_the_exported_names():
    integrations = [
        f"scaleguard.integrations.{path.parent.name}" for path in ROOT.glob("integrations/*/__init__.py")
    ]
    listed = re.findall(r"^## `(.*)`", api_reference(), re.MULTILINE)
    assert run_ranks(exported_names, 1, ["scaleguard", *integrations]) == [sorted(listed)]


def test_every_make_target_is_explained():
    targets = re.findall(r"^([a-z][\w-]*):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(targets) <= set(re.findall(r"`make ([\w-]+)", (ROOT / "CONTRIBUTING.md").read_text()))


def test_the_examples_import_only_what_is_public():
    public = re.findall(r"^## `(.*)`", api_reference(), re.MULTILINE)
    for example in ROOT.glob("examples/*.py"):
        text = example.read_text()
        assert not re.search(r"(from|import) tests\b", text), example.name
        for module, name in re.findall(r"from (scaleguard\S*) import (\w+)", text):
            assert f"{module}.{name}" in public, example.name


def test_every_option_and_page_is_listed():
    from scaleguard.integrations.ignite import ScaleGuardHandler

    options = (ROOT / "docs/reference/options.md").read_text().partition("\n## Commands")[0]
    listed = re.findall(r"^\| `(\w+)` \|", options, re.MULTILINE)
    assert listed == list(inspect.signature(ScaleGuardHandler).parameters)
    assert all(f"]({page.relative_to(ROOT)})" in PAGES[0].read_text() for page in PAGES[1:])


@pytest.mark.parametrize("command", app.commands)
def test_a_guide_shows_the_command_with_its_output(command):
    example = rf"^```sh\n[^`]*\bscaleguard {command}\b[^`]*^```\n\n```text\n\S"
    assert any(re.search(example, guide.read_text(), re.MULTILINE) for guide in GUIDES)


@pytest.mark.parametrize("command", app.commands)
def test_the_reference_lists_the_commands_flags(command):
    options = (ROOT / "docs/reference/options.md").read_text()
    row = re.search(rf"^\| \[`{command}\b.*?\) \|(.*)", options, re.MULTILINE)[1]
    flags = {flag for parameter in app.commands[command].params for flag in parameter.opts if "--" in flag}
    assert set(re.findall(r"--[\w-]+", row)) == flags

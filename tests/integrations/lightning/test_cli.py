"""The callback from LightningCLI's YAML and flags."""

import importlib
import sys

import pytest

from tests.launchers.launching import in_process, only_report
from tests.launchers.slow_job import QUIET

pytestmark = pytest.mark.untimed

CALLBACK = "scaleguard.integrations.lightning.ScaleGuardCallback"
YAML = f"""
trainer:
  callbacks:
    - class_path: {CALLBACK}
      init_args:
        output_dir: runs
        warmup_steps: 2
        hang_timeout: 60
        batch_size: 48
        summary: false
        sinks: []
        ignore: [slowdown, gc-pauses]
        thresholds: {{warning: 0.2, straggler.critical: 0.5}}
"""
FLAGS = [
    f"--trainer.callbacks+={CALLBACK}",
    "--trainer.callbacks.output_dir=runs",
    "--trainer.callbacks.warmup_steps=2",
    "--trainer.callbacks.batch_size=48",
    "--trainer.callbacks.summary=false",
    "--trainer.callbacks.sinks=[]",
    "--trainer.callbacks.ignore=[slowdown]",
]


def cli(package, *arguments):
    import torch

    class Module(importlib.import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.randn(8, 2))

    sys.argv = ["train.py", "fit", "--optimizer=SGD", "--optimizer.lr=0.1", *arguments]
    importlib.import_module(f"{package}.cli").LightningCLI(Module, trainer_defaults=QUIET)


def assert_options_arrived(folder, output):
    report = only_report(folder, writer="runs")
    assert (report.steps, report.warmup_steps, report.work.batch_size) == (8, 2, 48)
    assert "Run folder:" not in output


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_yaml(package, tmp_path):
    (tmp_path / "given.yaml").write_text(YAML)
    _, output = in_process(cli, tmp_path, package, "--config=given.yaml")
    assert_options_arrived(tmp_path, output)


def test_flags_and_the_config_that_they_save(tmp_path):
    _, output = in_process(cli, tmp_path, "lightning.pytorch", *FLAGS)
    assert_options_arrived(tmp_path, output)
    (again := tmp_path / "again").mkdir()
    _, output = in_process(cli, again, "lightning.pytorch", "--config=../config.yaml", SCALEGUARD=1)
    assert_options_arrived(again, output)

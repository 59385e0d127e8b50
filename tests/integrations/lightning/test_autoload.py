"""SCALEGUARD=1 and SCALEGUARD=0."""

import importlib

import pytest

from tests.launchers.launching import command, in_process, only_report, runs_under
from tests.launchers.slow_job import QUIET
from tests.support.jobs import TRAINERS, Job, run_job

pytestmark = pytest.mark.untimed

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
ON = {"SCALEGUARD": 1, "SCALEGUARD_OUTPUT_DIR": "automatic", "SCALEGUARD_SINKS": "none"}


def fit(package, by_hand=None):
    """Returns how many of our callbacks the Trainer was built with."""
    import torch

    from scaleguard.integrations.lightning import ScaleGuardCallback

    pl = importlib.import_module(package)
    own = [ScaleGuardCallback(output_dir="by-hand")] if by_hand else []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def configure_callbacks(self):
            return own if by_hand == "in the module" else []

    trainer = pl.Trainer(**QUIET, callbacks=own[:] if by_hand == "to the trainer" else None)
    count = sum(isinstance(callback, ScaleGuardCallback) for callback in trainer.callbacks)
    if by_hand == "appended":
        trainer.callbacks += own
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(8, 2)))
    assert trainer.global_step == 8
    return count


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("by_hand", [None, "to the trainer", "in the module", "appended"])
def test_the_job_is_measured_once_and_by_the_users_own_callback_if_any(package, by_hand, tmp_path):
    count, output = in_process(fit, tmp_path, package, by_hand, **ON)
    assert count == 1 and output.count("Run folder:") == 1
    assert only_report(tmp_path, writer="by-hand" if by_hand else "automatic").steps == 8


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"SCALEGUARD_OUTPUT_DIR": "runs"}, ""),
        ({"SCALEGUARD": 0}, ""),
        ({"SCALEGUARD": "please"}, "SCALEGUARD='please' has no effect"),
        (ON | {"SCALEGUARD_HANG_TIMEOUT": "soon"}, "stays off: SCALEGUARD_HANG_TIMEOUT='soon'"),
    ],
    ids=["unset", "off", "neither", "wrong option"],
)
def test_otherwise_the_job_trains_without_it(variables, said, tmp_path):
    count, output = in_process(fit, tmp_path, PACKAGES[0], **variables)
    assert count == 0 and not runs_under(tmp_path)
    assert said in output if said else "scaleguard" not in output.lower()


def test_without_the_variable_the_entry_points_import_nothing(tmp_path):
    script = f"""
import logging, sys, typing
from importlib.metadata import entry_points
points = [each for package in {PACKAGES} for each in entry_points(group=package + ".callbacks_factory", name="scaleguard")]
before = set(sys.modules)
print([each.load()() for each in points], *sorted(set(sys.modules) - before))
"""  # noqa: E501
    output = command("-c", script, cwd=tmp_path)
    assert (
        output.strip()
        == "[[], []] scaleguard scaleguard.imported scaleguard.integrations scaleguard.integrations.autoload"
    )


@pytest.mark.parametrize("trainer", TRAINERS)
def test_zero_turns_off_a_callback_or_handler_that_is_in_the_code(trainer, tmp_path):
    variables = {"SCALEGUARD": "0", "SCALEGUARD_HANG_TIMEOUT": "soon"}
    result = run_job(Job(trainer, steps=6, env=variables), tmp_path)
    assert result.report is None and not list(tmp_path.iterdir())
    assert len(result.ranks[0].step_starts) == 6 and result.said == [[], []]

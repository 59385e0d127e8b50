"""Lightning's own traps, in one process."""

import time

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset

from scaleguard.integrations.lightning import ScaleGuardCallback

pytestmark = pytest.mark.filterwarnings("ignore")


class Stream(IterableDataset):
    def __iter__(self):
        for _ in range(10):
            time.sleep(0.004)
            yield torch.randn(4, 3)


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def training_step(self, batch, batch_idx):
        time.sleep(0.006)
        self.log("value", 1.0, batch_size=4)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class NoLoss(Plain):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss if batch_idx % 2 else None


class Lbfgs(Plain):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2)


class FetchesItself(Plain):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])


class SkipsTheRest(Plain):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 9 else None


class TwoOptimizers(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD([parameter], 0.01) for parameter in self.parameters()]


def fit(module, tmp_path, logger=False, sinks=(), callbacks=()):
    guard = ScaleGuardCallback(output_dir=tmp_path / "runs", sinks=sinks, summary=False)
    quiet = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options = {"logger": logger, "log_every_n_steps": 1, "callbacks": [*callbacks, guard], **quiet}
    pl.Trainer(accelerator="cpu", max_epochs=2, **options).fit(module, DataLoader(Stream(), None))
    return guard.report


@pytest.mark.parametrize("module", [Plain, NoLoss, Lbfgs, FetchesItself, SkipsTheRest, TwoOptimizers])
def test_hooks_that_repeat_or_go_missing(module, tmp_path):
    report = fit(module(), tmp_path)
    phases = report.ranks[0].phases_ms
    # A step that fetches for itself learns of the stream's end only inside one more step.
    assert report.steps == (22 if module is FetchesItself else 20)
    assert (
        phases["data"] >= 3.3
        and phases["forward"] >= 5
        and phases["backward"] > 0
        and phases["optimizer"] > 0
    )


def test_a_slow_logger_is_named_and_tensorboard_lies_beside_its_logs(tmp_path):
    class Slow(CSVLogger):
        def log_metrics(self, *args, **kwargs):
            time.sleep(0.03)

    [finding, *_] = fit(Plain(), tmp_path, Slow(tmp_path), sinks=None).findings
    assert (finding.rule, finding.evidence["callback"]) == ("slow-callback", "Slow.log_metrics")
    assert list(tmp_path.glob("lightning_logs/version_0/*/events.out.tfevents.*"))


def test_what_other_callbacks_do_after_training_is_no_part_of_a_step(tmp_path):
    class Uploads(pl.Callback):
        def on_train_end(self, *_):
            time.sleep(0.5)

    assert fit(Plain(), tmp_path, callbacks=[Uploads()]).ranks[0].phases_ms["callbacks"] < 5


def test_a_trainer_inside_a_callback_does_not_end_the_run(tmp_path):
    class Probes(pl.Callback):
        def on_train_epoch_end(self, *_):
            pl.Trainer(accelerator="cpu", max_steps=2, barebones=True).fit(
                Plain(), DataLoader(Stream(), None)
            )

    assert fit(Plain(), tmp_path, callbacks=[Probes()]).steps == 20

"""The loggers and runs that a job has already, each read back by its own reader."""

import csv
import json
import time

import pytest
import torch
from torch.utils.data import DataLoader

from tests.launchers.launching import command, in_process
from tests.support.tiny import QUIET, Net, fit, slow_until

STEP_MS = "scaleguard/step/step_ms"
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}


def lightning_fit(folder, logger, steps, logs=True, resume=None, arrived=lambda: True, **options):
    import lightning.pytorch as pl

    from scaleguard.integrations.lightning import ScaleGuardCallback

    class Module(pl.LightningModule, Net):
        def training_step(self, batch):
            time.sleep(0.01)
            slow_until(arrived)
            loss = self.layer(batch).sum()
            if logs:
                self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    guard = ScaleGuardCallback(output_dir=folder / "runs", summary=False, **options)
    arguments = QUIET | {"logger": logger, "accumulate_grad_batches": 2, "log_every_n_steps": 5}
    trainer = pl.Trainer(accelerator="cpu", max_steps=steps, callbacks=[guard], **arguments)
    trainer.fit(Module(), DataLoader(torch.randn(20, 8)), ckpt_path=resume)
    trainer.save_checkpoint(folder / "last.ckpt")


def csv_steps(logger, name):
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return [int(row["step"]) for row in csv.DictReader(file) if row.get(name)]


def csv_logger(folder):
    from lightning.pytorch.loggers import CSVLogger

    class Counting(CSVLogger):
        calls, has_scalars = 0, False

        def log_metrics(self, metrics, step=None):
            self.calls += 1
            self.has_scalars |= STEP_MS in metrics
            super().log_metrics(metrics, step)

    return Counting(folder)


def test_a_csv_logger_gets_the_scalars_at_the_trainers_steps_with_one_more_call(tmp_path):
    first, resumed = csv_logger(tmp_path), csv_logger(tmp_path)
    lightning_fit(tmp_path, first, 40, arrived=lambda: first.has_scalars)
    lightning_fit(tmp_path, resumed, 80, resume=tmp_path / "last.ckpt", arrived=lambda: resumed.has_scalars)
    for logger, last in ((first, 40), (resumed, 80)):
        *steps, final = csv_steps(logger, STEP_MS)
        assert steps and steps == sorted(set(steps)) and set(steps) <= set(csv_steps(logger, "loss"))
        assert steps[0] > last - 40 and final == last and logger.calls == 40 // 5 + 1


def test_a_trainer_that_logs_nothing_gets_them_too(tmp_path):
    lightning_fit(
        tmp_path, logger := csv_logger(tmp_path), 40, logs=False, arrived=lambda: logger.has_scalars
    )
    steps = csv_steps(logger, STEP_MS)
    assert len(steps) > 1 and steps == sorted(set(steps)) and steps[-1] == 40


def test_no_sinks_means_none(tmp_path):
    lightning_fit(tmp_path, logger := csv_logger(tmp_path), 10, sinks=[])
    assert csv_steps(logger, "loss") and not csv_steps(logger, STEP_MS)


def test_tensorboard_gets_each_scalar_once(tmp_path):
    from lightning.pytorch.loggers import TensorBoardLogger
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    lightning_fit(tmp_path, TensorBoardLogger(tmp_path / "board"), 10)
    reader = EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "board")).Reload()
    tags = [tag for run in reader.Runs().values() for tag in run["scalars"] + run["tensors"]]
    assert "loss" in tags and len([tag for tag in tags if tag.endswith("step/step_ms")]) == 1


def in_wandb_and_mlflow(folder, kind):
    """Returns MLflow's steps by metric. The user logs to W&B at explicit steps, which must all be kept."""
    import mlflow
    import wandb

    mlflow.set_tracking_uri(address := (folder / "mlruns").as_uri())
    wandb.init(dir=folder)
    run_id, steps = mlflow.start_run().info.run_id, iter(range(40))

    def in_mlflow():
        return [metric.step for metric in mlflow.MlflowClient(address).get_metric_history(run_id, STEP_MS)]

    def after_step(_):
        time.sleep(0.02)
        slow_until(in_mlflow)
        wandb.log({"loss": 1.0}, step=next(steps))

    if kind == "lightning":
        from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

        loggers = [WandbLogger(), MLFlowLogger(tracking_uri=address, run_id=run_id)]
        lightning_fit(folder, loggers, 40, arrived=in_mlflow)
    elif kind == "transformers":
        from tests.integrations.transformers.test_callback import make_trainer, slowed_until

        arguments = {"max_steps": 40, "logging_steps": 5, "report_to": ["wandb", "mlflow"]}
        make_trainer(folder, {}, [slowed_until(in_mlflow)], **arguments)[0].train()
    else:
        fit(kind, torch.randn(40, 4, 8), folder / "runs", after_step=after_step, sinks=None)
    wandb.finish()
    wandb.teardown()
    return in_mlflow()


def wandb_rows(folder):
    [run] = folder.glob("wandb/offline-run-*")
    keys = "*loss,trainer/global_step,scaleguard/step/*,scaleguard/trainer_step"
    return json.loads(
        command("-m", "wandb", "leet", "history", "--keys", keys, run, cwd=folder, HOME=folder, **OFFLINE)
    )["rows"]


@pytest.mark.parametrize(
    ("kind", "loss", "axis"),
    [
        ("plain", "loss", "scaleguard/trainer_step"),
        ("ignite", "loss", "scaleguard/trainer_step"),
        ("lightning", "loss", "trainer/global_step"),
        ("transformers", "train/loss", "scaleguard/trainer_step"),
    ],
)
def test_wandb_and_mlflow(kind, loss, axis, tmp_path):
    in_mlflow, output = in_process(in_wandb_and_mlflow, tmp_path, tmp_path, kind, HOME=tmp_path, **OFFLINE)
    rows = wandb_rows(tmp_path)
    assert "Training is not affected" not in output
    assert len([row for row in rows if loss in row]) == (40 if kind in ("plain", "ignite") else 8)
    for steps in (in_mlflow, [row[axis] for row in rows if STEP_MS in row]):
        assert len(steps) > 1 and steps == sorted(set(steps)) and steps[-1] == 40

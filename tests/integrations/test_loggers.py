"""The loggers and runs that a job has already, each read back by its own reader."""

import csv
import json
import time

import pytest
import torch
from torch.utils.data import DataLoader

from scaleguard import Sink
from scaleguard.autostart.environment import switched_on
from tests.launchers.launching import ROOT, command, in_process
from tests.support.automatic import switch_on
from tests.support.tiny import QUIET, Net, fit, slow_until

pytestmark = pytest.mark.untimed

STEP_MS, AXIS = "scaleguard/step/step_ms", "scaleguard/trainer_step"
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}


def lightning_fit(
    folder, logger, steps, logs=True, each_step=lambda: None, resume=None, arrived=lambda: True, **options
):
    import lightning.pytorch as pl

    from scaleguard.integrations.lightning import ScaleGuardCallback

    class Module(pl.LightningModule, Net):
        def training_step(self, batch):
            time.sleep(0.01)
            slow_until(arrived)
            each_step()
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
    pytest.importorskip("wandb", "0.32", reason="this wandb has no command that reads an offline run")
    [run] = folder.glob("wandb/offline-run-*")
    keys = "*loss,scaleguard/step/*,scaleguard/trainer_step"
    return json.loads(
        command("-m", "wandb", "leet", "history", "--keys", keys, run, cwd=folder, HOME=folder, **OFFLINE)
    )["rows"]


@pytest.mark.parametrize("kind", ["plain", "ignite", "lightning", "transformers"])
def test_wandb_and_mlflow(kind, tmp_path):
    loss = "train/loss" if kind == "transformers" else "loss"
    in_mlflow, output = in_process(in_wandb_and_mlflow, tmp_path, tmp_path, kind, HOME=tmp_path, **OFFLINE)
    rows = wandb_rows(tmp_path)
    assert "Training is not affected" not in output
    assert len([row for row in rows if loss in row]) == (40 if kind in ("plain", "ignite") else 8)
    for steps in (in_mlflow, [row[AXIS] for row in rows if STEP_MS in row]):
        assert len(steps) > 1 and steps == sorted(set(steps)) and steps[-1] == 40


class Counts(Sink):
    updates = 0

    def write(self, update):
        self.updates += update.trainer_step > 12


def logging_to_wandb_at_its_own_steps(folder):
    import wandb
    from lightning.pytorch.loggers import WandbLogger

    def each_step():
        if (step := next(steps)) % 10 == 9:
            logger.experiment.log({"loss": 1.0}, step=step // 10)

    logger, steps, counts = WandbLogger(save_dir=folder), iter(range(80)), Counts()
    options = {"sinks": ["loggers", counts], "arrived": lambda: counts.updates > 1}
    lightning_fit(folder, logger, 40, logs=False, each_step=each_step, **options)
    wandb.finish()
    wandb.teardown()


def test_a_module_that_logs_to_wandb_by_epoch_keeps_every_row(tmp_path):
    in_process(logging_to_wandb_at_its_own_steps, tmp_path, tmp_path, HOME=tmp_path, **OFFLINE)
    rows = wandb_rows(tmp_path)
    assert [(row["_step"], "loss" in row) for row in rows] == [(epoch, True) for epoch in range(8)]
    assert rows[-1][AXIS] == 40 and sum(STEP_MS in row for row in rows) > 1


def test_a_logger_that_keeps_one_step_is_never_called_by_us(tmp_path):
    logger = csv_logger(tmp_path)
    logger.__class__ = type("DVCLiveLogger", (type(logger),), {})
    lightning_fit(tmp_path, logger, 40, arrived=lambda: logger.has_scalars)
    assert logger.calls == 40 // 5 and logger.has_scalars


def syncing_tensorboard(folder):
    import wandb

    wandb.init(dir=folder, sync_tensorboard=True)
    from torch.utils.tensorboard import SummaryWriter

    writer, steps = SummaryWriter(folder / "board"), iter(range(40))
    fit(
        "plain",
        torch.randn(40, 4, 8),
        folder / "runs",
        after_step=lambda _: writer.add_scalar("loss", 1, next(steps)),
        sinks=None,
    )
    writer.close()
    wandb.finish()
    wandb.teardown()


def test_wandb_gets_our_figures_while_it_syncs_tensorboard(tmp_path):
    in_process(syncing_tensorboard, tmp_path, tmp_path, HOME=tmp_path, **OFFLINE)
    rows = wandb_rows(tmp_path)
    assert (
        sum("loss" in row for row in rows) == 40 and [row[AXIS] for row in rows if STEP_MS in row][-1] == 40
    )


def found_loop_that_closes_its_trackers(folder):
    import mlflow
    import wandb

    switch_on(folder / "runs", sinks="")
    mlflow.set_tracking_uri((folder / "mlruns").as_uri())
    mlflow.config.enable_async_logging()
    with mlflow.start_run(), wandb.init(dir=folder):
        mlflow.log_metric("loss", 1.0)
        fit("plain", DataLoader(torch.randn(160, 8), 4))
    wandb.teardown()


def test_a_found_loops_last_report_reaches_trackers_that_it_closes(tmp_path):
    _, output = in_process(found_loop_that_closes_its_trackers, tmp_path, tmp_path, HOME=tmp_path, **OFFLINE)
    assert wandb_rows(tmp_path)[-1][AXIS] == 40 and "Training is not affected" not in output
    assert last_in_mlflow(tmp_path) == 40


def last_in_mlflow(folder):
    [history] = folder.glob(f"mlruns/*/*/metrics/{STEP_MS}")
    return int(history.read_text().split()[-1])


FLUSHES = """
import mlflow, torch
from tests.support.tiny import fit

mlflow.set_tracking_uri("mlruns")
mlflow.config.enable_async_logging()
with mlflow.start_run():
    fit("plain", torch.utils.data.DataLoader(torch.randn(160, 8), 4))
    mlflow.log_metric("loss", 1.0)
"""


def test_a_found_loop_that_ends_at_exit_logs_after_mlflows_last_flush(tmp_path):
    variables = switched_on({"PYTHONPATH": str(ROOT)}) | OFFLINE
    output = command("-c", FLUSHES, cwd=tmp_path, HOME=tmp_path, **variables)
    assert last_in_mlflow(tmp_path) == 40 and "Training is not affected" not in output

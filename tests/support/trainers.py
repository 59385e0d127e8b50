"""Builds a `Job`'s training under Lightning or Ignite, inside one rank."""

import contextlib
import importlib
import os
import time

import torch
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from tests.support.jobs import Trained
from tests.support.workload import Network, Optimizer, Plan, make_loader, sync_metric


def build(job, rank, output_dir):
    return (IgniteTraining if job.trainer == "ignite" else LightningTraining)(job, rank, output_dir)


class Training:
    def __init__(self, job, rank, output_dir):
        torch.manual_seed(0)
        if job.cores:
            for thread in os.listdir("/proc/self/task"):
                os.sched_setaffinity(int(thread), job.cores)
        self.job, self.plan = job, Plan(job, rank)
        self.network, self.loader = Network(self.plan), make_loader(self.plan)
        self.garbage = [[index] for index in range(job.garbage)]
        self.guarded = job.guarded is None or rank in job.guarded
        self.options = {"output_dir": output_dir, "sinks": [], **job.options}
        self.guard = None
        self.fetches, self.starts, self.ended_at = [], [], 0.0

    def fetch_begins(self):
        self.fetches.append(time.time())

    def step_begins(self):
        self.plan.step = len(self.starts)
        self.starts.append(time.perf_counter())

    def epoch_ends(self):
        self.ended_at = time.time()

    def run(self):
        self.fit()
        returned_at = time.time()
        weights = b"".join(p.detach().numpy().tobytes()[:4096] for p in self.network.parameters())
        report = self.guard.report if self.guard else None
        return Trained(report, self.starts, self.ended_at, returned_at, weights, self.fetches)


class IgniteTraining(Training):
    def __init__(self, job, rank, output_dir):
        from ignite.engine import Engine, Events
        from ignite.handlers import Checkpoint

        from scaleguard.integrations.ignite import ScaleGuardHandler

        super().__init__(job, rank, output_dir)
        plan, model = self.plan, self.network
        wrapped = job.world_size > 1 and job.wrapper != "none"
        if wrapped:
            model = DistributedDataParallel(model, find_unused_parameters=job.find_unused)
        self.model = model
        optimizer = Optimizer(model.parameters(), plan)

        def step(engine, batch):
            self.step_begins()
            plan.pause("to_device", step=plan.step)
            updates = engine.state.iteration % job.accumulate == 0
            quiet = wrapped and job.no_sync and not updates
            with model.no_sync() if quiet else contextlib.nullcontext():
                loss = mse_loss((model.module if job.wrapper == "bypassed" else model)(batch[0]), batch[1])
                sync_metric(job)
                loss.backward()
            if updates:
                optimizer.step()
                optimizer.zero_grad()
            plan.pause("other")

        def planted_handler():
            plan.pause("callbacks")

        self.engine = engine = Engine(step)
        engine.add_event_handler(Events.ITERATION_COMPLETED, planted_handler)
        if every := plan.interval("validation"):
            evaluator = Engine(lambda *_: plan.pause("validation"))
            engine.add_event_handler(Events.ITERATION_COMPLETED(every=every), lambda: evaluator.run([0]))
        if every := plan.interval("checkpoint"):

            def save(checkpoint, filename, metadata=None):
                plan.pause("checkpoint")

            saver = Checkpoint({"model": model}, save, n_saved=None, save_on_rank=rank)
            engine.add_event_handler(Events.ITERATION_COMPLETED(every=every), saver)
        engine.add_event_handler(Events.GET_BATCH_STARTED, self.fetch_begins)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self.epoch_ends)
        if self.guarded:
            self.guard = ScaleGuardHandler(**self.options).attach(engine)

    def fit(self):
        with torch.autograd.set_detect_anomaly(self.job.anomaly):
            self.engine.run(self.loader, max_epochs=self.job.epochs)


class LightningTraining(Training):
    def __init__(self, job, rank, output_dir):
        from scaleguard.integrations.lightning import ScaleGuardCallback

        super().__init__(job, rank, output_dir)
        self.pl = pl = importlib.import_module(
            "lightning.pytorch" if job.trainer == "lightning" else job.trainer
        )
        plan, training = self.plan, self

        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.network = training.network
                self.automatic_optimization = job.no_sync

            def on_after_batch_transfer(self, batch, _):
                if self.trainer.training:
                    plan.pause("to_device", step=len(training.starts))
                return batch

            def training_step(self, batch, index):
                training.step_begins()
                loss = mse_loss(self.network(batch[0]), batch[1])
                if job.synced_bytes == 4:
                    self.log("loss", loss, sync_dist=True)
                else:
                    sync_metric(job)
                if self.automatic_optimization:
                    return loss
                self.manual_backward(loss)
                if (index + 1) % job.accumulate == 0:
                    self.optimizers().step()
                    self.optimizers().zero_grad()

            def validation_step(self, batch, _):
                plan.pause("validation")

            def on_save_checkpoint(self, _):
                plan.pause("checkpoint")

            def on_train_epoch_end(self):
                training.epoch_ends()

            def configure_optimizers(self):
                return Optimizer(self.parameters(), plan)

        class Planted(pl.Callback):
            def on_train_batch_end(self, *_):
                plan.pause("callbacks")

        class Precision(pl.plugins.Precision):
            def convert_input(self, data):
                plan.pause("other", step=len(training.starts))
                return data

        class Strategy(pl.strategies.DDPStrategy):
            def training_step(self, *args):
                skips = job.wrapper in ("none", "bypassed")
                return (self.lightning_module if skips else super()).training_step(*args)

        self.module, self.validation_batches = Module(), 1
        callbacks = [Planted()]
        if self.guarded:
            self.guard = ScaleGuardCallback(**self.options)
            callbacks.insert(rank % 2, self.guard)
        if every := plan.interval("checkpoint"):
            callbacks.append(pl.callbacks.ModelCheckpoint(every_n_train_steps=every, save_weights_only=True))
        devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.arguments = {
            "accelerator": "cpu",
            "devices": devices,
            "num_nodes": job.world_size // devices,
            "strategy": Strategy(find_unused_parameters=job.find_unused) if job.world_size > 1 else "auto",
            "plugins": [Precision()],
            "callbacks": callbacks,
            "max_epochs": job.epochs,
            "accumulate_grad_batches": job.accumulate if job.no_sync else 1,
            "val_check_interval": plan.interval("validation"),
            "limit_val_batches": 1 if plan.interval("validation") else 0,
            "num_sanity_val_steps": 0,
            "detect_anomaly": job.anomaly,
            "use_distributed_sampler": False,
            "enable_checkpointing": bool(every),
            "logger": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }

    def fit(self, **options):
        self.trainer = self.pl.Trainer(**self.arguments)
        loop = self.trainer.fit_loop.epoch_loop

        def advance(*args):  # no hook comes before the broadcast that opens a step
            self.fetch_begins()
            type(loop).advance(loop, *args)

        loop.advance = advance
        self.trainer.fit(
            self.module, self.loader, torch.utils.data.DataLoader(range(self.validation_batches)), **options
        )

"""Builds a `Job`'s training under Lightning, under Ignite or as a plain loop, inside one rank."""

import contextlib
import importlib
import os
import time
from pathlib import Path

import torch
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from scaleguard.background.threads import running
from tests.support.jobs import WARMUP_STEPS, Trained
from tests.support.workload import Network, Optimizer, Plan, make_loader, sync_metric


def build(job, rank, output_dir):
    kind = {"ignite": IgniteTraining, "plain": PlainTraining}.get(job.trainer, LightningTraining)
    return kind(job, rank, output_dir)


def withheld_ms():
    """By the kernel's count: how long the job's threads have queued for a core, and what the hypervisor
    took."""
    ours = {str(thread.native_id) for thread in running.copy().values()}
    total = int(Path("/proc/stat").read_text().split()[8]) * 1000 / os.sysconf("SC_CLK_TCK")
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread has ended, or the kernel keeps no such count.
            total += int((task / "schedstat").read_text().split()[1]) / 1e6 * (task.name not in ours)
    return total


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
        self.fetches, self.starts, self.ended_at, self.withheld = [], [], 0.0, []

    def fetch_begins(self):
        self.fetches.append(time.time())

    def step_begins(self):
        self.plan.step = len(self.starts)
        if self.plan.step in (WARMUP_STEPS, self.job.steps * self.job.epochs - 1):
            self.withheld.append(withheld_ms())
        self.starts.append(time.perf_counter())

    def epoch_ends(self):
        self.ended_at = time.time()

    def run(self):
        self.fit()
        returned_at = time.time()
        weights = b"".join(p.detach().numpy().tobytes()[:4096] for p in self.network.parameters())
        report = self.guard.report if self.guard else None
        steps = max(len(self.starts) - 1 - WARMUP_STEPS, 1)
        withheld = (self.withheld[-1] - self.withheld[0]) / steps if self.withheld else 0.0
        return Trained(report, self.starts, self.ended_at, returned_at, weights, self.fetches, withheld)


class OwnStepTraining(Training):
    """The step is written out, as in Ignite and in a plain loop."""

    def __init__(self, job, rank, output_dir):
        super().__init__(job, rank, output_dir)
        self.model = self.network
        if job.world_size > 1 and job.wrapper != "none":
            self.model = DistributedDataParallel(self.network, find_unused_parameters=job.find_unused)
        self.optimizer = Optimizer(self.model.parameters(), self.plan)

    def step(self, _, batch):
        job, plan, model = self.job, self.plan, self.model
        self.step_begins()
        plan.pause("to_device", step=plan.step)
        updates = len(self.starts) % job.accumulate == 0
        quiet = model is not self.network and job.no_sync and not updates
        with model.no_sync() if quiet else contextlib.nullcontext():
            loss = mse_loss((model.module if job.wrapper == "bypassed" else model)(batch[0]), batch[1])
            plan.pause("loss")
            sync_metric(job)
            loss.backward()
        if updates:
            self.optimizer.step()
            self.optimizer.zero_grad()
        plan.pause("other")


class PlainTraining(OwnStepTraining):
    def fit(self):
        import scaleguard

        watching = scaleguard.watch(self.model, **self.options) if self.guarded else contextlib.nullcontext()
        with torch.autograd.set_detect_anomaly(self.job.anomaly), watching as self.guard:
            for _ in range(self.job.epochs):
                self.fetch_begins()
                for batch in self.guard.steps(self.loader) if self.guard else self.loader:
                    self.step(None, batch)
                    self.beside_the_step()
                    self.fetch_begins()
                self.fetches.pop()
                self.epoch_ends()

    def beside_the_step(self):
        for phase, name in (("callbacks", "planted_block"), ("validation",) * 2, ("checkpoint",) * 2):
            if (every := self.plan.interval(phase)) and (
                phase == "callbacks" or len(self.starts) % every == 0
            ):
                with self.guard.phase(name) if self.guard else contextlib.nullcontext():
                    self.plan.pause(phase)


class IgniteTraining(OwnStepTraining):
    def __init__(self, job, rank, output_dir):
        from ignite.engine import Engine, Events
        from ignite.handlers import Checkpoint

        from scaleguard.integrations.ignite import ScaleGuardHandler

        super().__init__(job, rank, output_dir)
        plan, model = self.plan, self.model

        def planted_handler():
            plan.pause("callbacks")

        self.engine = engine = Engine(self.step)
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
                plan.pause("loss")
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
                if training.module.training:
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

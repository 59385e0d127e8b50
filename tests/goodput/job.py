"""A job that resumes from its checkpoints, and meets the faults that it is told to: job.py FOLDER

FOLDER/plan.json gives the fields of `Plan`. Rank 0 notes in FOLDER/steps.log when each step ran.
"""

import json
import os
import signal
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

import scaleguard


@dataclass
class Plan:
    trainer: str = "watch"  # or "unchanged", "lightning", "ignite" or "transformers"
    optimizer: str = "Adam"
    steps: int = 100
    step_s: float = 0.03
    save_every: int = 20
    save_s: float = 0.1
    faults: list = field(default_factory=list)  # of each attempt in turn: "kill" or "hang", its step and rank
    options: dict = field(default_factory=dict)


def stopwatch(folder):
    """The seconds in the last run of each step, and how many steps ran again."""
    rows = [line.split() for line in (Path(folder) / "steps.log").read_text().splitlines()]
    last = {step: float(seconds) for step, seconds in rows}
    return sum(last.values()), len(rows) - len(last)


class Training:
    def __init__(self, folder):
        self.folder, self.plan = folder, Plan(**json.loads((folder / "plan.json").read_text()))
        self.rank, self.world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.attempt = len(list(folder.glob("fault-*")))
        self.checkpoint, self.log = folder / "last.pt", (folder / "steps.log").open("a", buffering=1)
        self.options = {"output_dir": folder / "runs", "sinks": [], "summary": False} | self.plan.options
        if self.world_size > 1:
            # gloo would meet the old addresses in the store that torchrun keeps.
            store = next(dist.rendezvous("env://"))[0]
            store = dist.PrefixStore(f"attempt-{self.attempt}", store)
            dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
        self.net = torch.nn.Linear(8, 1)
        self.optimizer = getattr(torch.optim, self.plan.optimizer)(self.net.parameters(), lr=0.01)
        self.began = None

    def loader(self, steps):
        generator = torch.Generator().manual_seed(self.rank)
        return DataLoader(TensorDataset(torch.randn(4 * steps, 8, generator=generator)), batch_size=4)

    def loss(self, model, batch, done):
        self.began = self.began or time.perf_counter()
        for kind, step, rank in self.plan.faults[self.attempt : self.attempt + 1]:
            if (step, rank) == (done, self.rank):
                (self.folder / f"fault-{self.attempt}").touch()
                os.kill(os.getpid(), signal.SIGKILL) if kind == "kill" else time.sleep(600)
        time.sleep(self.plan.step_s)
        return model(batch[0]).square().mean()

    def step_done(self, done, save):
        if self.rank == 0:
            print(done, time.perf_counter() - self.began, file=self.log)
        if done % self.plan.save_every == 0:
            save()
        self.began = time.perf_counter()

    def save(self, **state):
        if self.rank == 0:
            state |= {"net": self.net.state_dict(), "optimizer": self.optimizer.state_dict()}
            torch.save(state | {"slow": Slow(self.plan.save_s)}, self.checkpoint)
        if self.world_size > 1:
            dist.barrier()

    def restored(self):
        if not self.checkpoint.exists():
            return 0
        state = torch.load(self.checkpoint)
        self.net.load_state_dict(state["net"])
        self.optimizer.load_state_dict(state["optimizer"])
        return state["done"]

    def wrapped(self):
        return torch.nn.parallel.DistributedDataParallel(self.net) if self.world_size > 1 else self.net

    def update(self, model, batch, done):
        self.optimizer.zero_grad()
        self.loss(model, batch, done).backward()
        self.optimizer.step()
        self.step_done(done + 1, lambda: self.save(done=done + 1))

    def watch(self, guarded=True):
        first, model = self.restored(), self.wrapped()
        loader = self.loader(self.plan.steps - first)
        with scaleguard.watch(model, **self.options) if guarded else nullcontext() as guard:
            for done, batch in enumerate(guard.steps(loader) if guarded else loader, first):
                self.update(model, batch, done)

    def unchanged(self):
        self.watch(guarded=False)

    def ignite(self):
        from ignite.engine import Engine

        from scaleguard.integrations.ignite import ScaleGuardHandler

        first, model = self.restored(), self.wrapped()
        engine = Engine(lambda engine, batch: self.update(model, batch, engine.state.iteration - 1))
        engine.load_state_dict({"iteration": first, "epoch_length": self.plan.steps, "max_epochs": 1})
        ScaleGuardHandler(**self.options).attach(engine)
        engine.run(self.loader(self.plan.steps))

    def lightning(self):
        import lightning

        from scaleguard.integrations.lightning import ScaleGuardCallback

        job = self

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = job.net

            def training_step(self, batch):
                return job.loss(self.net, batch, self.global_step)

            def on_train_batch_end(self, *_):
                job.step_done(self.global_step, lambda: self.trainer.save_checkpoint(job.checkpoint))

            def on_save_checkpoint(self, checkpoint):
                checkpoint["slow"] = Slow(job.plan.save_s)

            def configure_optimizers(self):
                return job.optimizer

        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=self.world_size,
            strategy="ddp" if self.world_size > 1 else "auto",
            max_steps=self.plan.steps,
            callbacks=[ScaleGuardCallback(**self.options)],
            use_distributed_sampler=False,
            **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False),
        )
        resumed = self.checkpoint if self.checkpoint.exists() else None
        trainer.fit(Module(), self.loader(self.plan.steps), ckpt_path=resumed)

    def transformers(self):
        import transformers

        from scaleguard.integrations.transformers import ScaleGuardCallback

        job = self

        class Trainer(transformers.Trainer):
            def compute_loss(self, model, inputs, **_):
                return job.loss(model, [inputs["x"]], self.state.global_step)

        class Stopwatch(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                job.step_done(state.global_step, lambda: None)

            def on_save(self, *_, **__):
                job.began = time.perf_counter()

        arguments = transformers.TrainingArguments(
            self.folder / "saved",
            use_cpu=True,
            max_steps=self.plan.steps,
            save_steps=self.plan.save_every,
            per_device_train_batch_size=4,
            remove_unused_columns=False,
            report_to=[],
            disable_tqdm=True,
            ddp_find_unused_parameters=False,
        )
        data = [{"x": row} for row in torch.randn(400, 8, generator=torch.Generator().manual_seed(0))]
        callbacks = [ScaleGuardCallback(**self.options), Stopwatch()]
        trainer = Trainer(self.net, arguments, train_dataset=data, callbacks=callbacks)
        trainer.train(resume_from_checkpoint=any(self.folder.glob("saved/checkpoint-*")))


class Slow:
    """It takes its time to be saved, and loads as an empty set."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __reduce__(self):
        time.sleep(self.seconds)
        return set, ()


def main(folder):
    training = Training(Path(folder))
    getattr(training, training.plan.trainer)()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])

"""Real jobs whose data, validation, weights or memory are set up wrongly, and their sound look-alikes.

    run_job(WorkJob("ignite", loader="no set_epoch"), tmp_path, train)

Each field of `WorkJob` names an entry of one of the tables here.
"""

import contextlib
import importlib
import itertools
import random
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from tests.support.jobs import Job, Trained
from tests.support.tiny import QUIET

LEAK_BYTES = 2_000_000


@dataclass(frozen=True)
class WorkJob(Job):
    steps: int = 8
    epochs: int = 3
    forward_ms: float = 0
    backward_ms: float = 10
    loader: str = "sharded"
    validation: str | None = None
    validation_ms: float = 10  # for each batch
    weights: str = "all trained"
    memory: tuple[str | None, ...] = ()  # by rank: "leak", "cache", "worker leak" or "shared pages"
    sample_ms: float = 0  # the time to prepare one sample of a stream


class Rows(Dataset):
    """Adds noise on each access, as augmentation does."""

    def __init__(self, count, noise=0.1):
        self.rows, self.noise = torch.randn(count, 8, generator=torch.Generator().manual_seed(count)), noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return (self.rows[index] + self.noise * torch.randn(8),)


class OwnFiles(Rows):
    def __init__(self, count, rank, world_size):
        super().__init__(count)
        self.rows = [row.clone() for row in self.rows][rank::world_size]
        self.files = [f"images/{index}.png" for index in range(count)][rank::world_size]


class Hungry(Rows):
    """Takes memory in whichever process reads it."""

    def __init__(self, count, job, how):
        super().__init__(count)
        self.kept, self.how, self.floats = [], how, LEAK_BYTES // 4 // job.batch
        if how == "shared pages":
            self.shared = torch.ones(count * job.epochs // job.world_size, self.floats).share_memory_()
            self.inherited = torch.ones(self.shared.shape)

    def __getitem__(self, index):
        if self.how == "shared pages":
            at = len(self.kept) % len(self.shared)
            self.kept.append(float(self.shared[at].sum() + self.inherited[at].sum()))
        elif self.how == "worker leak":
            self.kept.append(torch.ones(self.floats))
        return super().__getitem__(index)


class Stream(IterableDataset):
    def __init__(self, job, rank):
        self.rows, self.rank, self.world_size = Rows(total(job)).rows, rank, job.world_size
        self.sample_s = job.sample_ms / 1000

    def prepare(self, row):
        time.sleep(self.sample_s)
        return (row,)

    def __iter__(self):
        return map(self.prepare, self.rows)


class PreparesAll(Stream):
    def __iter__(self):
        for index, row in enumerate(self.rows):
            sample = self.prepare(row)
            if index % self.world_size == self.rank:
                yield sample


class PreparesItsOwn(Stream):
    def __iter__(self):
        for index, row in enumerate(self.rows):
            if index % self.world_size == self.rank:
                yield self.prepare(row)


class LogsOnRankZero(Stream):
    """Every rank reads the same, so Accelerate's split is the only one."""

    def __iter__(self):
        for index, row in enumerate(self.rows):
            if index % 100 == 0 and self.rank == 0:
                print("read", index)
            yield (row,)


class Augments(Stream):
    def __iter__(self):
        return ((row + torch.randn(8),) for row in self.rows)


class AugmentsByItself(Stream):
    def __iter__(self):
        own = torch.Generator().manual_seed(self.rank)
        return ((row + torch.randn(8, generator=own), index) for index, row in enumerate(self.rows))


class ShuffledStream(Stream):
    passes, reseeds, shuffle = 0, True, True

    def __iter__(self):
        own = list(self.rows[self.rank :: self.world_size])
        random.Random(0 if self.reseeds else self.passes).shuffle(own)
        self.passes += 1
        return ((row,) for row in own)


class FreshlyShuffledStream(ShuffledStream):
    reseeds = False


class Chosen:
    """A sampler of the user's own."""

    def __init__(self, choose, count):
        self.choose, self.count = choose, count

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(self.choose())


class OwnSampler:
    """It stores a rank and a world size. It splits by them only if `parts` says so."""

    def __init__(self, count, rank, world_size, parts, seed=None):
        self.count, self.rank, self.world_size, self.parts, self.seed = count, rank, world_size, parts, seed

    def __len__(self):
        return self.count // self.parts

    def __iter__(self):
        own = list(range(self.rank % self.parts, self.count, self.parts))
        return iter(own if self.seed is None else random.Random(self.seed).sample(own, len(own)))


class ForgetsTheEpoch(DistributedSampler):
    def set_epoch(self, epoch):
        pass


def total(job):
    return job.steps * job.batch * job.world_size


def sharded(dataset, **options):
    return dataset, DistributedSampler(dataset, **options)


def reseeded(job, rank):
    """The shuffle's generator is seeded anew whenever a pass begins."""

    class Reseeded(RandomSampler):
        def __iter__(self):
            self.generator = torch.Generator().manual_seed(0)
            return super().__iter__()

    own = Subset(Rows(total(job)), range(rank, total(job), job.world_size))
    return own, Reseeded(own)


# Each gives a data set and its sampler. `n` is the number of samples that the ranks read in an epoch.
LOADERS = {
    "sharded": lambda job, rank, n: sharded(Rows(n)),
    "unshuffled": lambda job, rank, n: sharded(Rows(n), shuffle=False),
    "drop_last": lambda job, rank, n: sharded(Rows(n + job.batch * job.world_size - 1), drop_last=True),
    "a training split": lambda job, rank, n: sharded(Subset(Rows(2 * n), range(n))),
    "own shards": lambda job, rank, n: (Rows(n), range(rank, n, job.world_size)),
    "own shards of a split": lambda job, rank, n: (
        Rows(n * 5 // 4),
        SubsetRandomSampler(range(rank, n, job.world_size)),
    ),
    "own draws": lambda job, rank, n: (
        Rows(n),
        Chosen(lambda: random.choices(range(n), k=n // job.world_size), n // job.world_size),
    ),
    "weighted": lambda job, rank, n: (Rows(4 * n), WeightedRandomSampler([1] * 4 * n, n // job.world_size)),
    "a fresh stream": lambda job, rank, n: (FreshlyShuffledStream(job, rank), None),
    "an own sampler": lambda job, rank, n: (Rows(n), OwnSampler(n, rank, 8, job.world_size)),
    "an own sampler with one seed": lambda job, rank, n: (Rows(n), OwnSampler(n, rank, 8, job.world_size, 7)),
    "an own sampler with too many parts": lambda job, rank, n: (Rows(2 * n), OwnSampler(2 * n, rank, 4, 4)),
    "prepares its own": lambda job, rank, n: (PreparesItsOwn(job, rank), None),
    "prepares all": lambda job, rank, n: (PreparesAll(job, rank), None),
    "no set_epoch": lambda job, rank, n: (rows := Rows(n), ForgetsTheEpoch(rows)),
    "reseeded": lambda job, rank, n: reseeded(job, rank),
    "a reseeded stream": lambda job, rank, n: (ShuffledStream(job, rank), None),
    "too many shards": lambda job, rank, n: sharded(Rows(2 * n), num_replicas=2 * job.world_size, rank=rank),
    "a seed for each rank": lambda job, rank, n: sharded(Rows(n), seed=1000 * rank),
    "another data set's sampler": lambda job, rank, n: (Rows(2 * n), DistributedSampler(Rows(n))),
    "a subset split again": lambda job, rank, n: sharded(
        Subset(Rows(n * job.world_size), range(rank, n * job.world_size, job.world_size))
    ),
    "a slice split again": lambda job, rank, n: sharded(
        TensorDataset(Rows(n * job.world_size).rows[rank :: job.world_size])
    ),
    "own files split again": lambda job, rank, n: sharded(OwnFiles(n * job.world_size, rank, job.world_size)),
    "random rows for each rank": lambda job, rank, n: sharded(TensorDataset(torch.randn(n, 8))),
    "own shards with gaps": lambda job, rank, n: (Rows(2 * n), range(rank, 2 * n, 2 * job.world_size)),
}
VALIDATION = {
    "whole": lambda job, rank, n: (Rows(n, noise=0), None),
    "whole and shuffled": lambda job, rank, n: (rows := Rows(n), RandomSampler(rows)),
    "a whole stream": lambda job, rank, n: (Stream(job, rank), None),
    "sharded": lambda job, rank, n: sharded(Rows(n, noise=0), shuffle=False),
    "own subset": lambda job, rank, n: (Subset(Rows(n, noise=0), range(rank, n, job.world_size)), None),
    "skips the others' batches": lambda job, rank, n: (Rows(n, noise=0), None),
    "limited": lambda job, rank, n: (Rows(4 * n, noise=0), None),
}


class Network(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.body, self.head, self.backward_s = nn.Linear(8, 8), nn.Linear(8, 1), job.backward_ms / 1000
        self.body.requires_grad_(job.weights not in ("frozen", "unfrozen late", "reduced by hand"))

    def forward(self, x):
        y = self.head(self.body(x))
        if y.requires_grad:
            y.register_hook(lambda _: time.sleep(self.backward_s))
        return y


class Work:
    """What a job does, apart from its trainer."""

    def __init__(self, job, rank):
        torch.manual_seed(0)
        self.job, self.rank, self.network = job, rank, Network(job)
        self.memory = job.memory[rank] if rank < len(job.memory) else None
        self.starts, self.kept = [], []
        self.outside = nn.Parameter(torch.ones(3))
        self.copy = nn.Parameter(self.network.head.bias.detach().double())
        extra = {"outside the wrapper": [self.outside], "a master copy": [self.copy]}.get(job.weights, [])
        self.optimizer = torch.optim.SGD([*self.network.parameters(), *extra], 0.01)
        self.optimizer.register_step_pre_hook(self.before_update)
        torch.manual_seed(rank), random.seed(rank)
        dataset, self.sampler = LOADERS[job.loader](job, rank, total(job))
        if self.memory in ("worker leak", "shared pages"):
            dataset = Hungry(total(job), job, self.memory)
        options = {"num_workers": job.workers, "persistent_workers": job.persistent}
        self.loader = DataLoader(
            dataset, job.batch, sampler=self.sampler, drop_last=job.loader == "drop_last", **options
        )
        self.validation_loader = None
        if job.validation:
            dataset, sampler = VALIDATION[job.validation](job, rank, total(job))
            self.validation_loader = DataLoader(dataset, job.batch, sampler=sampler)
        self.validation_limit = job.steps if job.validation == "limited" else None
        self.step_limit = job.steps // 2 if job.data == "limited" else None

    def mark_experts(self, module, prefix=""):
        if self.job.weights == "experts":
            names = [f"{prefix}body.weight", f"{prefix}body.bias"]
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)

    def wrapped(self):
        self.mark_experts(self.network)
        if self.job.world_size == 1:
            return self.network
        return DistributedDataParallel(self.network, find_unused_parameters=self.job.weights == "thawed")

    def epoch_begins(self, epoch):
        if self.job.weights in ("unfrozen late", "reduced by hand", "thawed"):
            self.network.body.requires_grad_(epoch > 0)
        if hasattr(self.sampler, "set_epoch") and "lightning" not in self.job.trainer:
            self.sampler.set_epoch(epoch)

    def loss(self, model, batch):
        self.starts.append(time.perf_counter())
        if self.memory == "leak" or (self.memory == "cache" and len(self.starts) <= self.job.steps):
            self.kept.append(torch.ones(LEAK_BYTES // 4))
        loss = model(batch[0]).square().mean()
        return loss * self.outside.mean() if self.job.weights == "outside the wrapper" else loss

    def before_update(self, *_):
        self.copy.grad = torch.zeros_like(self.copy)
        for parameter in self.network.body.parameters() if self.job.weights == "reduced by hand" else ():
            if parameter.requires_grad:
                dist.all_reduce(parameter.data)
                parameter.data /= self.job.world_size

    def step(self, model, batch):
        self.optimizer.zero_grad()
        self.loss(model, batch).backward()
        self.optimizer.step()

    def validate(self, batch, index):
        if "skips" not in self.job.validation or index % self.job.world_size == self.rank:
            with torch.no_grad():
                self.network(batch[0])
            time.sleep(self.job.validation_ms / 1000)


def in_a_plain_loop(work, options):
    import scaleguard

    model = work.wrapped()
    with scaleguard.watch(model, **options) as guard:
        for epoch in range(work.job.epochs):
            work.epoch_begins(epoch)
            for batch in itertools.islice(guard.steps(work.loader), work.step_limit):
                work.step(model.train(), batch)
            if work.validation_loader is not None:
                model.eval()
                with guard.phase("validation") if work.job.data != "unmarked" else contextlib.nullcontext():
                    for index, batch in enumerate(
                        itertools.islice(work.validation_loader, work.validation_limit)
                    ):
                        work.validate(batch, index)
    return guard


def under_ignite(work, options):
    from ignite.engine import Engine, Events

    from scaleguard.integrations.ignite import ScaleGuardHandler

    model = work.wrapped()
    trainer = Engine(lambda _, batch: work.step(model, batch))
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: work.epoch_begins(trainer.state.epoch - 1))
    if work.validation_loader is not None:

        @trainer.on(Events.EPOCH_COMPLETED)
        def validate():
            evaluator = Engine(lambda engine, batch: work.validate(batch, engine.state.iteration))
            evaluator.run(work.validation_loader, epoch_length=work.validation_limit)

    guard = ScaleGuardHandler(**options).attach(trainer, model=model)
    trainer.run(work.loader, max_epochs=work.job.epochs, epoch_length=work.step_limit)
    return guard


def under_lightning(work, options):
    from scaleguard.integrations.lightning import ScaleGuardCallback

    job = work.job
    pl = importlib.import_module("lightning.pytorch" if job.trainer == "lightning" else job.trainer)

    class Module(pl.LightningModule):
        def on_train_epoch_start(self):
            work.epoch_begins(self.current_epoch)

        def training_step(self, batch):
            return work.loss(self.network, batch)

        def validation_step(self, batch, index):
            work.validate(batch, index)

        def configure_optimizers(self):
            return work.optimizer

    module, guard = Module(), ScaleGuardCallback(**options)
    module.network = work.network
    work.mark_experts(module, "network.")
    strategy = "ddp_find_unused_parameters_true" if job.weights == "thawed" else "ddp"
    pl.Trainer(
        accelerator="cpu",
        devices=job.world_size,
        strategy=strategy if job.world_size > 1 else "auto",
        max_epochs=job.epochs,
        limit_train_batches=work.step_limit,
        limit_val_batches=work.validation_limit if job.validation else 0,
        num_sanity_val_steps=0,
        use_distributed_sampler=job.data == "split by the trainer",
        callbacks=[guard],
        **QUIET,
    ).fit(module, work.loader, work.validation_loader)
    return guard


def train(rank, job, output_dir):
    work = Work(job, rank)
    fit = {"plain": in_a_plain_loop, "ignite": under_ignite}.get(job.trainer, under_lightning)
    options = {"output_dir": output_dir, "sinks": [], "ignore": ["slower-than-before"], **job.options}
    guard = fit(work, options)
    weights = work.network.body.weight.detach().numpy().tobytes()
    return Trained(guard.report, work.starts, time.time(), time.time(), weights, [], 0.0)


def train_each(rank, jobs, output_dir):
    """Several jobs in the same processes, which saves starting them."""
    return [train(rank, job, output_dir / str(index)) for index, job in enumerate(jobs)]

"""A small language model, trained by unchanged loops in several layouts. Sleeps stand for the computing."""

import os
import threading
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from scaleguard import read_report
from tests.launchers.launching import runs_under
from tests.support.automatic import switch_on
from tests.support.layouts import mesh_of
from tests.support.ranks import Ranks

VOCABULARY, WIDTH, BATCH, LENGTH = 24, 16, 4, 12
STEPS, WARMUP_STEPS, MICROBATCHES = 24, 5, 4
LAYER_MS = 8


@dataclass
class Planted:
    """What this process does wrong, and for how long it has computed by its own stopwatch."""

    slow_ms: float = 0
    hangs_in_call: int = -1
    calls: int = 0
    busy_s: float = 0


planted = Planted()


def pause(ms):
    time.sleep(ms / 1000)


def look_something_up(ms):
    time.sleep(ms / 1000)


def wait_for_ever():
    threading.Event().wait()


class Compute(torch.autograd.Function):
    @staticmethod
    def forward(context, x, ms):
        began, context.ms = time.perf_counter(), ms
        pause(ms)
        planted.busy_s += time.perf_counter() - began
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return Compute.forward(context, gradient, context.ms), None


class Layer(nn.Module):
    def __init__(self, ms=LAYER_MS):
        super().__init__()
        self.ms, self.up, self.down = ms, nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        planted.calls += 1
        if planted.calls == planted.hangs_in_call:
            wait_for_ever()
        if planted.slow_ms:
            look_something_up(planted.slow_ms)
        return x + self.down(self.up(Compute.apply(x, self.ms)).tanh())


def language_model(*layers):
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))


def size_of(model):
    return sum(parameter.numel() for parameter in model.parameters())


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def text(replica, samples=STEPS * BATCH):
    return torch.randint(VOCABULARY, (samples, LENGTH), generator=torch.Generator().manual_seed(replica))


def loader(replica, batch_size=BATCH):
    return DataLoader(TensorDataset(text(replica), text(replica)), batch_size)


def split_layer(layer, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return parallelize_module(layer, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


# Each layout returns the model, its batches, and a function that runs the passes of one update.
def sampled(same_data=False):
    model, batches = DistributedDataParallel(language_model(Layer(20))), iter(text(0, 4000).split(BATCH))
    batches = batches if same_data else iter(text(dist.get_rank(), 4000).split(BATCH))

    def passes(_):
        with model.no_sync():
            loss_of(model(ids := next(batches)), ids).backward()
        loss_of(model(input=(ids := next(batches))), ids).backward()

    return model, range(STEPS), passes


def tensor(same_data=False):
    mesh = mesh_of(dp=dist.get_world_size() // 2, tp=2)
    model = language_model(split_layer(Layer(30), mesh["tp"]))
    if mesh["dp"].size() > 1:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=mesh["dp"])
    batches = loader(0 if same_data else mesh["dp"].get_local_rank())
    return model, batches, lambda batch: loss_of(model(batch[0]), batch[1]).backward()


def pipeline(schedule="Schedule1F1B", replicas=1, last_ms=LAYER_MS, microbatches=MICROBATCHES):
    """A pipeline with one stage on each rank. Only the first and the last stage have a loader."""
    from torch.distributed import pipelining

    mesh = mesh_of(pp=dist.get_world_size() // replicas, dp=replicas)
    at, stages = mesh["pp"].get_local_rank(), mesh["pp"].size()
    is_first, is_last = at == 0, at == stages - 1
    layer = Layer((last_ms if is_last else LAYER_MS) * MICROBATCHES / microbatches)
    part = language_model(layer)[1 - is_first : 2 + is_last]
    if replicas > 1:
        part = DistributedDataParallel(part, process_group=mesh["dp"].get_group())
    stage = pipelining.PipelineStage(part, at, stages, torch.device("cpu"), group=mesh["pp"].get_group())
    run = getattr(pipelining, schedule)(stage, microbatches, loss_of)

    def passes(batch):
        run.step(*([batch[0]] if is_first else []), target=batch[1] if is_last else None)

    return part, loader(mesh["dp"].get_local_rank()) if is_first or is_last else range(STEPS), passes


def interleaved(schedule):
    """Each rank holds two parts of the model, and no rank has a loader."""
    from torch.distributed import pipelining

    rank, size = dist.get_rank(), dist.get_world_size()
    model, places = language_model(*(Layer(4) for _ in range(2 * size))), (rank, rank + size)
    parts = nn.ModuleList(model[at + (at > 0) : at + 2 + (at == 2 * size - 1)] for at in places)
    stages = [
        pipelining.PipelineStage(part, at, 2 * size, torch.device("cpu"))
        for part, at in zip(parts, places, strict=True)
    ]
    run = getattr(pipelining, schedule)(stages, MICROBATCHES, loss_of)
    return (
        parts,
        text(0).split(BATCH),
        lambda ids: run.step(*[ids] * (rank == 0), target=ids if rank == size - 1 else None),
    )


class Experts(nn.Module):
    def __init__(self, counts):
        """`counts` gives the number of tokens that each rank sends to each expert."""
        super().__init__()
        self.expert, self.counts = nn.Linear(WIDTH, WIDTH), list(counts)

    def forward(self, x):
        from torch.distributed.nn.functional import all_to_all_single

        mine = [self.counts[dist.get_rank()]] * len(self.counts)
        tokens = all_to_all_single(x.new_empty(sum(mine), WIDTH), x.flatten(0, 1), mine, self.counts)
        tokens = self.expert(Compute.apply(tokens, len(tokens) / 2))
        return all_to_all_single(x.new_empty(BATCH * LENGTH, WIDTH), tokens, self.counts, mine).view_as(x)


def experts(counts=(24, 24)):
    model = language_model(Layer(), Experts(counts))
    own = [name for name, _ in model.named_parameters() if "expert" in name]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, own)
    model = DistributedDataParallel(model)
    return model, loader(dist.get_rank()), lambda batch: loss_of(model(batch[0]), batch[1]).backward()


@dataclass
class Truth:
    """What the job measured with its own timers, after warm-up."""

    update_s: float
    idle: float  # the share of time outside the sleeps
    saving: float


def train(rank, folder, layout, faults, make_saver, options):
    switch_on(folder, summary="0", **options)
    vars(planted).update(faults.get(rank, {}))
    torch.manual_seed(0)
    model, batches, passes = layout()
    save, saving_s = make_saver and make_saver(), 0.0
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    for step, batch in enumerate(batches):
        if step == WARMUP_STEPS:
            began, planted.busy_s = time.perf_counter(), 0
        passes(batch)
        optimizer.step()
        optimizer.zero_grad()
        if save and step % 8 == 0 and step:
            before = time.perf_counter()
            save(model)
            saving_s += time.perf_counter() - before
    seconds = time.perf_counter() - began
    return Truth(seconds / (STEPS - WARMUP_STEPS), 1 - planted.busy_s / seconds, saving_s / seconds)


def started(folder, world_size, layout, faults=None, make_saver=None, **options):
    return Ranks(train, world_size, os.fspath(folder), layout, faults or {}, make_saver, options)


def measured(folder, world_size, layout, faults=None, make_saver=None, **options):
    """The report, each rank's own measurements, and what rank 0 logged while the job ran."""
    with started(folder, world_size, layout, faults, make_saver, **options) as ranks:
        truths, said = ranks.results(), " ".join(one.text for one in ranks.said(0))
    assert "Training is not affected" not in said
    [path] = runs_under(folder)
    return read_report(path), truths, said

"""The model, data and optimizer of a `Job`, with its delays planted in them."""

import functools
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset, default_collate

FEATURES, WIDTH = 16, 256
# Where lengths vary, they run through these multiples of the mean.
LENGTHS = (0.25, 1.75, 1.0, 1.5, 0.5)


class Plan:
    """Says when a rank sleeps."""

    def __init__(self, job, rank):
        self.job, self.rank = job, rank
        self.step = 0  # the one that is running, or being fetched

    def pause(self, phase, base_ms=0.0, step=None):
        step = self.step if step is None else step
        for delay in self.job.delays:
            if delay.phase == phase and delay.hits(self.rank, step, self.job.world_size):
                base_ms += delay.ms
                if delay.action:
                    delay.action()
        if base_ms:
            time.sleep(base_ms / 1000)

    def interval(self, phase):
        """Every how many steps the job validates or saves: it does so only where a delay is planted there."""
        return next((delay.every for delay in self.job.delays if delay.phase == phase), None)


class _SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, value, plan):
        context.plan = plan
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        context.plan.pause("backward", context.plan.job.backward_ms)
        return gradient, None


class Network(nn.Module):
    def __init__(self, plan):
        super().__init__()
        job, self.plan = plan.job, plan
        norm = [nn.BatchNorm1d(32)] if job.batch_norm else []
        self.layers = nn.Sequential(
            nn.Linear(FEATURES, 32), *norm, nn.Dropout(0.1), nn.Tanh(), nn.Linear(32, 1)
        )
        if job.wrapper == "data-parallel":
            self.layers = nn.DataParallel(self.layers)
        if job.gradient_bytes:
            self.ballast = nn.Parameter(torch.zeros(job.gradient_bytes // 4))
        if job.buffer_bytes:
            self.register_buffer("table", torch.zeros(job.buffer_bytes // 4))
        if job.unused:
            self.spare = nn.Linear(2, 2)
        self.square = torch.eye(WIDTH, requires_grad=True)

    def forward(self, x):
        job = self.plan.job
        self.plan.pause("forward", job.forward_ms * x.shape[1] / (4 * FEATURES))
        y = self.layers(x[:, :FEATURES])
        if job.gradient_bytes:
            y = y + self.ballast[0]
        if matmuls := job.matmuls + job.slow_matmuls.get(self.plan.rank, 0):
            work = y.mean().expand(WIDTH, WIDTH)
            for _ in range(matmuls):
                work = work @ self.square
            y = y + 0 * work.mean()
        if y.requires_grad and any(delay.phase == "hook" for delay in job.delays):
            y.register_hook(lambda _: self.plan.pause("hook"))
        return _SlowBackward.apply(y, self.plan)


class Optimizer(torch.optim.Optimizer):
    def __init__(self, parameters, plan):
        super().__init__(parameters, {"lr": 0.01})
        self.plan = plan

    def step(self, closure=None):
        loss = closure() if closure else None
        self.plan.pause("optimizer")
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.data.add_(parameter.grad, alpha=-0.01)
        return loss


class _Stream(IterableDataset):
    def __init__(self, tensors, job, rank):
        self.tensors, self.job, self.rank = tensors, job, rank

    def __iter__(self):
        job, worker = self.job, torch.utils.data.get_worker_info()
        count = job.steps * job.batch
        indices = range(count) if job.data == "stream" else range(self.rank * count, (self.rank + 1) * count)
        if worker:
            share = count // worker.num_workers
            first = worker.id * share if job.data == "sharded stream" else 0
            indices = indices[first : first + share]
        return (tuple(tensor[index] for tensor in self.tensors) for index in indices)


class _ByValue:
    """Pickles as its tensor, so that the data travels from a loader worker inside the queue's message.

    torch hands each tensor over through a socket of its own. On a busy machine those round trips take enough
    of a 45 ms step to make the job input-bound, which is then true but is not what a test has planted.
    """

    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        return torch.as_tensor, (self.tensor.numpy(),)


class _Collate:
    def __init__(self, plan):
        self.plan, self.batches = plan, 0

    def __call__(self, samples):
        plan, job = self.plan, self.plan.job
        plan.pause("data", step=self.batches)
        until = time.thread_time() + job.worker_batch_ms / 1000
        while job.busy_workers and time.thread_time() < until:
            pass
        if job.worker_batch_ms and not job.busy_workers:
            time.sleep(job.worker_batch_ms / 1000)
        x, y = default_collate(samples)
        turn = self.batches + (plan.rank if job.lengths == "uneven" else 0)
        self.batches += 1
        length = 1 if job.lengths == "equal" else LENGTHS[turn % len(LENGTHS)]
        x = x.repeat(1, round(4 * length))
        if job.workers and not job.batch_tensors:
            return _ByValue(x), _ByValue(y)
        return x, y, *(torch.zeros(len(y)) for _ in range(job.batch_tensors))


def _start_worker(ms, _):
    time.sleep(ms / 1000)


def make_loader(plan):
    job, rank = plan.job, plan.rank
    sharded = job.data not in ("whole", "shuffled")
    count = job.steps * job.batch * (job.world_size if sharded else 1)
    seeded = torch.Generator().manual_seed(1)
    tensors = torch.randn(count, FEATURES, generator=seeded), torch.randn(count, 1, generator=seeded)
    dataset, options = TensorDataset(*tensors), {}
    if "stream" in job.data:
        dataset = _Stream(tensors, job, rank)
    elif job.data == "constant":
        dataset = TensorDataset(*(torch.ones_like(tensor[: job.steps * job.batch]) for tensor in tensors))
    elif job.data == "shuffled":
        options = {"shuffle": True, "generator": torch.Generator().manual_seed(rank)}
    elif sharded and job.world_size > 1:
        options = {"sampler": DistributedSampler(dataset, job.world_size, rank, shuffle=False)}
    return DataLoader(
        dataset,
        job.batch,
        collate_fn=_Collate(plan),
        num_workers=job.workers,
        persistent_workers=job.persistent,
        worker_init_fn=functools.partial(_start_worker, job.worker_start_ms),
        **options,
    )


def sync_metric(job):
    if job.synced_bytes and job.world_size > 1:
        dist.all_reduce(torch.zeros(job.synced_bytes // 4))

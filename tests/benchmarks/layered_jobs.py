"""The jobs of the forecast's benchmark: stacks of linear layers under DDP, Ignite and ScaleGuard.

Four hosts share this machine's cores, so a sleep in each layer stands for a device of the rank's own. The
parameters, gradients, buckets and transfers are real.
"""

import random
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from ignite.engine import Events, create_supervised_trainer
from torch import nn

from scaleguard.integrations.ignite import ScaleGuardHandler
from scaleguard.probe.run import probe_links

WARMUP_STEPS = 5


@dataclass(frozen=True)
class Shape:
    name: str
    widths: tuple[int, ...]
    layer_ms: tuple[float, ...]  # of sleep in forward; backward sleeps twice as long
    batch: int = 4
    spread: float = 0.0  # the standard deviation of a step's sleeps


class _Sleep(torch.autograd.Function):
    @staticmethod
    def forward(context, value, seconds):
        context.seconds = seconds
        time.sleep(seconds)
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(2 * context.seconds)
        return gradient, None


class Layers(nn.Module):
    def __init__(self, shape, rank):
        super().__init__()
        self.shape, self.chance = shape, random.Random(f"{shape.name} {rank} {_world_size()}")
        self.layers = nn.ModuleList(map(nn.Linear, shape.widths, shape.widths[1:]))

    def forward(self, x):
        pace = self.chance.gauss(1, self.shape.spread)
        for layer, ms in zip(self.layers, self.shape.layer_ms, strict=True):
            x = layer(x).tanh()
            if ms:
                x = _Sleep.apply(x, pace * ms / 1000)
        return x


def train(rank, shape, steps, output_dir):
    """The mean step in milliseconds after warm-up, by the job's own clock."""
    model = Layers(shape, rank)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.01), nn.MSELoss())
    ScaleGuardHandler(output_dir=output_dir).attach(trainer)
    ends = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: ends.append(time.perf_counter()))
    torch.manual_seed(rank)
    sizes = [(shape.batch, shape.widths[0]), (shape.batch, shape.widths[-1])]
    trainer.run([tuple(map(torch.randn, sizes)) for _ in range(WARMUP_STEPS + steps)])
    return 1000 * (ends[-1] - ends[WARMUP_STEPS - 1]) / steps


def probe(rank):
    return probe_links()


def _world_size():
    return dist.get_world_size() if dist.is_initialized() else 1

"""A job for horovodrun, through Ignite's idist: horovod_job.py '{"slow_rank": 1, ...}'"""

import json
import os
import sys
import time
from dataclasses import dataclass, field

import horovod.torch as hvd
import ignite.distributed as idist
import torch
from ignite.engine import Engine

from scaleguard.integrations.ignite import ScaleGuardHandler

STEPS, BATCH, FORWARD_MS, DELAY_MS = 30, 4, 60, 40


@dataclass
class Plan:
    slow_rank: int = -1
    first_collective: str = ""  # one of the user's own, between forward and the gradients
    optimizer: str = "auto"  # or "plain", "fp16", "clipped", "accumulating"
    own_disks: bool = False
    runs: int = 1
    stuck_at: int = 0
    options: dict = field(default_factory=dict)


class Network(torch.nn.Linear):
    def forward(self, x):
        time.sleep((FORWARD_MS + DELAY_MS * (hvd.rank() == plan.slow_rank)) / 1000)
        return super().forward(x)


def wrapped(optimizer, model):
    if plan.optimizer == "fp16":
        return hvd.DistributedOptimizer(optimizer, model.named_parameters(), hvd.Compression.fp16)
    if plan.optimizer == "accumulating":
        return idist.auto_optim(optimizer, backward_passes_per_step=2)
    return optimizer if plan.optimizer == "plain" else idist.auto_optim(optimizer)


def collectives():
    pair = hvd.add_process_set([0, 1]) if plan.first_collective == "process set" else None
    return {
        "": lambda: None,
        "all_reduce": lambda: idist.all_reduce(1.0),
        "async": lambda: hvd.synchronize(hvd.allreduce_async(torch.ones(3))),
        "barrier": lambda: hvd.barrier(),
        "process set": lambda: pair.included() and hvd.allreduce(torch.ones(3), process_set=pair),
    }


def train(_):
    if plan.own_disks:
        os.mkdir(f"disk{hvd.rank()}")
        os.chdir(f"disk{hvd.rank()}")
    torch.manual_seed(0)
    data = torch.randn(STEPS * BATCH * hvd.size(), 99)
    model = idist.auto_model(Network(99, 10))
    optimizer = wrapped(torch.optim.SGD(model.parameters(), lr=0.01), model)
    collective = collectives()[plan.first_collective]

    def step(engine, batch):
        loss = model(batch).square().mean()
        if engine.state.iteration == plan.stuck_at and hvd.rank() == 1:
            time.sleep(5)
        collective()
        loss.backward()
        if plan.optimizer == "clipped":
            optimizer.synchronize()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            with optimizer.skip_synchronize():
                optimizer.step()
        elif plan.optimizer == "accumulating" and engine.state.iteration % 2:
            return
        else:
            optimizer.step()
        optimizer.zero_grad()

    trainer = Engine(step)
    ScaleGuardHandler(sinks=[], **plan.options).attach(trainer)
    untouched = hvd.synchronize, vars(type(optimizer)).get("synchronize")
    for _ in range(plan.runs):
        trainer.run(idist.auto_dataloader(data, batch_size=BATCH * hvd.size()), max_epochs=1)
    assert untouched == (hvd.synchronize, vars(type(optimizer)).get("synchronize"))
    print(f"weights {model.weight.sum().item().hex()}")


if __name__ == "__main__":
    plan = Plan(**json.loads(sys.argv[1]))
    with idist.Parallel("horovod") as parallel:
        parallel.run(train)

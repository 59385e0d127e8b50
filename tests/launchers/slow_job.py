"""A job with one slow rank, written as a user would, for any launcher to start.

    torchrun ... slow_job.py SLOW_RANK [FAILING_STEP]

Each Ignite rank works in a folder of its own, as if it had its own disk.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

STEPS, BATCH = 20, 4
FORWARD_S, DELAY_S = 0.02, 0.05
QUIET = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Network(torch.nn.Linear):
    def __init__(self, slow_rank):
        super().__init__(4, 1)
        self.slow_rank = slow_rank

    def forward(self, x):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        time.sleep(FORWARD_S + DELAY_S * (rank == self.slow_rank))
        return super().forward(x)


def dataset(world_size):
    rows = torch.randn(STEPS * BATCH * world_size, 5, generator=torch.Generator().manual_seed(0))
    return TensorDataset(rows[:, :4], rows[:, 4:])


def own_disk(root, rank):
    folder = Path(root, f"disk{rank}")
    folder.mkdir(exist_ok=True)
    os.chdir(folder)


def die():
    """Where torchrun keeps its store, a restarted gloo can meet the old addresses and fail. Ours stay."""
    store = torch.distributed.distributed_c10d._get_default_store()
    with contextlib.suppress(AttributeError):
        for key in store.list_keys():
            if "scaleguard" not in key:
                store.delete_key(key)
    os._exit(3)


def train_ignite(local_rank, root, slow_rank, failing_step=None):
    import ignite.distributed as idist
    from ignite.engine import Events, create_supervised_trainer

    from scaleguard.integrations.ignite import ScaleGuardHandler

    own_disk(root, idist.get_rank())
    size = idist.get_world_size()
    model = idist.auto_model(Network(slow_rank))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    trainer = create_supervised_trainer(model, optimizer, torch.nn.MSELoss())
    ScaleGuardHandler(sinks=[]).attach(trainer)
    if failing_step and idist.get_rank() == slow_rank and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=failing_step), die)
    trainer.run(idist.auto_dataloader(dataset(size), batch_size=BATCH * size))


def lightning_loader(world_size=1):
    return DataLoader(dataset(world_size), BATCH)


if __name__ == "__main__":
    import ignite.distributed

    with ignite.distributed.Parallel("gloo") as parallel:
        parallel.run(train_ignite, os.getcwd(), *map(int, sys.argv[1:]))

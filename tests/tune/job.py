"""A plain loop with the faults that its arguments name. Sleeps stand for work, so each gain is known."""

import gc
import os
import random
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

HAS = set(sys.argv[1:])
RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
BATCH, COMPUTE_S = 4, 0.01
SAMPLES = BATCH * WORLD_SIZE * (10 if "short-epochs" in HAS else 1000)


def sample(index):
    time.sleep(0.03 / BATCH * ("slow-data" in HAS))
    if "crashes-in-workers" in HAS and get_worker_info():
        raise RuntimeError("no workers here")
    if "hangs-in-workers" in HAS and get_worker_info():
        time.sleep(1000)
    return torch.sin(torch.arange(16.0) + index) + (torch.rand(16) if "augments" in HAS else 0)


class Samples(Dataset):
    scale = 1.0
    generator = None

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return sample(index) * self.scale + (self.generator.random() if self.generator else 0)


class Stream(IterableDataset):
    def __iter__(self):
        worker, indices = get_worker_info(), list(range(RANK, SAMPLES, WORLD_SIZE))
        if worker and "shards" in HAS:
            indices = indices[worker.id :: worker.num_workers]
        random.shuffle(indices)
        return map(sample, indices)


def late_on_rank_one():
    if RANK == 1 and "straggler" in HAS:
        time.sleep(0.03)


if WORLD_SIZE > 1:
    dist.init_process_group("gloo")
data = Stream() if "stream" in HAS else Samples()
if "own-generator" in HAS:
    data.generator = np.random.default_rng(0)
sampler = DistributedSampler(data) if WORLD_SIZE > 1 and "stream" not in HAS else None
loader = DataLoader(data, BATCH, shuffle=sampler is None and "stream" not in HAS, sampler=sampler)
width = 1500 if "wide" in HAS else 16
layers = torch.nn.Linear(16, width), torch.nn.Dropout(0.1), torch.nn.Linear(width, width)
model = torch.nn.Sequential(*layers, torch.nn.BatchNorm1d(width))
if WORLD_SIZE > 1:
    model = DistributedDataParallel(model, find_unused_parameters="unused" in HAS)
optimizer = torch.optim.Adam(model.parameters(), 1e-4)
torch.autograd.set_detect_anomaly("anomaly" in HAS)
heap = [[number] for number in range(1_000_000 * ("garbage" in HAS))]
steps = 0
for epoch in range(1000):
    if sampler:
        sampler.set_epoch(epoch)
    if "curriculum" in HAS:
        data.scale = 1.0 + epoch
    for batch in loader:
        time.sleep(COMPUTE_S)
        output = checkpoint(model, batch, use_reentrant=False) if "recomputes" in HAS else model(batch)
        late_on_rank_one()
        (output - batch[:, :1]).square().mean().backward()
        steps += 1
        if steps % (4 if "accumulates" in HAS else 1) == 0:
            optimizer.step()
            optimizer.zero_grad()
        if heap and (steps + 3 * RANK) % 7 == 0:
            gc.collect()
        with open("checkpoint.txt", "w") as file:
            file.write(str(steps))

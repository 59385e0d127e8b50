"""A plain loop that holds many objects and makes more on each step. A sleep stands for a GPU."""

import gc
import time
from collections import deque

import torch
from bench import EPOCHS, RANK, fixed

torch.distributed.init_process_group("gloo")
annotations = [{"box": [at, at]} for at in range(150_000)]
recent = deque(maxlen=3)
data = torch.utils.data.TensorDataset(torch.arange(64_000.0).view(-1, 8).sin())
sampler = torch.utils.data.DistributedSampler(data)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
if fixed("gc"):
    gc.collect()
    gc.freeze()
if fixed("gc") == "disable":
    gc.disable()
for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for (inputs,) in torch.utils.data.DataLoader(data, 8, sampler=sampler):
        recent.append([[at] for at in range(20_000 + 3000 * RANK)])
        time.sleep(0.02)
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

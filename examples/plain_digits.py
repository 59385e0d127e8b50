"""Trains on scikit-learn's digits in a plain loop: torchrun --nproc_per_node=2 examples/plain_digits.py"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import scaleguard

dist.init_process_group("gloo")  # On GPUs, take "nccl", and move the model and the batches.

images, labels = load_digits(return_X_y=True)
dataset = TensorDataset(torch.tensor(images).float().view(-1, 1, 8, 8) / 16, torch.tensor(labels))
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=64, sampler=sampler)
model = DistributedDataParallel(
    nn.Sequential(
        nn.Upsample(32),
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(512, 10)),
    )
)
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)

with scaleguard.watch(model) as guard:
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for inputs, targets in guard.steps(loader):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()

dist.destroy_process_group()

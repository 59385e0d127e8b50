"""A large model under Accelerate, which accumulates over eight batches and reduces after each."""

import contextlib

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from bench import EPOCHS, fixed

PASSES = 8

views = DistributedDataParallelKwargs(gradient_as_bucket_view=fixed("gradient_as_bucket_view", False))
accelerator = Accelerator(cpu=True, kwargs_handlers=[views])
torch.manual_seed(0)
model = torch.nn.Sequential(
    *(layer for _ in range(4) for layer in (torch.nn.Linear(1024, 1024), torch.nn.GELU()))
)
loader = torch.utils.data.DataLoader(torch.randn(8192, 1024), 4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01), loader)
for _ in range(EPOCHS):
    for step, inputs in enumerate(loader, 1):
        skips = fixed("no_sync") and step % PASSES
        with accelerator.no_sync(model) if skips else contextlib.nullcontext():
            accelerator.backward((model(inputs) - inputs).square().mean() / PASSES)
        if step % PASSES == 0:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

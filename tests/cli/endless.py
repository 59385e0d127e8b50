"""A training script that knows nothing of ScaleGuard and never ends: endless.py [FAULT...]

Rank 1 is slow in forward. Each process leaves its id in the study's folder, where it is not undone, and
rank 0 the time of each step. The faults are crash=SIZE and hang=SIZE.
"""

import itertools
import os
import sys
import time
from pathlib import Path

folder = Path(os.environ["SCALEGUARD_OUTPUT_DIR"])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
(folder / f"{os.getpid()}.pid").touch()
if f"crash={size}" in sys.argv:
    raise MemoryError("no room for the model")

import torch  # noqa: E402
from torch.utils.data import DataLoader, DistributedSampler  # noqa: E402

torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer, data = torch.optim.SGD(model.parameters(), 0.01), torch.randn(4000, 4)
loader = DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False))
with (folder / f"{size}.times").open("a", buffering=1) as times:
    for _ in itertools.count():
        for step, batch in enumerate(loader):
            loss = model(batch).mean()
            time.sleep(3600 if (rank, step) == (1, 7) and f"hang={size}" in sys.argv else 0.06 * (1 + rank))
            loss.backward()
            optimizer.step()
            if rank == 0:
                print(time.perf_counter(), file=times)
                print("loss", loss.item())

"""A job for two torchrun agents: elastic_job.py FOLDER VICTIM

One rank is killed in the first attempt. The second is healthy, with a set-up that outlasts `hang_timeout`.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import scaleguard

STEPS = 20
folder, victim, rank = Path(sys.argv[1]), int(sys.argv[2]), int(os.environ["RANK"])
is_first = not (folder / "killed").exists()
guard = scaleguard.watch(output_dir=folder, sinks=[], hang_timeout=600 if is_first else 1)
dist.init_process_group("gloo")
if not is_first:
    (folder / f"restarts-{os.environ['TORCHELASTIC_RESTART_COUNT']}").touch()
    for _ in torch.utils.data.DataLoader(range(800 * rank), collate_fn=lambda _: time.sleep(0.01)):
        pass
    dist.barrier()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
time.sleep(0.5 * (rank == 0))  # The other rank then finds the killed attempt's keys.
with guard:
    for step, batch in enumerate(guard.steps(torch.randn(STEPS + is_first, 2, 4) + rank)):
        if step == STEPS:
            if rank == victim:
                time.sleep(0.5)
                # gloo would meet the old addresses in the store that torchrun keeps. Our keys stay.
                store = dist.distributed_c10d._get_default_store()
                for key in store.list_keys():
                    if "scaleguard" not in key:
                        store.delete_key(key)
                (folder / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600)  # As under NCCL, this rank notices nothing until its agent ends it.
        time.sleep(0.04)
        model(batch).sum().backward()
dist.destroy_process_group()

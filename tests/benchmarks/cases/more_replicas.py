"""More replicas make a CPU job slower.

Like Kubeflow's MNIST example, the job has no DistributedSampler, and each replica has a thread for
every core of the machine.
"""

import os
from functools import partial

import torch

from .jobs import convolutions, digits, make_trainer
from .rig import train

CORES, EPOCHS = 2, 4


def job(sharded: bool, threads: int) -> None:
    torch.set_num_threads(threads)
    make_trainer(convolutions()).run(digits(64, sharded), max_epochs=EPOCHS)


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    reports = {
        "1 replica": train("One replica on one core", partial(job, sharded=False, threads=1), 1),
        "3 replicas": train("Three replicas on two cores", partial(job, sharded=False, threads=CORES), 3),
        "2 replicas, fixed": train(
            "The fix: a DistributedSampler, and a core for each", partial(job, sharded=True, threads=1), CORES
        ),
    }
    print()
    for name, report in reports.items():
        print(f"An epoch on {name}: {report.steps / EPOCHS * report.step_ms / 1000:.2f} s")

"""A simulated NCCL, for real processes with simulated GPUs.

No collective blocks a host. torch's fake backend returns at once, and a kernel is queued on the group's own
stream. The devices synchronise through a file of arrival times.
"""

import itertools
from collections import defaultdict

import numpy as np
import torch
import torch.distributed as dist

from scaleguard.measure.facts import job as jobs

OPERATORS = ("allreduce_", "_allgather_base_", "_reduce_scatter_base_")
MAX_COLLECTIVES = 2048


def prepare(folder, world_size):
    folder.mkdir(exist_ok=True)
    np.zeros((MAX_COLLECTIVES, world_size)).tofile(folder / "arrivals")


class Nccl:
    """Every rank must launch its collectives in the same order. `launched` is called after each."""

    def __init__(self, gpu, folder, rank, world_size, transfer_ms, launched=lambda: None):
        from torch.testing._internal.distributed import fake_pg  # noqa: F401

        store = dist.FileStore(str(folder / "store"), world_size)
        dist.init_process_group("fake", store=store, rank=rank, world_size=world_size)
        jobs.Job.backend_for = lambda *_: "nccl"
        self.gpu, self.rank, self.transfer_ms, self.launched = gpu, rank, transfer_ms, launched
        self.arrivals = np.memmap(folder / "arrivals", "f8", "r+").reshape(-1, world_size)
        self.count, self.streams, self.last = itertools.count(), defaultdict(gpu.new_stream), None
        self.library = torch.library.Library("c10d", "IMPL")
        for name in OPERATORS:
            self._simulate(getattr(torch.ops.c10d, name).default)
        dist.Work.wait = lambda _: self.wait()
        torch._C._distributed_c10d.FakeWork.wait = lambda work: dist.Work.wait(work)

    def wait(self):
        self.gpu.current.wait_for_work(self.last)

    def _simulate(self, operator):
        key = torch._C.DispatchKey.ADInplaceOrView
        at = [argument.name for argument in operator._schema.arguments].index("process_group")

        def kernel(keys, *args):
            self._launch(dist.get_process_group_ranks(dist.ProcessGroup.unbox(args[at])))
            result = operator.redispatch(keys & torch._C._dispatch_keyset_full_after(key), *args)
            self.launched()
            return result

        self.library.impl(operator, kernel, key.name, with_keyset=True)

    def _launch(self, members):
        def all_have_arrived(turn):
            arrivals[self.rank] = turn
            return arrivals[members].max() if arrivals[members].all() else None

        arrivals, stream = self.arrivals[next(self.count)], self.streams[tuple(members)]
        stream.wait_for(self.gpu.current)
        stream.launch(self.transfer_ms, all_have_arrived)
        self.last = stream.last

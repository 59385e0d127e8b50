"""How many threads each rank computes with."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...analyse.run import Run
from ...autostart import applied
from ...diagnose.loaders import cores_per_rank, workers_busy
from ...records import wording
from ...records.phases import BACKWARD, FORWARD
from ...records.tuning import Value
from ..change import Change, Proposal, Seen

if TYPE_CHECKING:
    from ...measure.loop import Setting


# A thread that does this many operations a second spends its time in kernels that more threads can share.
KERNEL_FLOPS = 3e9


class Threads(Change):
    name, kind, limits, reorders_sums = "threads", int, (1, 4096), True

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        run, threads = seen.run, seen.run.facts().machine.threads
        if math.isinf(cores := cores_per_rank(run)):
            return
        for_workers = (workers_busy(run) or 0) * (run.facts().loader.workers or 0)
        wanted = max(math.floor(cores - for_workers + 0.25), 1)
        if crowded := seen.finding("cpu-oversubscribed"):
            if threads > 1:
                yield Proposal.against(crowded, threads=min(wanted, threads - 1))
            return
        share = run.share(FORWARD, BACKWARD)
        flops = (seen.report.model_flops_per_s or 0) / (run.world_size * threads * max(share, 1e-9))
        if run.facts().device.kind == "cpu" and wanted > threads and flops >= KERNEL_FLOPS:
            why = f"a rank computes with {wording.count(threads, 'thread')}, and has cores for {wanted}"
            yield Proposal({self.name: wanted}, share * (1 - threads / wanted), why)

    def run_begins(self, value: Value, setting: "Setting") -> None:
        import torch

        torch.set_num_threads(int(value))
        applied.took_effect(self.name)

    def line(self, run: Run, value: Value) -> str:
        return f"torch.set_num_threads({value})"

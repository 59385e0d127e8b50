"""Reports a CUDA allocator that keeps emptying its cache to find room."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ....analyse.run import Run
from ....records import wording
from ....records.phases import COMPUTE, PHASES
from ...evidence import USUAL, largest_spikes, time_over_peers
from ...model.claims import Claim, Label
from ...rule import Cause, Rule, Stage, culprits, where

# One or two retries happen as the cache settles.
MIN_RETRIES = 3


class AllocatorRetries(Rule):
    name = "allocator-retries"
    stage = Stage.COUNTED
    detects = "`num_alloc_retries` keeps rising after warm-up, and those ranks lose time in as many steps."
    matters = "Each retry frees the whole cache and synchronises the device, and the other ranks wait."
    fix = "Leave the GPU more free memory, or set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."
    false_alarms = (
        "Retries are counted, not timed, so other spikes on the same ranks can be priced with them."
    )
    unseen_on_hardware = "All of it."

    def check(self, run: Run) -> Iterator[Claim | Cause]:
        retries = np.zeros(run.world_size)
        for rank, counters in run.meta.counters.items():
            if counters.gpu and counters.gpu.allocator_retries >= MIN_RETRIES:
                retries[rank] = counters.gpu.allocator_retries
        if not (ranks := np.flatnonzero(retries).tolist()):
            return
        said: dict[str, Any] = {
            "ranks": culprits(run, ranks),
            "message": "The CUDA allocator ran out of room and retried "
            f"{wording.count(int(retries.max()), 'time')}{where(run, ranks)}, stopping the device each time.",
            "evidence": {"retries": int(retries.max())},
            "fix": "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or free memory with a smaller "
            "batch or activation checkpointing.",
        }
        if retries.max() < (1 - USUAL) * run.rounds.weight.sum():
            lost = largest_spikes(run, COMPUTE, retries)
        elif culprits(run, ranks):
            lost = time_over_peers(run, ranks, COMPUTE)
        else:  # With a retry on every step of every rank, there is no step without one to compare with.
            yield Cause(at_least="warning", **said)
            return
        ms = run.rounds.in_phases(lost, COMPUTE)
        yield Claim(ms, lambda loss: Label(phase=PHASES[loss.phase], **said), recurs=True)

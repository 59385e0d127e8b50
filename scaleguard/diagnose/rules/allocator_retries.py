"""The CUDA allocator keeps emptying its cache to find room."""

from collections.abc import Iterator

import numpy as np

from ...analyse.run import Run
from ...records import wording
from ...records.phases import COMPUTE, PHASES
from ..evidence import largest_spikes, main_phase, time_over_peers
from ..rule import Cause, Rule, Stage, costs, culprits, timed, where

# One or two retries happen as the cache settles.
MIN_RETRIES = 3


class AllocatorRetries(Rule):
    name = "allocator-retries"
    stage = Stage.SPECIFIC
    detects = "`num_alloc_retries` keeps rising after warm-up, and those ranks lose time in as many steps."
    matters = "Each retry frees the whole cache and synchronises the device, and the other ranks wait."
    fix = "Leave the GPU more free memory, or set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."
    false_alarms = (
        "Retries are counted, not timed, so other spikes on the same ranks can be priced with them."
    )
    unseen_on_hardware = "All of it."

    def check(self, run: Run) -> Iterator[Cause]:
        retries = np.zeros(run.world_size)
        for rank, counters in run.meta.counters.items():
            if counters.gpu and counters.gpu.allocator_retries >= MIN_RETRIES:
                retries[rank] = counters.gpu.allocator_retries
        if not retries.any() or not timed(run):
            return
        rounds, ranks = run.rounds, np.flatnonzero(retries).tolist()
        share = retries / rounds.weight.sum()
        removed = largest_spikes(run, COMPUTE, share)
        constant = share.max() >= 0.9
        if constant and culprits(run, ranks):
            removed = time_over_peers(run, ranks, COMPUTE)
        # With a retry on every step of every rank, there is no step without one to compare with.
        cost = None if constant and not culprits(run, ranks) else rounds.price(removed)
        spread = rounds.in_phases(removed, COMPUTE)
        yield Cause(
            ranks=culprits(run, ranks),
            phase=PHASES[main_phase(run, spread)] if cost else None,
            cost=cost,
            at_least="warning" if cost is None else None,
            message="The CUDA allocator ran out of room and retried "
            f"{wording.count(int(retries.max()), 'time')}"
            f"{where(run, ranks)}, stopping the device each time." + (f" {costs(run, cost)}" if cost else ""),
            evidence={"retries": int(retries.max())},
            fix="Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or free memory with a smaller batch "
            "or activation checkpointing.",
            removed=spread,
        )

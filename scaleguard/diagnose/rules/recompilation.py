"""torch.compile keeps compiling after warm-up."""

from collections.abc import Iterator

import numpy as np

from ...analyse.run import Run
from ...records import wording
from ...records.phases import COMPUTE, OTHER, PHASES, TO_DEVICE
from ..evidence import largest_spikes, main_phase
from ..rule import Cause, Rule, Stage, costs, culprits, timed, where

# The first validation and a short last batch each compile once, as they should.
MIN_COMPILATIONS = 3
# Where compiled code can be called in a training step.
COMPILED = [TO_DEVICE, *COMPUTE, OTHER]


class Recompilation(Rule):
    name = "recompilation"
    stage = Stage.SPECIFIC
    detects = "torch.compile's counters keep rising after warm-up, and as many training steps are slow."
    matters = "One rank compiling stops them all, and past its limit torch falls back to uncompiled code."
    fix = (
        "Pad inputs to a few fixed shapes or compile with `dynamic=True`; `TORCH_LOGS=recompiles` names the "
        "cause."
    )
    false_alarms = (
        "A short run that meets its few shapes only after warm-up. The cost fades as the run goes on."
    )

    def check(self, run: Run) -> Iterator[Cause]:
        counts = np.zeros(run.world_size)
        for rank, counters in run.meta.counters.items():
            if counters.compilations >= MIN_COMPILATIONS:
                counts[rank] = counters.compilations
        if not counts.any() or not timed(run):
            return
        rounds, ranks = run.rounds, np.flatnonzero(counts).tolist()
        removed = largest_spikes(run, COMPILED, counts / rounds.weight.sum())
        cost, spread = rounds.price(removed), rounds.in_phases(removed, COMPILED)
        yield Cause(
            ranks=culprits(run, ranks),
            phase=PHASES[main_phase(run, spread)],
            cost=cost,
            sustained=rounds.price(removed, spikes=1),
            message=f"torch.compile compiled {int(counts.max())} more times after "
            f"warm-up{where(run, ranks)}, in steps that took up to "
            f"{wording.milliseconds(float(removed.max()))} longer. {costs(run, cost)}",
            evidence={"compilations": int(counts.max())},
            fix="Pad inputs to a few fixed shapes, or compile with dynamic=True. TORCH_LOGS=recompiles "
            "says what changes.",
            removed=spread,
        )

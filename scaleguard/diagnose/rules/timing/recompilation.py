"""Reports torch.compile compiling again and again after warm-up."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ....analyse.run import Run
from ....records import wording
from ....records.phases import COMPUTE, OTHER, PHASES, TO_DEVICE
from ....records.steps import Array
from ...evidence import largest_spikes
from ...model.claims import Claim, Label, Loss
from ...rule import Rule, Stage, culprits, where

# The first validation and a short last batch each compile once, as they should.
MIN_COMPILATIONS = 3
# Where compiled code can be called in a training step.
COMPILED = [TO_DEVICE, *COMPUTE, OTHER]


class Recompilation(Rule):
    name = "recompilation"
    stage = Stage.COUNTED
    detects = "torch.compile's counters keep rising after warm-up, and as many training steps are slow."
    matters = "One rank compiling stops them all, and past its limit torch falls back to uncompiled code."
    fix = (
        "Pad inputs to a few fixed shapes or compile with `dynamic=True`; `TORCH_LOGS=recompiles` names the "
        "cause."
    )
    false_alarms = (
        "A short run that meets its few shapes only after warm-up. The cost fades as the run goes on."
    )

    def check(self, run: Run) -> Iterator[Claim]:
        counts = np.zeros(run.world_size)
        for rank, counters in run.meta.counters.items():
            if counters.compilations >= MIN_COMPILATIONS:
                counts[rank] = counters.compilations
        if counts.any():
            ms = run.rounds.in_phases(largest_spikes(run, COMPILED, counts), COMPILED)
            yield Claim(ms, partial(_label, counts), recurs=True)


def _label(counts: Array, loss: Loss) -> Label:
    ranks, longest_ms = np.flatnonzero(counts).tolist(), float(np.sum(list(loss.ms.values()), axis=0).max())
    return Label(
        ranks=culprits(loss.run, ranks),
        phase=PHASES[loss.phase],
        message=f"torch.compile compiled {int(counts.max())} more times after "
        f"warm-up{where(loss.run, ranks)}, in steps that took up to {wording.milliseconds(longest_ms)} "
        "longer.",
        evidence={"compilations": int(counts.max())},
        fix="Pad inputs to a few fixed shapes, or compile with dynamic=True. TORCH_LOGS=recompiles says what "
        "changes.",
    )

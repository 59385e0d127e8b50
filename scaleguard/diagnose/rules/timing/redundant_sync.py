"""Reports gradients that are reduced on micro-batches without an optimizer step."""

from collections.abc import Iterator

import numpy as np

from ....analyse.run import Run
from ....records import wording
from ....records.phases import COMM
from ....records.steps import Flag
from ...model.claims import Claim, Label
from ...rule import Rule, Stage
from ...settings import skipping_reductions

# Accumulating over two steps gives 2. A GradScaler that skips now and then stays well below this.
MIN_REDUCTIONS_PER_UPDATE = 1.6
MIN_UPDATES = 2


class RedundantSync(Rule):
    name = "redundant-sync"
    stage = Stage.COUNTED
    detects = "Gradients are reduced on micro-batches after which the optimizer does not step."
    matters = "Accumulation is meant to save those reductions. Here the job pays for all of them."
    fix = "Run forward and backward of those micro-batches under `model.no_sync()`."
    false_alarms = "FSDP jobs that reduce on every micro-batch on purpose, to save memory."

    def check(self, run: Run) -> Iterator[Claim]:
        reductions, updates = (float(run.totals.count(flag).mean()) for flag in (Flag.REDUCED, Flag.UPDATED))
        if updates >= MIN_UPDATES and reductions >= MIN_REDUCTIONS_PER_UPDATE * updates:
            label = Label(
                phase="comm",
                message=f"Gradients are reduced {reductions / updates:.1f} times per optimizer step, "
                f"{wording.size(run.gradient_bytes or 0)} each time, where once would do.",
                evidence={"reductions": round(reductions), "optimizer_steps": round(updates)},
                fix=skipping_reductions(run),
            )
            ms = np.minimum(run.rounds.redundant_comm, run.rounds.phases[..., COMM])
            yield Claim({COMM: ms}, lambda loss: label, at_least="warning")

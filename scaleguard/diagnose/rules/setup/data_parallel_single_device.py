"""Reports DataParallel around one device or none."""

from collections.abc import Iterator

from ....analyse.run import Run
from ....records import wording
from ...rule import Cause, Rule, culprits


class DataParallelSingleDevice(Rule):
    name = "data-parallel-single-device"
    immediate = True
    detects = "`nn.DataParallel` around one device or none, anywhere in the model."
    matters = (
        "It parallelises nothing. On a GPU it still scatters every batch, and it hides that only one is used."
    )
    fix = "Remove the wrapper. For several GPUs, use DistributedDataParallel with one process each."
    false_alarms = "A wrapper kept only so that the `module.` prefix of an old checkpoint fits."
    unseen_on_hardware = "The case of exactly one GPU."

    def check(self, run: Run) -> Iterator[Cause]:
        uses = {
            rank: found
            for rank, facts in run.meta.ranks.items()
            if (found := [use for use in facts.model.data_parallel if use.devices <= 1])
        }
        if not uses:
            return
        found = uses[min(uses)]
        places = wording.listed(f"`{use.path}`" if use.path else "the model" for use in found)
        yield Cause(
            ranks=culprits(run, uses) if len(uses) < len(run.meta.ranks) else [],
            at_least="warning",
            message=f"DataParallel wraps {places} with {'one GPU' if found[0].devices else 'no GPU'}, so it "
            "runs nothing in parallel.",
            evidence={"modules": [use.path for use in found], "devices": found[0].devices},
            fix="Remove the wrapper (use its .module). To use several GPUs, start one process per GPU with "
            "DistributedDataParallel.",
        )

"""Reports data-parallel ranks whose steps draw the same random numbers."""

from collections.abc import Iterator

from ....analyse.run import Run
from ....records import wording
from ...rule import Cause, Rule, culprits, for_trainer

ADD_RANK = "Add the rank to the seed {}: torch.manual_seed(seed + {})."


class SharedSeed(Rule):
    name = "shared-seed"
    detects = (
        "The steps of data-parallel ranks draw from torch's generator, and that has the same state on each. "
        "This is information only."
    )
    matters = (
        "The ranks use the same noise and dropout masks, so more ranks add less variety. With dropout that "
        "is mostly harmless. It can cost quality where noise is the task, as in diffusion and masking."
    )
    fix = "Add the rank to the seed once the model is built and the data is split."
    false_alarms = "Ranks that are meant to draw alike, as when all must drop the same layers."
    unseen_on_hardware = "The generator of a GPU."

    def check(self, run: Run) -> Iterator[Cause]:
        duplicates = run.meta.duplicates
        if not (ranks := duplicates.same_draws) or duplicates.groups or run.model_parallel:
            return
        subject = wording.sentence(wording.ranks(ranks)) if culprits(run, ranks) else "All ranks"
        yield Cause(
            at_least="info",
            ranks=culprits(run, ranks),
            message=f"{subject} draw the same random numbers in their steps, such as noise or dropout masks. "
            "That is often harmless, but more ranks then add less variety.",
            fix=for_trainer(
                run,
                ADD_RANK.format("once the model is built and the data is split", "rank"),
                lightning=ADD_RANK.format(
                    "in on_train_start, since Lightning resets it earlier", "self.global_rank"
                ),
                transformers=ADD_RANK.format("in a callback's on_train_begin", "args.process_index"),
                accelerate="Call set_seed(seed, device_specific=True) once the model and the loaders are "
                "made.",
            ),
        )

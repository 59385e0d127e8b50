"""Keeps the activations that the script would compute a second time in backward."""

from collections.abc import Iterator
from typing import Any

from ...analyse.run import Run
from ...autostart import applied
from ...diagnose.rule import for_trainer
from ...records import wording
from ...records.phases import FORWARD
from ...records.tuning import Value
from ..change import RECOMPUTING, Change, Proposal, Seen

# These arguments are for `checkpoint` itself, and all others for the function.
OWN_ARGUMENTS = {
    "use_reentrant",
    "context_fn",
    "determinism_check",
    "debug",
    "preserve_rng_state",
    "early_stop",
}


class GradientCheckpointing(Change):
    # BatchNorm's statistics are no longer updated twice in a step.
    name, leaves_alone, place, changes_numbers = "gradient_checkpointing", True, RECOMPUTING, True
    note = "It takes more memory, and the trials have not met the largest batch of a whole run."

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        if seen.first.recomputes:
            share = seen.run.share(FORWARD)
            why = f"backward repeats a forward pass that takes {wording.percent(share)} of the run"
            yield Proposal({self.name: False}, share, why)

    def apply(self, value: Value) -> None:
        import torch.utils.checkpoint

        from ...measure.core.wrapping import Function, wrap

        def call(_: Function, /, function: Function, *args: Any, **kwargs: Any) -> Any:
            applied.took_effect(self.name)
            return function(*args, **{name: one for name, one in kwargs.items() if name not in OWN_ARGUMENTS})

        wrap(torch.utils.checkpoint, "checkpoint", call)

    def line(self, run: Run, value: Value) -> str:
        return for_trainer(
            run,
            "call the layers directly, without torch.utils.checkpoint",
            transformers="TrainingArguments(gradient_checkpointing=False)",
        )

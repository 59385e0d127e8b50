"""Has Hugging Face's Trainer batch sequences of like length, which need less padding."""

import sys
from collections.abc import Iterator
from typing import Any

from ...analyse.run import Run
from ...autostart import applied
from ...diagnose.settings import (
    groups_by_length,
    length_grouping,
)
from ...records import wording
from ...records.phases import BACKWARD, FORWARD
from ...records.tuning import Value
from ..change import LOADER, Change, Proposal, Seen


class GroupByLength(Change):
    name, leaves_alone, place, module = "group_by_length", False, LOADER, "transformers.trainer"
    changes_numbers = regroups_samples = True

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        run, padding = seen.run, seen.run.work.padding
        if run.facts().trainer == "transformers" and padding and not groups_by_length(run):
            why = f"{wording.percent(padding)} of the tokens are padding"
            yield Proposal({self.name: True}, padding * run.share(FORWARD, BACKWARD), why)

    def apply(self, value: Value) -> None:
        from ...measure.core.wrapping import Function, wrap

        def train(original: Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if hasattr(trainer.args, "train_sampling_strategy"):
                trainer.args.train_sampling_strategy = "group_by_length"
            else:
                trainer.args.group_by_length = True
            applied.took_effect(self.name)
            return original(trainer, *args, **kwargs)

        wrap(sys.modules[self.module].Trainer, "train", train)

    def line(self, run: Run, value: Value) -> str:
        return length_grouping(run)

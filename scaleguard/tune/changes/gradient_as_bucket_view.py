"""Has DDP keep the gradients in its buckets, which saves copying them back."""

from collections.abc import Iterator

from ...analyse.run import Run
from ...diagnose.rule import for_trainer
from ...diagnose.settings import (
    ddp_option,
)
from ...records.tuning import Value
from ..change import DDP, UNPRICED, Change, Proposal, Seen


class GradientAsBucketView(Change):
    name, place = "gradient_as_bucket_view", DDP
    note = "A gradient can then no longer be detached in place."

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        if (
            seen.uses_ddp
            and not seen.first.has_gradient_views
            and (finding := seen.finding("communication-bound"))
        ):
            # A copy in memory takes a small part of the time that the same bytes take between ranks.
            yield Proposal({self.name: True}, min(finding.cost_low or 0, UNPRICED), finding.headline)

    def apply(self, value: Value) -> None:
        from ..job import ddp

        ddp.set_option(self.name, value)

    def line(self, run: Run, value: Value) -> str:
        unknown = "TrainingArguments has no such option, so keep it with --apply"
        return for_trainer(run, ddp_option(run, self.name, value), transformers=unknown)

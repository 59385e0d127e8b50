"""The size of the buckets in which DDP reduces gradients."""

import math
from collections.abc import Iterator

from ...analyse.run import Run
from ...diagnose.settings import (
    ddp_option,
)
from ...records.phases import BACKWARD
from ...records.tuning import Value
from ..change import DDP, Change, Proposal, Seen

# With so many buckets, all but a small part of the transfer can overlap backward, and few calls are made.
BUCKETS = 8
FEW, MANY = BUCKETS // 2, BUCKETS * 2


class BucketCapMb(Change):
    name, kind, limits, place, reorders_sums = "bucket_cap_mb", float, (0.001, 2**20), DDP, True

    def propose(self, seen: Seen) -> Iterator[Proposal]:
        buckets, finding = seen.run.counters().bucket_bytes, seen.finding("communication-bound")
        if not (finding and seen.uses_ddp and buckets):
            return
        wanted = math.ceil(sum(buckets) / BUCKETS / 2**20)
        if len(buckets) > MANY:
            yield Proposal({self.name: wanted}, finding.cost_low or 0, finding.headline)
        elif len(buckets) < FEW and max(buckets) > 2 * wanted * 2**20:
            share = min(finding.cost_low or 0, seen.run.share(BACKWARD))  # Only backward can hide a transfer.
            yield Proposal({self.name: wanted}, share, finding.headline)

    def apply(self, value: Value) -> None:
        from ..job import ddp

        ddp.set_option(self.name, value)

    def line(self, run: Run, value: Value) -> str:
        return ddp_option(run, self.name, value)

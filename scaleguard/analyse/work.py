"""What one rank does in a step. In a pipeline that is a rank of the first stage, which has the batches."""

from typing import TYPE_CHECKING

from ..records.report import Work
from ..records.steps import Flag
from .totals import Totals

if TYPE_CHECKING:
    from .run import Run

# Batches that average this share of the largest are full ones with a short one at the end of each epoch.
MOSTLY_FULL = 0.6


def work_of(run: "Run") -> Work:
    totals, counts = run.totals, run.mesh.batch_shares > 0

    def summed(part: Totals, column: str) -> float:
        return float(part.columns[column][counts].sum()) if column in part.columns else 0.0

    steps = max(float(totals.steps[counts].sum()), 1.0)
    batch_size, input_size = (float(one[counts].sum()) / steps for one in (totals.samples, totals.input_size))
    if run.count_disagreement:
        batch_size = 0.0
    if 0 < MOSTLY_FULL * totals.largest_batch <= batch_size:
        batch_size, input_size = totals.largest_batch, input_size * totals.largest_batch / batch_size
    updates = float(run.ever(Flag.UPDATED).sum())
    accumulation = round(float(run.ever(Flag.BACKWARD).sum()) / updates) if updates else 1
    tokens, padded = summed(totals, "tokens"), summed(totals, "padded_tokens")
    # Grouping by length puts the longest batches first, so warm-up counts for the size of a sample.
    parts = [run.warmup, *[totals] * run.warmed_up]
    samples = sum(float(part.samples[counts].sum()) for part in parts)
    all_tokens = sum(summed(part, "tokens") for part in parts)
    return Work(
        sample_tokens=round(all_tokens / samples, 2) if padded and samples else None,
        batch_size=round(batch_size, 2),
        input_size=round(input_size, 2),
        accumulation=max(accumulation, 1),
        padding=round(max(1 - tokens / padded, 0), 4) if padded else None,
    )

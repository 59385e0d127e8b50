"""Reports a job in which ScaleGuard runs on some ranks only."""

from collections.abc import Iterator, Sequence

from ....analyse.run import Run
from ....records import wording
from ...rule import Cause, Rule


def missing(ranks: Sequence[int], world_size: int) -> Cause:
    return Cause(
        ranks=ranks,
        at_least="warning",
        message=f"Nothing has come from {wording.ranks(ranks)} of {world_size}. ScaleGuard needs every rank "
        "to tell a slow network from a late rank, so it blames nobody.",
        evidence={"missing": len(ranks)},
        fix="Add the callback or attach the handler on every rank, outside any `if rank == 0`. Only rank 0 "
        "writes. Under Horovod or BytePS, all ranks must share output_dir, or pass store='host:port'.",
    )


class MissingRanks(Rule):
    name = "missing-ranks"
    immediate = True
    detects = (
        "Some ranks of the process group send no records, usually because only rank 0 attached ScaleGuard."
    )
    matters = "Without all ranks, `comm` and `wait` cannot be told apart and nobody can be blamed."
    fix = "Attach ScaleGuard on every rank. It writes and logs on rank 0 only."
    false_alarms = "Ranks that cannot reach the job's store, or that never run this trainer."

    def check(self, run: Run) -> Iterator[Cause]:
        if run.meta.absent:
            yield missing(run.meta.absent, run.world_size)

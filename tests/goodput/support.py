"""Writes the run folders of simulated attempts, whose steps take 1 s each."""

from datetime import datetime, timezone

import msgspec
import numpy as np

from scaleguard.analyse.progress import advanced
from scaleguard.records.launch import DIED, Ending, Launch
from scaleguard.records.lineage import COUNTED, Lineage, Mark, Progress
from scaleguard.records.packet import Stall, StalledRanks, Status
from scaleguard.storage.writer import RunWriter
from tests.support.simulated import USUAL_MS, Job

START, START_UP_S, SAVE_S = 1_700_000_000, 20, 4
ONE_SECOND = dict.fromkeys(USUAL_MS, 0) | {"forward": 399, "backward": 600}
KILLED = {"state": "failed", "endings": (Ending(how=DIED, ranks=(), step=0),)}


def ended(how, *ranks):
    return {"state": "failed", "endings": (Ending(how=how, ranks=ranks, step=1),)}


def stall(stuck, world_size=2, resumed_after_s=None):
    waiting = tuple(rank for rank in range(world_size) if rank != stuck)
    groups = (
        StalledRanks(ranks=(stuck,), status=Status(step=9, phase="forward", idle_s=120)),
        StalledRanks(ranks=waiting, status=Status(step=9, collective="all_reduce", idle_s=120)),
    )
    return (Stall(groups=groups, resumed_after_s=resumed_after_s),)


def attempt(
    folder,
    at,
    first,
    last,
    *,
    ending=KILLED,
    training="a",
    seed=0,
    command=1,
    save_every=20,
    has_count=True,
    has_marks=True,
    world_size=2,
    summed_steps=None,
    change=lambda job: job,
    lineage=None,
    **meta,
):
    """Its process starts `at` seconds after START. The weights at a step depend on `training` and `seed`."""
    job = Job(world_size, last - first, phases_ms=ONE_SECOND, noise=0).column(COUNTED, 1)
    counts = np.arange(first + 1, last + 1)
    saves = np.flatnonzero(counts % save_every == 0)
    change(job.add("checkpoint", 1000 * SAVE_S, steps=saves))
    progress = Progress()
    for block in job.blocks(5):
        if summed_steps is None or block.first_step < summed_steps:
            progress = advanced(progress, block)
    began_at = START + at + START_UP_S
    started = datetime.fromtimestamp(began_at, timezone.utc)
    launches = {0: Launch(imports_s=START_UP_S)}
    progress = msgspec.structs.replace(progress, stalled_s=meta.pop("stalled_s", 0))
    job.set(started=started.isoformat(), began_at=began_at, launches=launches, progress=progress, **ending)
    path = job.set(**meta).write(folder, f"{started:%Y%m%d-%H%M%S}", steps_per_packet=5)

    def weights(count):
        return int.from_bytes(f"{training * bool(count)}{seed}{count}".encode(), "big") % 2**32

    fields = {
        "command": command,
        "process_started": START + at,
        "first_count": first if has_count else None,
        "first_weights": weights(first),
        "marks": tuple(Mark(int(at) + 1, weights(counts[at])) for at in saves if has_marks),
    }
    RunWriter(path, 0).write_lineage(Lineage(**fields | (lineage or {})))
    return path


def three_attempts(folder, host="node1", **options):
    """Rank 1 dies after step 50, and hangs for 120 s after step 75. The job ends at step 100."""
    options["change"] = lambda job: job.facts([1], host=host).facts(machine={"kernel_id": "one"})
    attempt(folder, 0, 0, 50, ending=ended(DIED, 1), **options)
    attempt(folder, 100, 40, 75, stalls=stall(1), elapsed_s=39 + 120, **options)
    return attempt(folder, 300, 60, 100, ending={}, **options)

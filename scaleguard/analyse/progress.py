"""Adds up how far a run has got, and in what time."""

import numpy as np
from msgspec.structs import replace

from ..records.lineage import COUNTED, Progress
from ..records.phases import CHECKPOINT
from ..records.steps import Block, Flag, has

# A point is added whenever the working time has grown by this share. At the limit, every second is dropped.
POINT_GROWTH, MAX_POINTS = 1 / 32, 64
# Code that is marked as a checkpoint may have had nothing to save. It then takes less than both of these.
MIN_SAVE_S, MIN_SHARE_OF_LONGEST_SAVE = 1e-4, 0.01


def advanced(progress: Progress, block: Block) -> Progress:
    """`progress` with the steps of the block that follows it."""
    rows, weight = block.rows[:, 0], block.weight
    moves = rows[COUNTED] if COUNTED in (rows.dtype.names or ()) else has(rows, Flag.UPDATED)
    counted = progress.counted + weight * np.cumsum(moves, dtype=float)
    saving_s = rows["phases"][:, CHECKPOINT].astype(float) / 1000
    longest_s = max(progress.longest_save_s, float(saving_s.max()))
    saves = np.flatnonzero(saving_s >= max(MIN_SAVE_S, MIN_SHARE_OF_LONGEST_SAVE * longest_s))
    progress = replace(
        progress,
        steps=block.first_step + block.stands_for,
        counted=round(counted[-1]),
        seconds=progress.seconds + weight * float(rows["phases"].sum(dtype=float)) / 1000,
        checkpoint_s=progress.checkpoint_s + weight * float(saving_s.sum()),
        saves=progress.saves + round(weight * len(saves)),
        longest_save_s=longest_s,
        last_save=round(counted[saves[-1]]) if len(saves) else progress.last_save,
    )
    points = progress.points
    if points and progress.working_s < (1 + POINT_GROWTH) * points[-1][1]:
        return progress
    kept = points[::2] if len(points) >= MAX_POINTS else points
    return replace(progress, points=(*kept, (progress.counted, round(progress.working_s, 3))))


def extended(progress: Progress, steps: int) -> Progress:
    """An estimate of `progress` after so many steps, where the last ones were never recorded."""
    if not 0 < progress.steps < steps:
        return progress
    more = round((steps / progress.steps - 1) * progress.counted)
    # The first steps are slow, so the pace is that of the latest ones.
    more_s = progress.working_s - working_s_until(progress, progress.counted - more)
    return replace(progress, steps=steps, counted=progress.counted + more, seconds=progress.seconds + more_s)


def working_s_until(progress: Progress, counted: int) -> float:
    """The run's working time up to that count."""
    counts, seconds = zip((0, 0.0), *progress.points, (progress.counted, progress.working_s), strict=True)
    return float(np.interp(counted, counts, seconds)) if counted > 0 else 0.0

"""Compares a checkpoint's size with the model's, and finds the ranks that delay a distributed save."""

import numpy as np

from ..analyse.run import Run
from ..records import wording
from ..records.phases import CHECKPOINT
from ..records.steps import SAVE_WAIT
from .model.claims import BESIDE_THE_WORST

# Tensors that take this many times their own size in a file are parts of larger ones.
BLOATED = 2.0
CLONE = "Clone each tensor before it is saved: torch.save writes all of the memory that a view is part of."


def holds_views(run: Run) -> bool:
    counters = run.meta.counters.values()
    return sum(one.saved_bytes for one in counters) > BLOATED * sum(
        one.saved_tensor_bytes for one in counters
    )


def size_sentence(run: Run) -> str:
    sizes = [one.saved_bytes for one in run.meta.counters.values() if one.saved_bytes]
    if not sizes or not (model := run.mesh.model and run.mesh.model.bytes):
        return ""
    writers = f" over {len(sizes):,} ranks" if len(sizes) > 1 else ""
    times = f"{float(f'{sum(sizes) / model:.2g}'):,g}"
    sentence = (
        f"A checkpoint has {wording.size(sum(sizes))}{writers}, {times} times the size of the weights "
        f"({wording.size(model)})."
    )
    return sentence + " Its tensors are views of larger ones." * holds_views(run)


def slow_writers(run: Run) -> list[int]:
    """The ranks for which the others wait during most of a checkpoint that all write together."""
    if (waited := run.column(SAVE_WAIT)) is None:
        return []
    is_waiting = waited > BESIDE_THE_WORST * waited.max()
    if not is_waiting.any() or 2 * waited[is_waiting].mean() < run.phases_ms[is_waiting, CHECKPOINT].mean():
        return []
    return np.flatnonzero(~is_waiting).tolist()

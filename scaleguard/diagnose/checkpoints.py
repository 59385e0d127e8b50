"""Sets the size of a checkpoint beside the model's."""

from ..analyse.run import Run
from ..records import wording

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
    if not sizes or not (model := run.facts().model.bytes):
        return ""
    writers = f" over {len(sizes):,} ranks" if len(sizes) > 1 else ""
    times = f"{float(f'{sum(sizes) / model:.2g}'):,g}"
    sentence = (
        f"A checkpoint has {wording.size(sum(sizes))}{writers}, {times} times the size of the weights "
        f"({wording.size(model)})."
    )
    return sentence + " Its tensors are views of larger ones." * holds_views(run)

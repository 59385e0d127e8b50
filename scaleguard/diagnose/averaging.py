"""Tells weights that are meant to differ for a while, as under local SGD, from those that drift apart."""

from ..analyse.rounds import PRESENT_MS, PRESENT_ROUNDS
from ..analyse.run import Run
from ..records.steps import Purpose

# Weights may be sent in half as many bits. A collective no larger than `SCALARS_BYTES` carries a loss.
COMPRESSED, SCALARS_BYTES = 0.5, 64


def averages_weights(run: Run, size: int) -> bool:
    """Whether the job's own collectives, beside those for gradients, could even out `size` bytes."""
    sent = 0.0
    for label, source in (run.warmup.sources | run.totals.sources).items():
        operation, in_function, _ = run.name(label).partition(" in ")
        if in_function and source.purpose == Purpose.EXTRA and operation in ("all_reduce", "broadcast"):
            sent += source.peak_bytes
    return sent > SCALARS_BYTES and sent >= COMPRESSED * size


def has_lasted(run: Run, since_step: int) -> bool:
    """Whether what began at that step has had its time to pass, as by a first averaging of the weights."""
    steps = run.steps - since_step
    is_long = steps >= PRESENT_ROUNDS * run.work.accumulation or steps * (run.step_ms or 0) >= PRESENT_MS
    return is_long or run.meta.state != "running"

"""Works out why a rank takes longer than its peers in a phase, and what to do about it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..analyse.growth import steady_growth
from ..analyse.run import Run
from ..records.phases import CALLBACKS, CHECKPOINT, COMPUTE, DATA, OTHER, TO_DEVICE, VALIDATION
from .chance import is_computing
from .code import Functions, functions_beside_peers, is_on_device
from .evidence import run_less_often, slowest_span
from .model.claims import Loss

# Inputs this much larger than the peers' are worth pointing out.
LARGER_INPUT = 1.15
FIXES = {
    DATA: "Check that rank's storage, its loader workers and the shard it reads.",
    TO_DEVICE: "Check what that rank does to a batch before the model sees it, and its link to the device "
    "(pin_memory=True, PCIe width, NUMA node).",
    CALLBACKS: run_less_often("it"),
    VALIDATION: "Share validation among all ranks, or validate less often.",
    CHECKPOINT: "Save less often, to faster storage, or asynchronously.",
    OTHER: "Look for code that only that rank runs, outside the model and the callbacks.",
}
COMPUTE_FIX = "Check that machine and its device (clocks, cooling, other processes), or exclude it."
HOST_FIX = "Check that rank's Python and its CPU (code that only it runs, other processes), not its GPU."
SAME_HOST_FIX = "Check that rank's device or cores (clocks, cooling, other processes)."
UNDECIDED_FIX = (
    "There are too few stack samples yet to tell that rank's code from its machine. The report of a longer "
    "run says which it is."
)


@dataclass(frozen=True)
class Reason:
    fix: str
    functions: Functions = field(default_factory=Functions)
    evidence: dict[str, Any] = field(default_factory=dict)
    place: str = ""  # These words follow the phase's name.
    sentence: str = ""
    is_more_work: bool = False  # Otherwise the rank may be doing the same work more slowly.


def why_late(loss: Loss, ranks: list[int], peers: list[int], phase: int, on_host: bool) -> Reason:
    """Explains why `ranks` are slower than `peers` in `phase`.

    `on_host` says that their GPUs are idle then.
    """
    run, their = loss.run, "Its" if len(ranks) == 1 else "Their"
    inputs = run.rounds.per_step(run.rounds.input_size)
    if phase in COMPUTE and inputs[ranks].mean() > LARGER_INPUT * inputs[peers].mean() > 0:
        ratio = float(inputs[ranks].mean() / inputs[peers].mean())
        return Reason(
            "Give every rank the same amount of input: balance the shards by size, not by count.",
            evidence={"input_ratio": ratio},
            sentence=f"{their} inputs are {ratio:.1f} times as large as the peers'.",
            is_more_work=True,
        )
    functions = Functions()
    if on_host or not is_on_device(run, phase):
        functions = functions_beside_peers(loss, ranks, phase, float(loss.means[ranks].sum(axis=1).mean()))
    if phase == CALLBACKS and (span := slowest_span(run, ranks, peers)):
        return Reason(run_less_often(span[0]), functions, {"callback": span[0]}, f", mostly in {span[0]}")
    if phase in COMPUTE and on_host:
        return Reason(HOST_FIX, functions, {"on_host": True}, ", with the GPU waiting for the host")
    fix = FIXES.get(phase, COMPUTE_FIX if len(run.hosts) > 1 else SAME_HOST_FIX)
    if functions.at_fault == "code":
        is_about_hardware = phase in (*COMPUTE, TO_DEVICE, OTHER)
        return Reason("" if is_about_hardware else fix, functions, is_more_work=True)
    if phase in COMPUTE and _leaks(run, ranks):
        return Reason(
            "Stop that growth first, and only then check the machine.",
            evidence={"memory_grows": True},
            sentence=f"{their} memory also keeps growing, and fresh pages take time.",
        )
    return Reason(UNDECIDED_FIX if functions.at_fault == "unknown" else fix, functions)


def _leaks(run: Run, ranks: list[int]) -> bool:
    """Whether `ranks` compute on a CPU and are the only ranks whose memory keeps growing."""
    growth = steady_growth(run.series, "memory_bytes") if is_computing(run, ranks) else None
    return bool(growth and np.flatnonzero(growth.per_step).tolist() == ranks)

"""The job's FLOPs a second, and its devices' peak."""

import re
from typing import NamedTuple

import numpy as np

from ..records.splitting import PRECISIONS
from .run import Run

# These are the makers' teraFLOPs without sparsity, in 16 bits, TF32 and FP32. The first match counts.
PEAKS = {
    "MIG": None,
    "H[12]00 NVL": (835, 418, 60),
    "H[18]00 PCIe": (756, 378, 51),
    "H100|H200|H800": (989, 495, 67),
    "A100|A800": (312, 156, 19.5),
    "L40S": (362, 183, 91.6),
    "L40": (181, 90.5, 90.5),
    "L4": (121, 60, 30.3),
    "A10": (125, 62.5, 31.2),
    "T4": (65, 8.1, 8.1),
    "V100-SXM[23]": (125, 15.7, 15.7),
    "V100-PCIE": (112, 14, 14),
}
SHAPES = "the shapes of the matrix products"


class Figure(NamedTuple):
    value: float | None
    text: str  # where it comes from, or why it is not known


def flops_per_s(run: Run) -> Figure:
    if not run.step_ms or not run.recorded.all():
        return Figure(None, "")
    if given := run.meta.flops_per_step:
        return Figure(1000 * given * run.mesh.replicas / run.step_ms, "the flops_per_step option")
    sizes, total = run.mesh.sizes, 0.0
    tensor, counted_input = sizes.get("tensor", 1), np.zeros(run.world_size)
    for rank in range(run.world_size):
        if (flops := run.counters(rank).flops) is None:
            return Figure(None, "")
        if flops.unknown:
            return Figure(None, flops.unknown)
        if "context" in sizes or (tensor > 1 and not flops.shared):
            return Figure(None, "the shapes do not show which products the parts of a split layer repeat")
        total, counted_input[rank] = total + flops.own + flops.shared / tensor, flops.input_size
    # The steps that were counted may have had larger or smaller batches than the rest.
    then, usual = (
        np.array([counted_input, run.totals.per_step(run.totals.input_size)]) @ run.mesh.batch_shares
    )
    total *= float(usual / then) if then and usual else 1
    return Figure(1000 * total / run.step_ms, SHAPES) if total else Figure(None, "")


def peak_flops(run: Run) -> Figure:
    """The peak FLOPs a second of all the job's devices together."""
    if given := run.meta.peak_flops:
        return Figure(given * run.world_size, "the peak_flops option")
    total, sources = 0.0, set()
    for rank in range(run.world_size):
        facts, flops = run.facts(rank), run.counters(rank).flops
        name = facts.device.name or facts.device.kind
        if not (peaks := next((one for key, one in PEAKS.items() if re.search(rf"\b({key})\b", name)), None)):
            return Figure(None, f"the peak of the device ({name}) is not known")
        if not flops or flops.precision not in PRECISIONS:
            return Figure(None, "the precision of the matrix products is not known")
        total += 1e12 * peaks[PRECISIONS.index(flops.precision)] * max(facts.model.gpus, 1)
        sources.add(f"{name} in {flops.precision}")
    return Figure(total, f"the maker's figure for {', '.join(sorted(sources))}")

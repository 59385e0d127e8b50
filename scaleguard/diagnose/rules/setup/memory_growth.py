"""A rank, its loader's workers or its GPU hold more memory with every step."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from ....analyse.growth import Growth, steady_growth
from ....analyse.run import Run
from ....records import wording
from ....records.report import Severity
from ....records.steps import Array, Flag
from ...rule import Cause, Rule, culprits, for_trainer, who

SERIES = {"process": "memory_bytes", "workers": "worker_memory_bytes", "gpu": "gpu_memory_bytes"}
# A cache that is still filling looks like a leak. It is taken for one once it has used this share of the
# room that it had, has lasted for the shorter time and this many epochs, or has lasted for the longer time.
USED_UP, SHORT_S, EPOCHS, LONG_S = 0.25, 10.0, 1.5, 300.0
# With more time left than this, most jobs end first.
FAR_OFF_S = 3 * 24 * 3600


class MemoryGrowth(Rule):
    name = "memory-growth"
    detects = (
        "The memory of a rank, of its loader's workers or on its GPU grows steadily with the steps. It gives "
        "the bytes a step, and the time left before the nearest limit: a cgroup's, the host's or the "
        "device's. Mapped files and pages that workers share do not count, nor does growth that levels off."
    )
    matters = "The job is killed hours in, usually without a word on why, and the other ranks then hang."
    fix = (
        "Find what is kept from step to step. Store `loss.item()` or `output.detach().cpu()` in place of "
        "tensors with their graphs, reset metrics, and bound caches."
    )
    false_alarms = (
        "A cache or replay buffer that is still filling after several epochs, after five minutes of a "
        "stream, when the run ends, or when it has taken a quarter of the free memory."
    )
    unseen_on_hardware = "The memory of a GPU."

    def check(self, run: Run) -> Iterator[Cause]:
        found = {kind: grown for kind in SERIES if (grown := steady_growth(run.series, SERIES[kind]))}
        on_hosts = [growth.per_second for kind, growth in found.items() if kind != "gpu"]
        for kind, growth in found.items():
            left = run.series["gpu_memory_left_bytes" if kind == "gpu" else "memory_left_bytes"][-1]
            falling = growth.per_second if kind == "gpu" else _under_one_limit(run, np.sum(on_hosts, axis=0))
            yield _cause(
                run, kind, growth, np.where(np.isnan(left), np.inf, left / np.maximum(falling, 1e-9))
            )


def _under_one_limit(run: Run, rates: Array) -> Array:
    """For each rank, the sum of `rates` over the ranks that draw on the same memory."""
    pools, sums = [], Counter[tuple[str, str]]()
    for rank, rate in enumerate(rates.tolist()):
        facts, limit = run.facts(rank), run.counters(rank).memory_limit
        machine, cgroup = facts.machine.kernel_id or facts.host, limit.cgroup if limit else ""
        pools.append((machine, cgroup))
        sums.update(dict.fromkeys({(machine, ""), (machine, cgroup)}, rate))
    return np.array([sums[pool] for pool in pools], float)


def _cause(run: Run, kind: str, growth: Growth, left_s: Array) -> Cause:
    ranks = np.flatnonzero(growth.per_step).tolist()
    first = min(ranks, key=lambda rank: (left_s[rank], -growth.per_step[rank]))
    per_step, seconds_left = float(growth.per_step[first]), float(left_s[first])
    limit = None if kind == "gpu" else run.counters(first).memory_limit
    named = f"r{who(run, ranks)[1:]}" if culprits(run, ranks) else "each rank" if ranks[1:] else "the job"
    subject = {
        "process": f"The memory of {named} grows",
        "workers": f"The loader's workers of {named} grow",
        "gpu": f"The GPU memory of {named} grows",
    }[kind]
    message = (
        f"{subject} by {wording.size(per_step)} a step, and {'have' if kind == 'workers' else 'has'} for "
        f"{wording.count(round(growth.steps[first]), 'step')}."
    )
    if math.isfinite(seconds_left):
        full = "the GPU is full"
        if kind != "gpu":
            owner = "its cgroup's limit" if limit and limit.kind == "cgroup" else "the host's memory"
            full = f"{owner}{f' of {wording.size(limit.bytes)}' if limit else ''} is used up"
        message += f" At that rate {full} in about {_duration(seconds_left)}."
    severity: Severity = "info" if FAR_OFF_S < seconds_left < math.inf else "warning"
    if not _is_no_cache(run, growth, first, seconds_left):
        severity, message = "info", f"{message} It may be a cache that is still filling."
    steps_per_s = growth.steps[first] / growth.seconds[first]
    return Cause(
        ranks=culprits(run, ranks),
        at_least=severity,
        since_step=round(growth.since_step[first]) or None,
        message=message,
        evidence={
            "grows": kind,
            "bytes_per_step": per_step,
            "seconds_left": seconds_left,
            "steps_left": seconds_left * steps_per_s,
            "limit": "device" if kind == "gpu" else limit.kind if limit else None,
            "limit_bytes": limit.bytes if limit else None,
        },
        fix=_fix(run, kind),
    )


def _is_no_cache(run: Run, growth: Growth, rank: int, left_s: float) -> bool:
    steps, seconds = growth.steps[rank], growth.seconds[rank]
    if run.meta.state != "running" or seconds >= USED_UP * (seconds + left_s):
        return True
    ended_epochs = run.ever(Flag.EPOCH_START)[rank] - 1
    if seconds >= SHORT_S and steps * ended_epochs >= EPOCHS * run.steps:
        return True
    # A cache of the samples is full after one epoch. If there is room for that, there is time to wait and
    # see.
    loader = run.facts(rank).loader
    samples = (loader.dataset_length or 0) / (loader.shard[1] if loader.shard else 1)
    to_go = EPOCHS * samples / run.work.batch_size - run.steps if run.work.batch_size else 0
    return bool(seconds >= LONG_S and not 0 < to_go * seconds / steps < left_s)


def _fix(run: Run, kind: str) -> str:
    if kind == "workers":
        fix = (
            "Look in the data set and the collate function for a list, a cache or open files that only grow."
        )
        if not run.facts().loader.persistent_workers:
            return fix
        setting = for_trainer(run, "persistent_workers", transformers="dataloader_persistent_workers")
        return f"{fix} Until then, {setting}=False frees it after each epoch."
    place = for_trainer(
        run,
        "the training loop",
        lightning="training_step, the callbacks and the metrics",
        ignite="the step function and the handlers, such as an EpochOutputStore,",
        transformers="compute_loss and the callbacks",
    )
    return (
        f"Look in {place} for what is kept from step to step. Keep loss.item() or output.detach()"
        f"{'.cpu()' if kind == 'gpu' else ''} in place of a tensor with its graph, and empty such lists."
    )


def _duration(seconds: float) -> str:
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return wording.count(round(seconds / length), unit)
    return wording.count(round(seconds), "second")

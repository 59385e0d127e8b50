"""Reports a rank, its loader's workers or its GPU that hold more memory, descriptors or threads with time."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from ....analyse.growth import MIN_BYTES, MIN_READINGS, Growth, steady_growth
from ....analyse.run import Run
from ....analyse.series import Series
from ....records import wording
from ....records.steps import Array
from ...leaks import Leak, seconds_left
from ...rule import Cause, Rule, culprits, for_trainer
from ...settings import loader_option

SERIES = {"process": "memory_bytes", "workers": "worker_memory_bytes", "gpu": "gpu_memory_bytes"}
# By its series, this is what a handle is called and what happens at its limit.
HANDLES = {
    "descriptors": ("file descriptors", 'it fails with "Too many open files"'),
    "threads": ("threads", "it cannot start another thread"),
}
# Thread pools, loaders and trackers open up to this many as a run settles.
MIN_HANDLES, MIN_GROUPS = 32, 4
# Growth this close to the size of a batch may be the batches themselves.
ONE_BATCH = 0.15
KEPT_BATCHES = "Something may keep every batch, as itertools.cycle(loader) does. "


class MemoryGrowth(Rule):
    name = "memory-growth"
    detects = (
        "The memory of a rank, of its loader's workers or on its GPU grows steadily with the steps. It gives "
        "the bytes a step, and the time left before the nearest limit: a cgroup's, the host's or the "
        "device's. Mapped files and pages that workers share do not count, nor does growth that levels off. "
        "It follows a rank's file descriptors and threads in the same way."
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
            falling = growth.per_second if kind == "gpu" else _under_one_limit(run, np.sum(on_hosts, axis=0))
            room = "gpu_memory_left_bytes" if kind == "gpu" else "memory_left_bytes"
            yield _of_memory(Leak(run, growth, seconds_left(run, SERIES[kind], room, falling)), kind)
        if handles := {
            kind: grown for kind in HANDLES if (grown := steady_growth(run.series, kind, MIN_HANDLES))
        }:
            yield _of_handles(run, handles)


def may_be_growing(series: Series) -> bool:
    """Whether a number has grown so much that a leak could show before there are enough readings for it."""
    least = dict.fromkeys(SERIES.values(), MIN_BYTES) | dict.fromkeys(HANDLES, MIN_HANDLES)
    return len(series) > 1 and any(
        (series[name][-1] - np.fmin.reduce(series[name]) >= least[name] / (2 * MIN_READINGS)).any()
        for name in least.keys() & series.names
    )


def _under_one_limit(run: Run, rates: Array) -> Array:
    """For each rank, the sum of `rates` over the ranks that share its memory limit."""
    pools, sums = [], Counter[tuple[str, str]]()
    for rank, rate in enumerate(rates.tolist()):
        facts, limit = run.facts(rank), run.counters(rank).memory_limit
        machine, cgroup = facts.machine.kernel_id or facts.host, limit.cgroup if limit else ""
        pools.append((machine, cgroup))
        sums.update(dict.fromkeys({(machine, ""), (machine, cgroup)}, rate))
    return np.array([sums[pool] for pool in pools], float)


def _of_memory(leak: Leak, kind: str) -> Cause:
    per_step, steps = float(leak.growth.per_step[leak.first]), round(leak.growth.steps[leak.first])
    limit = None if kind == "gpu" else leak.run.counters(leak.first).memory_limit
    subject = {
        "process": f"The memory of {leak.whose} grows",
        "workers": f"The loader's workers of {leak.whose} grow",
        "gpu": f"The GPU memory of {leak.whose} grows",
    }[kind]
    owner = "its cgroup's limit" if limit and limit.kind == "cgroup" else "the host's memory"
    batch_bytes = leak.run.work.input_size * leak.run.facts(leak.first).batching.element_bytes
    keeps_batches = math.isclose(per_step, batch_bytes, rel_tol=ONE_BATCH)
    return leak.cause(
        f"{subject} by {wording.size(per_step)} a step, and {'have' if kind == 'workers' else 'has'} for "
        f"{wording.count(steps, 'step')}.{' That is the size of one batch.' * keeps_batches}",
        "the GPU is full"
        if kind == "gpu"
        else f"{owner}{f' of {wording.size(limit.bytes)}' if limit else ''} is used up",
        {
            "grows": kind,
            "bytes_per_step": per_step,
            "limit": "device" if kind == "gpu" else limit.kind if limit else None,
            "limit_bytes": limit.bytes if limit else None,
        },
        KEPT_BATCHES * keeps_batches + _fix(leak.run, kind),
    )


def _of_handles(run: Run, found: dict[str, Growth]) -> Cause:
    """One finding for leaked descriptors and threads, since they mostly leak together."""
    leaks = {
        kind: Leak(run, growth, seconds_left(run, kind, f"{kind}_left", growth.per_second))
        for kind, growth in found.items()
    }
    kind = min(leaks, key=lambda kind: leaks[kind].left_s[leaks[kind].first])
    leak = leaks[kind]
    rates = {
        one: float(growth.per_step[leak.first])
        for one, growth in found.items()
        if growth.per_step[leak.first]
    }
    # What leaks less than once a step is given by the epoch.
    steps, period = (
        (run.epoch_steps, "an epoch") if run.epoch_steps and min(rates.values()) < 1 else (1, "a step")
    )
    amounts = wording.listed(
        f"{float(f'{rate * steps:.2g}'):g} {HANDLES[one][0]}" for one, rate in rates.items()
    )
    verb = wording.agree(culprits(run, leak.ranks) or [0], "leaks")
    message = f"{wording.sentence(leak.whose)} {verb} {amounts} {period}."
    fix = "Look for files, sockets, pools or loaders that are made again and again. Close them, or keep one."
    if steady_growth(run.series, "process_groups", MIN_GROUPS):
        message += " Process groups are made and never destroyed."
        persistent = loader_option(run, "persistent_workers", True)
        fix = (
            "Make each process group once, or destroy it after use. torch makes one for every pass over a "
            f"DataPipe, unless it has workers and {persistent}."
        )
    evidence = {"grows": kind, **{f"{one}_per_step": rate for one, rate in rates.items()}}
    return leak.cause(message, HANDLES[kind][1], evidence, fix)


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

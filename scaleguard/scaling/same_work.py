"""Whether the runs of a comparison did the same work, and the unit in which it can be counted."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..diagnose.baseline import SAME_WORK, sample_size_ratio
from .differences import DATA_SET, MODEL, TRAINED
from .measured import Measured
from .run_names import RunName

UNKNOWN_SAMPLES = "The number of samples is not known in every run, so speed-ups go by"


def in_one_unit(runs: list[Measured]) -> tuple[str, list[Measured], list[str]]:
    """The best unit of work that all runs are known in, the runs in that unit, and what to say about it."""

    def counted(batches: Iterable[float]) -> list[Measured]:
        return [
            replace(run, batch=batch, rate=1000 * (batch or 1) * run.replicas / (run.report.step_ms or 1))
            for run, batch in zip(runs, batches, strict=True)
        ]

    if all(run.samples_per_s for run in runs):
        return (
            "samples",
            [replace(run, batch=run.work.batch_size, rate=run.samples_per_s) for run in runs],
            [],
        )
    if all(run.batching.logged_size for run in runs):
        why = f"{UNKNOWN_SAMPLES} steps, each weighted by the batch size that it logs."
        return "steps", counted(run.batching.logged_size for run in runs), [why]
    # An epoch may be cut to a fixed number of steps, so batches of equal size are the better evidence.
    equal_batches = all(run.work.input_size and not _input_ratio(run, runs[0]) for run in runs)
    same_data = len({run.settings.get(DATA_SET) for run in runs}) == 1
    if same_data and not equal_batches and all(run.epoch_steps and run.batching.whole_epochs for run in runs):
        parts = (1 / ((run.epoch_steps or 1) * run.replicas * run.distinct_share) for run in runs)
        return "epochs", counted(parts), [f"{UNKNOWN_SAMPLES} the time of an epoch."]
    return (
        "steps",
        counted([0] * len(runs)),
        [f"{UNKNOWN_SAMPLES} steps, and assume the same batch per rank."],
    )


def _input_ratio(run: Measured, base: Measured) -> float | None:
    """How many times as large the batches of `run` are, or None where they are not known to differ."""
    own, others = run.work.input_size, base.work.input_size
    return own / others if own and others and not math.isclose(own, others, rel_tol=SAME_WORK) else None


def other_work_warnings(
    measured: list[Measured], names: list[RunName], at: int, other_jobs: list[list[str]]
) -> Iterator[str]:
    base = measured[at]
    for run, name, other_job in zip(measured, names, other_jobs, strict=True):
        opening = f"{name.subject(True)} did different work from {names[at].subject()}"
        yield from (f"{opening}: {how}." for how in other_job)
        if scaling_kind(run, base) == "mixed":
            yield f"{opening}: neither its batch per rank nor its global batch is the same."
        elif scaling_kind(run, base) == "same size" and not _same_batch(run, base):
            sizes = run.work.batch_size, base.work.batch_size
            yield f"{opening}: its batch size is " + (
                "{:g}, not {:g}.".format(*sizes)
                if all(sizes)
                else f"{run.batch / base.batch:.2g} times as large."
            )


def sample_differences(run: Measured, base: Measured) -> list[str]:
    """What makes a sample take more or less work in `run`, so that its speed-up says nothing of scaling."""
    found = []
    if (model := run.settings.get(MODEL)) != base.settings.get(MODEL):
        found.append(f"its model is {model}, not {base.settings.get(MODEL)}")
    elif (size := run.settings.get(TRAINED)) != base.settings.get(TRAINED):
        found.append(f"it trains {size} of its parameters, not {base.settings.get(TRAINED)}")
    if ratio := sample_size_ratio(run.work, base.work):
        found.append(f"its samples are {ratio:.2g} times as large")
    elif not run.batch and (ratio := _input_ratio(run, base)):
        found.append(f"its batches are {ratio:.2g} times as large")
    return found


def _global_batch(run: Measured) -> float:
    return run.batch * run.work.accumulation * run.replicas


def _same_batch(run: Measured, base: Measured) -> bool:
    sizes = run.batch, base.batch
    return not all(sizes) or math.isclose(*sizes, rel_tol=SAME_WORK)


def scaling_kind(run: Measured, base: Measured) -> str:
    if run is base:
        return "reference"
    if run.report.world_size == base.report.world_size:
        return "same size"
    if not run.batch or not base.batch:
        return "unknown"
    growth = _global_batch(run) / _global_batch(base)
    # The nearer of the two wins, since both are near where the world sizes hardly differ.
    misses = {"strong": abs(math.log(growth)), "weak": abs(math.log(growth * base.replicas / run.replicas))}
    kind = min(misses, key=lambda kind: misses[kind])
    return kind if misses[kind] <= SAME_WORK else "weak" if _same_batch(run, base) else "mixed"

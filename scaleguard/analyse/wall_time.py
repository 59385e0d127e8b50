"""Where rank 0's wall time has gone since its process started."""

from ..records.phases import CHECKPOINT, VALIDATION
from .run import Run

START_UP = ("imports", "setup", "rendezvous", "compiling")


def wall_time_s(run: Run) -> dict[str, float]:
    """The parts add up to the whole. What the first steps take beyond later ones belongs to the start."""
    if 0 not in run.meta.launches:
        return {}
    seconds = (run.warmup.phases_ms[0] + run.totals.phases_ms[0] * run.warmed_up) / 1000
    validation_s, checkpoints_s = float(seconds[VALIDATION]), float(seconds[CHECKPOINT])
    found = start_up_s(run, 0) | {
        "steps": float(seconds.sum()) - validation_s - checkpoints_s - warmup_extra_s(run, 0),
        "validation": validation_s,
        "checkpoints": checkpoints_s,
    }
    if run.meta.state != "running":
        is_whole = run.facts().stopped_at_step is None and not run.steps_without_records
        rest = "end" if is_whole else "unmeasured"
        found[rest] = max(run.meta.elapsed_s - float(seconds.sum()), 0.0)
    return {part: round(value, 3) for part, value in found.items()}


def start_up_s(run: Run, rank: int) -> dict[str, float]:
    """The parts of a rank's start-up, which include what its first steps take beyond later ones."""
    launch, extra_s = run.meta.launches[rank], warmup_extra_s(run, rank)
    compiling_s = min(launch.warmup_compiling_s, extra_s)
    return {
        "imports": launch.imports_s,
        "setup": launch.setup_s + extra_s - compiling_s,
        "rendezvous": launch.rendezvous_s,
        "compiling": launch.compiling_s + compiling_s,
    }


def warmup_extra_s(run: Run, rank: int) -> float:
    """How much longer a rank's warm-up took than as many later steps do, validation and checkpoints aside."""
    if not run.warmed_up:
        return 0.0
    extra_ms = run.warmup.phases_ms[rank] - run.warmup.steps[rank] * run.phases_ms[rank]
    return max(float(extra_ms.sum() - extra_ms[[VALIDATION, CHECKPOINT]].sum()) / 1000, 0.0)

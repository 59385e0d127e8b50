"""Python's garbage collector makes ranks late."""

from collections.abc import Iterator

from ...analyse.run import Run
from ...records import wording
from ...records.phases import PHASES
from ..evidence import main_phase, main_ranks
from ..rule import FLOOR_MS, Cause, Rule, Stage, costs, culprits, timed, where

# Fewer pauses than this on a rank say nothing about whether its peers have them too.
MIN_PAUSES_TO_BLAME = 3


class GcPauses(Rule):
    name = "gc-pauses"
    stage = Stage.SPECIFIC
    detects = "Pauses of Python's garbage collector, timed by the collector's own callbacks, hold the job up."
    matters = (
        "Each rank pauses at a different step and all the others wait, so the loss grows with the ranks."
    )
    fix = "Call `gc.freeze()` after set-up, or `gc.disable()` and collect on all ranks at the same step."
    false_alarms = "None known: the pauses are measured, not inferred. A single pause is only information."

    def check(self, run: Run) -> Iterator[Cause]:
        if not timed(run):
            return
        rounds = run.rounds
        cost = rounds.price(rounds.gc)
        if cost * rounds.step_ms < FLOOR_MS:
            return
        removed = rounds.gc_phases
        longest = float(rounds.gc.max())
        pauses = int((rounds.gc >= longest / 3).sum())
        ranks = main_ranks(rounds.per_step(rounds.gc))
        if pauses < MIN_PAUSES_TO_BLAME * len(ranks):
            ranks = list(range(run.world_size))
        yield Cause(
            ranks=culprits(run, ranks),
            phase=PHASES[main_phase(run, removed)],
            cost=cost,
            sustained=rounds.price(rounds.gc, spikes=2),
            message=f"Garbage collection stops training{where(run, ranks)} for up to "
            f"{wording.milliseconds(longest)} at a "
            f"time{', and the other ranks wait' if run.world_size > 1 else ''}. {costs(run, cost)}",
            evidence={"longest_pause_ms": longest, "gc_ms": rounds.per_step(rounds.gc)[ranks].mean()},
            fix="Call gc.freeze() once the model and data are built; or gc.disable(), and gc.collect() on "
            "all ranks every few hundred steps. Remove any gc.collect() that runs on every step.",
            removed=removed,
        )

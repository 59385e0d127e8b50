"""Some rank is late on most steps, and it is a different one each time."""

from collections.abc import Iterator

import numpy as np

from ...analyse.rounds import Rounds, excess
from ...analyse.run import Run
from ...records import wording
from ...records.phases import ASIDE, OWN, PHASES, WAIT
from ..evidence import busy_gpu_note, is_computing
from ..rule import FLOOR_MS, Cause, Rule, Stage, costs, for_trainer, hiccups, timed
from ..settings import accumulation, can_accumulate

# From this correlation on, input size explains half of the variance in lateness.
FOLLOWS_INPUT = 0.7
# With this share of all lateness on one rank, the ranks are not taking turns.
ONE_RANK = 0.9
# Accumulation evens out only what the ranks take in turn: not the excess of one with this many times its
# share.
LOPSIDED = 1.5


class UnevenLoad(Rule):
    name = "uneven-load"
    stage = Stage.REMAINDER
    detects = (
        "Ranks wait for one another, and the late rank changes from step to step. It says when lateness "
        "follows the size of the input. Below a warning, it is shown only in that case."
    )
    matters = "Every step takes as long as its slowest rank, and with more ranks the slowest gets slower."
    fix = (
        "Batch by length or token count so that ranks get equal work, or accumulate so that differences "
        "even out."
    )
    false_alarms = (
        "Other programs that disturb the machines look the same as uneven work. So CPU ranks of one host "
        "that do nothing but compute get a warning only where evening out their times would win 10%."
    )

    def check(self, run: Run) -> Iterator[Cause]:
        if run.world_size == 1 or not timed(run):
            return
        rounds, totals = run.rounds, run.totals
        correlation = max(_input_correlation(rounds), _correlation(*totals.input_moments))
        follows_input = correlation >= FOLLOWS_INPUT
        # Work that comes with the input has to be done by some rank, so at best nobody waits.
        over_mean = np.maximum(rounds.own - rounds.own.mean(axis=1, keepdims=True), 0)
        late = np.maximum(excess(rounds.own), rounds.late)
        if follows_input:
            idle = rounds.phases[..., WAIT].mean(axis=1, keepdims=True)
            late = np.maximum(
                over_mean, np.minimum(idle, late.max(axis=1, keepdims=True)) * (rounds.steps > 1)[:, None]
            )
        cost = rounds.price(late, in_turns=not follows_input)
        latest = (rounds.late if rounds.late.any() else rounds.own).argmax(axis=1)
        blame = rounds.per_step(np.maximum(excess(rounds.own), rounds.late))
        if cost * rounds.step_ms < FLOOR_MS or blame.max() >= ONE_RANK * blame.sum():
            return
        on_latest = rounds.phases[np.arange(len(rounds)), latest] - rounds.phases.mean(axis=1)
        by_phase = rounds.per_step(on_latest)
        if by_phase[OWN].max() < cost * rounds.step_ms / 4 and totals.late_by_phase.any():
            by_phase = (
                totals.late_by_phase
            )  # The ranks' sums over a round are equal, and their steps are not.
        phase = PHASES[OWN[int(by_phase[OWN].argmax())]]
        late_ms = float(rounds.per_step(np.maximum(excess(rounds.own), rounds.late).max(axis=1)))
        top_share = float(blame.max() / blame.sum())
        message = (
            "The late rank changes from step to step: no rank has more than "
            f"{wording.percent(top_share)} of the lateness. The latest is {wording.milliseconds(late_ms)} a "
            f"step behind its peers, mostly in {phase}. {costs(run, cost)}"
        )
        # The cores of one machine vary by themselves, so there only what evening out would win counts.
        noisy = run.on_one_cpu_host and not follows_input and is_computing(run, range(run.world_size))
        sustained = rounds.price(over_mean if noisy else late, hiccups(rounds)) - FLOOR_MS / rounds.step_ms
        if follows_input:
            message += f" Lateness follows input size (correlation {correlation:.2f})."
            fix = f"Give the ranks equal work on each step: {_equal_batches(run)}"
        else:
            fix = f"Find what varies in {phase} from batch to batch."
            in_turns = top_share < LOPSIDED * max(1 / run.world_size, 1 / 3)
            if PHASES.index(phase) in ASIDE:
                fix = f"Give the ranks equal work in {phase}, on the same steps, or run it less often."
            elif in_turns and run.work.accumulation == 1 and can_accumulate(run):
                fix += f" Or accumulate over 4 steps, so that it evens out ({accumulation(run, 4)})."
            sustained -= (queued := float(run.run_queue_share.mean())) * 2
            if queued * 4 >= cost:
                message += f" Ranks spend {wording.percent(queued)} of their time waiting for a core."
                fix = "Give the ranks cores that nothing else uses. " + fix
        yield Cause(
            phase=phase,
            cost=cost,
            sustained=sustained,
            doubt=None if follows_input else "ranks take turns waiting for each other, for no known reason",
            message=message + busy_gpu_note(run),
            evidence={
                "late_ms": late_ms,
                "most_often_last_share": top_share,
                "input_size_correlation": correlation,
                "follows_input_size": follows_input,
            },
            fix=fix,
        )


def _equal_batches(run: Run) -> str:
    if "LengthGrouped" in run.facts().loader.sampler:
        return "batch by token count, or pack sequences."
    grouped = "group_by_length=True"
    if not run.facts().versions.get("transformers", "").startswith("4."):
        grouped = 'train_sampling_strategy="group_by_length"'
    return "batch by length or token count, or pack sequences." + for_trainer(
        run,
        "",
        lightning=" Lightning reshuffles unless the Trainer has use_distributed_sampler=False.",
        transformers=f" TrainingArguments({grouped}) batches by length.",
        fabric=" Fabric reshuffles unless setup_dataloaders has use_distributed_sampler=False.",
    )


def _input_correlation(rounds: Rounds) -> float:
    """How well a rank's input size, against its peers' in the same round, predicts its time."""
    size, time = (values - values.mean(axis=1, keepdims=True) for values in (rounds.input_size, rounds.own))
    size = size.astype(np.float64)
    return _correlation((size * time).sum(), (size**2).sum(), (time**2).sum())


def _correlation(products: float, squares: float, other_squares: float) -> float:
    spread = float(np.sqrt(squares * other_squares))
    return float(products / spread) if spread else 0.0

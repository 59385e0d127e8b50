"""Some rank is late on most steps, and it is a different one each time."""

from collections.abc import Iterator

import numpy as np

from ...analyse.rounds import Rounds, excess, peers_pace
from ...analyse.run import Run
from ...records import wording
from ...records.phases import ASIDE, OWN, PHASES
from ..evidence import busy_gpu_note
from ..rule import FLOOR_MS, Cause, Rule, Stage, costs, hiccups, timed

# From this correlation on, input size explains half of the variance in lateness.
FOLLOWS_INPUT = 0.7
# With this share of all lateness on one rank, the ranks are not taking turns.
ONE_RANK = 0.9
# Ranks that want a core for this share of their own time do not sleep or wait for anything else.
COMPUTING = 0.95


class UnevenLoad(Rule):
    name = "uneven-load"
    stage = Stage.REMAINDER
    detects = (
        "Ranks wait for one another, and the late rank changes from step to step. It says when lateness "
        "follows the size of the input. Lateness that waiting for a core accounts for is information, not "
        "a warning."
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
        rounds = run.rounds
        correlation = _input_correlation(rounds)
        follows_input = correlation >= FOLLOWS_INPUT
        # Work that comes with the input has to be done by some rank: the best case is everyone at the mean.
        over_mean = np.maximum(rounds.own - rounds.own.mean(axis=1, keepdims=True), 0)
        removed = over_mean if follows_input else excess(rounds.own)
        cost, gain = rounds.price(removed), rounds.gain_ms(removed)
        latest = rounds.own.argmax(axis=1)
        blame = np.bincount(latest, gain * rounds.weight, run.world_size)
        if cost * rounds.step_ms < FLOOR_MS or blame.max() >= ONE_RANK * blame.sum():
            return
        on_latest = rounds.phases[np.arange(len(rounds)), latest] - rounds.phases.mean(axis=1)
        phase = PHASES[OWN[int(rounds.per_step(on_latest)[OWN].argmax())]]
        late_ms = float(rounds.per_step(rounds.own.max(axis=1) - peers_pace(rounds.own)[:, 0]))
        top_share = float(np.bincount(latest).max() / len(rounds))
        message = (
            "The late rank changes from step to step: no rank is last on more than "
            f"{wording.percent(top_share)} of steps. The last one is {wording.milliseconds(late_ms)} a step "
            f"behind its peers, mostly in {phase}. {costs(cost)}"
        )
        # Cores of one machine vary by themselves, so there only what evening out would win makes a warning.
        lasting = over_mean if _only_computing_on_one_host(run) else removed
        sustained = rounds.price(lasting, hiccups(rounds)) - FLOOR_MS / rounds.step_ms
        if follows_input:
            message += f" Lateness follows input size (correlation {correlation:.2f})."
            fix = "Give the ranks equal work on each step: batch by length or token count, or pack sequences."
            if run.facts().trainer == "lightning":
                fix += " Lightning reshuffles unless the Trainer has use_distributed_sampler=False."
        else:
            fix = (
                f"Give the ranks equal work in {phase}, on the same steps, or run it less often."
                if PHASES.index(phase) in ASIDE
                else f"Find what varies in {phase} from batch to batch, or accumulate gradients so that it "
                "evens out."
            )
            sustained -= (queued := float(run.run_queue_share.mean())) * 2
            if queued * 4 >= cost:
                message += f" Ranks spend {wording.percent(queued)} of their time waiting for a core."
                fix = "Give the ranks cores that nothing else uses. " + fix
        yield Cause(
            phase=phase,
            cost=cost,
            sustained=sustained,
            message=message + busy_gpu_note(run),
            evidence={
                "late_ms": late_ms,
                "most_often_last_share": top_share,
                "input_size_correlation": correlation,
                "follows_input_size": follows_input,
            },
            fix=fix,
        )


def _only_computing_on_one_host(run: Run) -> bool:
    counters = [c for c in run.meta.counters.values() if c.seconds]
    if not run.on_one_cpu_host or not counters:
        return False
    busy = sum(c.cpu_s + c.run_queue_s for c in counters) / sum(c.seconds for c in counters)
    return busy >= COMPUTING * run.share(*OWN)


def _input_correlation(rounds: Rounds) -> float:
    """How well a rank's input size, against its peers' in the same round, predicts its time."""
    size, time = (values - values.mean(axis=1, keepdims=True) for values in (rounds.input_size, rounds.own))
    size = size.astype(np.float64)
    spread = float(np.sqrt((size**2).sum() * (time**2).sum()))
    return float((size * time).sum() / spread) if spread else 0.0

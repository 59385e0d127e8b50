"""Reports a job in which some rank is late on most steps, but a different one each time."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ....analyse.rounds import Rounds
from ....analyse.run import Run
from ....records import wording
from ....records.phases import ASIDE, OWN, PHASES, WAIT
from ....records.steps import Array
from ...chance import is_computing, queueing_ms
from ...evidence import busy_gpu_note
from ...grading import least_cost
from ...model.claims import Claim, Label, Loss
from ...model.judging import is_notable
from ...model.peers import in_turns
from ...rule import Rule, Stage
from ...settings import accumulation, batching_by_length, can_accumulate

# From this correlation on, input size explains half of the variance in lateness.
FOLLOWS_INPUT = 0.7
# With this share of all lateness on one rank, the ranks are not taking turns.
ONE_RANK = 0.9
# Accumulation evens out only lateness that rotates among the ranks. It does not help a rank that has this
# many times an even share of the lateness.
LOPSIDED = 1.5


class UnevenLoad(Rule):
    name = "uneven-load"
    stage = Stage.REST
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

    def check(self, run: Run) -> Iterator[Claim]:
        rounds = run.rounds
        apart_ms = np.maximum(rounds.phases[..., WAIT], rounds.late).max(axis=1)
        if not is_notable(rounds, apart_ms, least_cost(run.meta.thresholds)):
            return
        follows_input = _input_correlation(run) >= FOLLOWS_INPUT
        late = _evened_out(rounds) if follows_input else np.maximum(in_turns(rounds), rounds.late)
        shares = _by_phase(run)
        ms = {phase: late * shares[phase] for phase in OWN}
        yield Claim(ms, partial(_label, follows_input), in_turns=not follows_input)


def _evened_out(rounds: Rounds) -> Array:
    """[round, rank]: the time saved if all ranks had equal work.

    Some rank has to do the work that comes with the input, so the best case is that no rank waits.
    """
    over_mean = np.maximum(rounds.stages.over_the_mean(rounds.own), 0)
    idle = np.minimum(rounds.phases[..., WAIT].mean(axis=1), rounds.late.max(axis=1))
    return np.maximum(over_mean, idle[:, None])  # type: ignore[no-any-return]


def _by_phase(run: Run) -> Array:
    """Each phase's share of the time by which the latest rank is behind."""
    rounds, ms = run.rounds, np.zeros(len(PHASES))
    latest = np.arange(len(rounds)), rounds.stages.over_the_mean(rounds.own).argmax(axis=1)
    ms[OWN] = np.maximum(rounds.per_step(rounds.stages.over_the_mean(rounds.phases)[latest]), 0)[OWN]
    # Under accumulation the ranks' rounds can be equal while their steps are not.
    if ms.sum() < rounds.per_step(rounds.late).mean():
        ms[OWN] = np.maximum(run.totals.late_by_phase, 0)[OWN]
    return ms / max(ms.sum(), 1e-9)


def _label(follows_input: bool, loss: Loss) -> Label:
    run, rounds, correlation = loss.run, loss.run.rounds, _input_correlation(loss.run)
    late, phase = np.maximum(rounds.over_peers, rounds.late), int(_by_phase(run).argmax())
    late_ms, blame = float(rounds.per_step(late.max(axis=1))), rounds.per_step(late)
    top_share, details, chance_ms = float(blame.max() / max(blame.sum(), 1e-9)), [], 0.0
    if follows_input:
        details.append(f"Lateness follows input size (correlation {correlation:.2f}).")
        fix = f"Give the ranks equal work on each step: {batching_by_length(run)}"
    else:
        # A rank that waits for a core is late itself, and makes its peers late for the next round.
        fix, chance_ms = _fix(run, phase, top_share), 2 * queueing_ms(run)
        if chance_ms >= loss.step_ms / 2:
            details.append(
                f"Ranks spend {wording.percent(run.run_queue_share.mean())} of their time waiting for a core."
            )
            fix = f"Give the ranks cores that nothing else uses. {fix}"
        # The cores of one machine vary by themselves, so there only what evening out would win counts.
        if run.on_one_cpu_machine and is_computing(run, range(run.world_size)):
            chance_ms += max(loss.step_ms - float(rounds.per_step(rounds.gain_ms(_evened_out(rounds)))), 0)
    is_one_rank = top_share >= ONE_RANK
    return Label(
        phase=PHASES[phase],
        message="The late rank changes from step to step: no rank has more than "
        f"{wording.percent(top_share)} of the lateness. The latest is {wording.milliseconds(late_ms)} a step "
        f"behind its peers, mostly in {PHASES[phase]}.",
        details=[*details, busy_gpu_note(run)],
        chance_ms=loss.step_ms if is_one_rank else chance_ms,
        doubt="ranks wait for each other, for no known reason" if is_one_rank or not follows_input else None,
        evidence={
            "late_ms": late_ms,
            "most_often_last_share": top_share,
            "input_size_correlation": correlation,
            "follows_input_size": follows_input,
        },
        fix=fix,
    )


def _fix(run: Run, phase: int, top_share: float) -> str:
    if phase in ASIDE:
        return f"Give the ranks equal work in {PHASES[phase]}, on the same steps, or run it less often."
    fix = f"Find what varies in {PHASES[phase]} from batch to batch."
    if top_share < LOPSIDED / min(run.world_size, 3) and run.work.accumulation == 1 and can_accumulate(run):
        return f"{fix} Or accumulate over 4 steps, so that it evens out ({accumulation(run, 4)})."
    return fix


def _input_correlation(run: Run) -> float:
    """How well a rank's input size, against its peers' in the same round or step, predicts its time."""
    size, time = map(run.rounds.stages.over_the_mean, (run.rounds.input_size, run.rounds.own))
    by_round = _correlation((size * time).sum(), (size**2).sum(), (time**2).sum())
    return by_round if run.rounds.stages else max(by_round, _correlation(*run.totals.input_moments))


def _correlation(products: float, squares: float, other_squares: float) -> float:
    spread = float(np.sqrt(squares * other_squares))
    return float(products / spread) if spread else 0.0

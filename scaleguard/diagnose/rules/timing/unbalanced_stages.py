"""Reports a pipeline stage that takes longer than the others."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ....analyse.rounds import Rounds
from ....analyse.run import Run
from ....records import wording
from ....records.phases import COMPUTE, FORWARD, OTHER, PHASES, TO_DEVICE
from ...chance import is_computing, slower_cores_ms
from ...code import Functions, functions_beside_peers, is_on_device
from ...model.claims import Claim, Label, Loss
from ...model.peers import late_ranks
from ...rule import Rule, Stage, who

# Loading, callbacks and checkpoints have rules of their own.
WORK = [TO_DEVICE, *COMPUTE, OTHER]
FIX = (
    "Move layers from that stage to the others; the embedding and the output layer with its loss count too. "
    "If the stages have equal work, check its device."
)


class UnbalancedStages(Rule):
    name = "unbalanced-stages"
    stage = Stage.PEERS
    in_brief = "the pipeline stage of {ranks} is slow in {phase}"
    detects = (
        "All ranks of one pipeline stage compute for longer than the other stages, and those are seen "
        "waiting for it. It names a function that only that stage runs. The cost is the gain if the stage "
        "were as quick as the others, and `cost_if_shared` in the evidence is that of sharing its extra "
        "work evenly among all stages."
    )
    matters = "Every microbatch passes every stage, so the pipeline runs at the pace of the slowest."
    fix = "Start at the function that it names. Otherwise move layers to other stages, or check the device."
    false_alarms = "A slow device under a stage of one rank looks the same as a stage with more layers."
    unseen_on_hardware = "All of it."

    def check(self, run: Run) -> Iterator[Claim]:
        rounds, stages = run.rounds, run.mesh.stages.ranks
        for late in late_ranks(_one_rank_a_stage(rounds)) if stages else ():
            ranks = [rank for stage in late.ranks for rank in stages[stage]]
            spared = np.zeros_like(rounds.late)
            for stage in late.ranks:
                spared[:, stages[stage]] = late.ms[FORWARD][:, [stage]]
            means = rounds.means[:, WORK]
            extra = np.maximum(means[ranks].mean(axis=0) - np.delete(means, ranks, axis=0).mean(axis=0), 1e-9)
            ms = {phase: spared * share for phase, share in zip(WORK, extra / extra.sum(), strict=True)}
            yield Claim(ms, partial(_label, late.ranks, sorted(ranks)), error_ms=late.error_ms)


def _one_rank_a_stage(rounds: Rounds) -> Rounds:
    """The rounds with one rank for each stage, and all of the stage's work summed into `forward`.

    Only that sum decides which stage is the slowest.
    """
    work, firsts = rounds.of(WORK), rounds.of_ranks([ranks[0] for ranks in rounds.stages.ranks])
    phases = np.zeros_like(firsts.phases)
    phases[..., FORWARD] = np.transpose([work[:, ranks].min(axis=1) for ranks in rounds.stages.ranks])
    return replace(firsts, phases=phases)


def _label(slow: list[int], ranks: list[int], loss: Loss) -> Label:
    run, phase, means = loss.run, loss.phase, loss.run.rounds.means
    stages_ms = np.array([means[own][:, WORK].sum(axis=1).min() for own in run.mesh.stages.ranks])
    slow_ms, others_ms = float(stages_ms[slow].mean()), float(np.delete(stages_ms, slow).mean())
    if_shared = loss.price.cost * (1 - len(slow) / len(stages_ms))
    functions, chance_ms = Functions(), 0.0
    if not is_on_device(run, phase):
        functions = functions_beside_peers(loss, ranks, phase, slow_ms - others_ms)
    if functions.at_fault != "code":  # More layers run the same code too, so the machine is not blamed.
        functions, others = Functions(), run.mesh.stages.peers(ranks, run.world_size)
        if run.on_one_cpu_machine and is_computing(run, ranks, others):
            usual, own = means[others].mean(axis=0), means[ranks].mean(axis=0)
            chance_ms = slower_cores_ms(loss, usual, own, run.whole is not None)
    name = f"stage{'s' * (len(slow) > 1)} {wording.listed(map(str, slow))}"
    return Label(
        ranks=ranks,
        phase=PHASES[phase],
        message=f"{who(run, ranks)}, {name} of the pipeline, {wording.agree(ranks, 'works')} for "
        f"{wording.milliseconds(slow_ms)} a step. The other stages work for "
        f"{wording.milliseconds(others_ms)} and then wait; most of the difference is in {PHASES[phase]}.",
        details=[
            f"Sharing that work among all stages would win {wording.percent(if_shared)}.",
            functions.sentence,
        ],
        code=functions.code,
        chance_ms=chance_ms,
        doubt="the stages wait for each other now and then, for no known reason"
        if loss.price.is_vague
        else None,
        evidence={"stages": slow, "stages_ms": stages_ms, "cost_if_shared": if_shared, **functions.evidence},
        fix=f"{functions.start} Otherwise {FIX[0].lower()}{FIX[1:]}" if functions.start else FIX,
    )

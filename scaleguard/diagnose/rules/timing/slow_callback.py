"""Reports callbacks, checkpoints and other work outside the training step that delay the job."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from ....analyse.functions import samples_of
from ....analyse.rounds import Rounds
from ....analyse.run import Run
from ....records import wording
from ....records.phases import CALLBACKS, CHECKPOINT, OTHER, PHASES, VALIDATION
from ....records.steps import Array, Flag
from ...checkpoints import CLONE, holds_views, size_sentence, slow_writers
from ...code import functions_in, main_functions
from ...evidence import run_less_often, slowest_span
from ...gil import gil_claim, held_up_ranks
from ...grading import least_cost
from ...model.claims import Claim, Label, Loss, main_ranks
from ...model.judging import RESOLUTION_MS, is_notable
from ...notes import LARGE_SHARE, UNNAMED_MS
from ...rule import Rule, Stage, culprits, for_trainer, where

FIXES = {
    CALLBACKS: run_less_often("{what}"),
    CHECKPOINT: "Save less often, to faster storage, or asynchronously{how}.",
    OTHER: "Do it less often, or move it off the training thread.",
    VALIDATION: "Shard validation over all ranks and reduce the metrics, or validate less often.",
}
SUBJECTS = {CHECKPOINT: "saving checkpoints", OTHER: "code between the steps' phases"}
SAVING = {
    "otherwise": " (torch.distributed.checkpoint.async_save)",
    "lightning": " (ModelCheckpoint's every_n_train_steps; Trainer(plugins=[AsyncCheckpointIO()]))",
    "transformers": " (save_steps and save_only_model in TrainingArguments)",
}


class SlowCallback(Rule):
    name = "slow-callback"
    stage = Stage.PHASE
    detects = (
        "A logger, callback, handler, checkpoint, or validation on only some ranks, holds the job up, and no "
        "`straggler` finding names it already. It goes by means, so rare spikes count. Validation that all "
        "ranks share is work, not a fault. A function of your own counts too, where it makes `other` a "
        "quarter of the step, and so does a thread that now and then holds the GIL on every rank. A "
        "checkpoint's size is set beside the model's."
    )
    matters = (
        "Training stands still meanwhile, on every rank, and the loss does not shrink as ranks are added."
    )
    fix = "Run it less often, make it asynchronous, or share it among the ranks."
    false_alarms = (
        "A callback that is part of the method, such as a weight average or a learning-rate search."
    )

    def check(self, run: Run) -> Iterator[Claim]:
        rounds = run.rounds
        if len(ranks := held_up_ranks(run)) == run.world_size and (claim := gil_claim(run, ranks)):
            yield claim
        # Time in a collective that could not be split may be waiting, which is not this rank's doing.
        unsplit_ms = run.totals.per_step(run.totals.unsplit_ms)
        for phase in (CALLBACKS, CHECKPOINT, VALIDATION, OTHER):
            ms = rounds.phases[..., phase]
            if phase == VALIDATION:  # Validation time that all ranks have is useful work.
                ms = ms - ms.min(axis=1, keepdims=True)
            if is_notable(rounds, ms, least_cost(run.meta.thresholds)) and _is_a_fault(run, phase, ms):
                own = np.maximum(1 - unsplit_ms / np.maximum(rounds.means[:, phase], 1e-9), 0)
                yield Claim({phase: ms * own}, partial(_label, phase), recurs=True)


def _is_a_fault(run: Run, phase: int, ms: Array) -> bool:
    """Whether the time `ms` in `phase` is a fault.

    It is judged in the part of the run where `ms` is longest, since a new fault hardly moves the means of a
    long run.
    """
    rounds = run.rounds
    part = max(rounds.parts, key=lambda part: rounds.per_step(ms, part).max())
    means = rounds.per_step(ms, part)
    ranks, own_ms = main_ranks(means), float(means.max())
    if phase == VALIDATION:
        return bool(culprits(run, ranks)) and own_ms > rounds[part].means[:, phase].min()
    if phase == OTHER:
        return _is_the_users_own(run, rounds[part], ranks)
    return phase == CHECKPOINT or own_ms >= UNNAMED_MS or _slow_span(run.part(part), ranks) is not None


def _slow_span(run: Run, ranks: list[int], most_ms: float = math.inf) -> str | None:
    span = slowest_span(run, ranks, most_ms=most_ms) or slowest_span(run, ranks)
    return span[0] if span and span[1] >= RESOLUTION_MS else None


def _is_the_users_own(run: Run, rounds: Rounds, ranks: list[int]) -> bool:
    """Whether much of the step is in `other`, and most of that in a function that can be named."""
    # On a GPU the samples show only the host's time, and with no model call seen, `other` includes forward.
    if run.facts().clock != "host" or run.totals.count(Flag.NO_FORWARD).sum() > run.totals.steps.sum() / 2:
        return False
    if rounds.means[ranks, OTHER].mean() < max(UNNAMED_MS, LARGE_SHARE * rounds.step_ms):
        return False
    samples = samples_of(run.meta.profiles, ranks, int(rounds.first_step[0]) + 1)
    own_ms = sum(named.time.ms for named in main_functions(samples, OTHER) if named.frame.own)
    return own_ms > samples.total(OTHER).ms / 2


def _label(phase: int, loss: Loss) -> Label:
    run, ranks, longest_ms = loss.run, loss.ranks, float(loss.ms[phase].max())
    own_ms, what = float(loss.means[ranks, phase].mean()), SUBJECTS.get(phase, PHASES[phase])
    evidence: dict[str, float | str] = {"mean_ms": own_ms, "longest_ms": longest_ms}
    subject = f"{wording.sentence(what)} {'take' if phase == CALLBACKS else 'takes'}"
    if phase == CALLBACKS and (name := _slow_span(run, ranks, 2 * own_ms)):
        what, subject, evidence["callback"] = name, f"Callbacks, mostly {name}, take", name
    functions, is_save = functions_in(loss, ranks, phase), phase == CHECKPOINT
    fix = FIXES[phase].format(what=what, how=for_trainer(run, **SAVING))
    if is_save and (written := sum(one.saved_bytes for one in run.meta.counters.values())):
        evidence |= {"checkpoint_bytes": written, "model_bytes": (run.mesh.model or run.facts().model).bytes}
    writers = slow_writers(run) if is_save else []
    held_up = f"Most of that is waiting for {wording.ranks(writers)} to write." if writers else ""
    return Label(
        ranks=writers or culprits(run, ranks),
        phase=PHASES[phase],
        message=f"{subject} {wording.milliseconds(own_ms)} a step on average{where(run, ranks)}, and up to "
        f"{wording.milliseconds(longest_ms)} at "
        f"once{', while the other ranks wait' * bool(culprits(run, ranks))}.",
        details=[held_up, size_sentence(run) * is_save, functions.sentence],
        code=functions.code,
        evidence=evidence,
        fix=CLONE if is_save and holds_views(run) else functions.fix(fix),
    )

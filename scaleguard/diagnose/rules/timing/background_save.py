"""Reports steps that are slower while a checkpoint is written in the background."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ....analyse.run import Run
from ....records.phases import ASIDE, COMM, OWN, PHASES
from ...background_saves import BackgroundSaves, background_saves
from ...model.claims import Claim, Label, Loss
from ...rule import Rule, Stage

SLOWED = [phase for phase in (*OWN, COMM) if phase not in ASIDE]


class BackgroundSave(Rule):
    name = "background-save"
    stage = Stage.COUNTED
    in_brief = "a checkpoint that is written in the background slows the steps"
    detects = (
        "Steps take longer while `async_save`, or `torch.save` on another thread, is writing. The time for "
        "which training stands still for a save is in `checkpoint`, and belongs to `slow-callback`."
    )
    matters = "A thread that saves competes with training for the GIL, the cores and the network."
    fix = (
        "Save less often, or from a process of its own: "
        "async_save(..., async_checkpointer_type=AsyncCheckpointerType.PROCESS)."
    )
    false_alarms = "Other work that always follows a save, such as an upload, is counted with it."

    def check(self, run: Run) -> Iterator[Claim]:
        rounds, saves = run.rounds, background_saves(run.rounds)
        if not saves or saves.usual_ms is None or saves.saving_ms <= saves.usual_ms:
            return
        usual = rounds[~saves.is_saving].means * rounds.steps[:, None, None]
        over = np.maximum(rounds.phases - usual, 0) * saves.is_saving[:, None, None]
        claim = Claim({phase: over[..., phase] for phase in SLOWED}, partial(_label, saves), recurs=True)
        # A phase also takes longer by chance, so the claim is cut to what the steps really lose.
        won_ms = float(rounds.per_step(rounds.gain_ms(claim.spared)))
        lost_ms = (saves.saving_ms - saves.usual_ms) * saves.share
        yield claim.times(np.full(len(rounds), min(lost_ms / max(won_ms, 1e-9), 1)))


def _label(saves: BackgroundSaves, loss: Loss) -> Label:
    return Label(
        phase=PHASES[loss.phase],
        message=saves.sentence,
        evidence={"saving_share": saves.share, "saving_ms": saves.saving_ms, "usual_ms": saves.usual_ms},
        fix=BackgroundSave.fix,
    )

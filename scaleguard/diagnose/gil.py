"""Claims the time that ranks lose while another thread of their own holds the GIL."""

from functools import partial

import numpy as np

from ..analyse.rounds import MIN_ROUNDS
from ..analyse.run import Run
from ..records import wording
from ..records.phases import ASIDE, DATA, OWN, PHASES
from .code import rival_functions
from .model.claims import Claim, Label, Loss, main_ranks
from .rule import culprits, who

# A thread counts in a round if it is on a core for this share of it.
BUSY = 0.1
FIX = "Move that work into another process, as with a ProcessPoolExecutor: Python runs one thread at a time."


def held_up_ranks(run: Run) -> list[int]:
    rival_ms = run.rounds.per_step(run.rounds.rival_ms)
    return main_ranks(rival_ms) if rival_ms.any() else []


def gil_claim(run: Run, ranks: list[int]) -> Claim | None:
    """Claims the time that `ranks` lose to a thread that holds the GIL.

    Rounds in which that thread runs are compared with the rank's other rounds, or else with its peers.
    """
    rounds, steps = run.rounds, run.rounds.steps[:, None]
    # A thread that every rank has may be the one that loads the data.
    phases = [one for one in OWN if one not in ASIDE and (one != DATA or culprits(run, ranks))]
    is_busy = rounds.rival_ms >= BUSY * rounds.wall_ms[:, None]
    values, peers = rounds.phases[..., phases], sorted(set(range(run.world_size)) - set(ranks))
    theirs, excess = values[:, peers].mean(axis=1) if peers else None, np.zeros_like(values)
    for rank in ranks:
        is_calm = ~is_busy[:, rank]
        if is_calm.sum() >= MIN_ROUNDS:
            usual = np.median((values[:, rank] / steps)[is_calm], axis=0) * steps
        elif theirs is not None:
            usual = theirs
        else:
            continue
        excess[~is_calm, rank] = np.maximum(values[:, rank] - usual, 0)[~is_calm]
    excess *= np.minimum(rounds.rival_ms / np.maximum(excess.sum(axis=2), 1e-9), 1)[..., None]
    ms = {phase: excess[..., at] for at, phase in enumerate(phases)}
    return Claim(ms, partial(_label, ranks), recurs=True) if excess.any() else None


def _label(ranks: list[int], loss: Loss) -> Label:
    run, functions = loss.run, rival_functions(loss.run, ranks)
    lost_ms, share = (
        float(loss.means[ranks].sum(axis=1).mean()),
        run.rounds.share(run.rounds.rival_ms[:, ranks].mean(axis=1)),
    )
    subject = (
        f"{who(run, ranks)} {wording.agree(ranks, 'is', 'are')} late"
        if culprits(run, ranks)
        else "Training is held up"
    )
    whose = "the process's" if not culprits(run, ranks) else wording.agree(ranks, "its", "their")
    inside = f", in {functions.first}," if functions.first else ""
    return Label(
        ranks=culprits(run, ranks),
        phase=PHASES[loss.phase],
        message=f"{subject} by {wording.milliseconds(lost_ms)} a step on average, because another thread of "
        f"{whose} own{inside} holds the GIL. That thread runs {wording.percent(min(share, 1))} of the "
        "time.",
        code=functions.code,
        evidence={"cause": "gil", "lost_ms": lost_ms, "thread_share": share, "at_fault": "code"},
        fix=f"Start at {functions.first}. {FIX}" if functions.first else FIX,
    )

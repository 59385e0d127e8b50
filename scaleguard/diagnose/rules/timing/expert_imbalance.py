"""Reports ranks whose experts are sent more than their share of the tokens."""

from collections.abc import Iterator

import numpy as np

from ....analyse.rounds import Rounds
from ....analyse.run import Run
from ....records import wording
from ....records.phases import BACKWARD, FORWARD, PHASES
from ....records.steps import Array
from ...model.claims import Claim, Label, Loss
from ...rule import Rule, Stage, who

PASSES = [FORWARD, BACKWARD]
# Routing counts as uneven from this many times an even share on. A balanced router stays below by chance.
OVERLOADED = 1.25


class ExpertImbalance(Rule):
    name = "expert-imbalance"
    stage = Stage.COUNTED
    in_brief = "tokens are routed unevenly to the experts"
    detects = (
        "In the all-to-all exchanges of a mixture of experts, a rank receives at least 1.25 times its share "
        "of the bytes, and computes for longer while the others wait. The cost is the gain from even routing."
    )
    matters = "Each exchange waits for the rank with the most tokens, which looks just like a slow device."
    fix = (
        "Add or raise a load-balancing loss, cap each expert's tokens, or spread the busy experts over ranks."
    )
    false_alarms = (
        "It goes by a step's sum, so it misses layers whose imbalances cancel out. It also misses exchanges "
        "that are padded to one size, or that bypass torch.distributed, as DeepEP's do."
    )
    unseen_on_hardware = "All of it."

    def check(self, run: Run) -> Iterator[Claim]:
        rounds, each = run.rounds, np.arange(len(run.rounds))
        spared, passes_ms = np.zeros_like(rounds.late), rounds.of(PASSES)
        for ranks in run.mesh.expert_groups:
            load, ms = _loads(rounds, ranks), passes_ms[:, ranks]
            busiest = each, load.argmax(axis=1)
            over_ms, over = ms[busiest] - ms.mean(axis=1), np.maximum(load[busiest] - 1, 1e-9)
            # `share_ms` is the time that an even share of tokens takes. It cannot exceed what it would be if
            # all of forward and backward grew with the tokens.
            share_ms = np.clip(over_ms / over, 0, ms[busiest] / load[busiest]) * (load[busiest] >= OVERLOADED)
            spared[:, ranks] = share_ms[:, None] * (load - 1)  # The other ranks would get more to do.
        if spared.any():
            yield Claim(rounds.in_phases(spared, PASSES), _label)


def _loads(rounds: Rounds, ranks: list[int]) -> Array:
    """[round, rank]: the tokens that its experts get, where 1 is an even share.

    A rank also receives its own tokens back, and those grow with its input.
    """

    def relative(values: Array) -> Array:
        mean = values.mean(axis=1, keepdims=True)
        return np.divide(values, mean, out=np.ones_like(values), where=mean > 0)  # type: ignore[no-any-return]

    received = rounds.received_bytes[:, ranks]
    load = 2 * relative(received) - relative(rounds.input_size[:, ranks])
    return np.where(received.any(axis=1, keepdims=True), np.maximum(load, 0), 1)


def _label(loss: Loss) -> Label:
    run, rounds = loss.run, loss.run.rounds
    load = np.ones_like(rounds.late)
    for group in run.mesh.expert_groups:
        load[:, group] = _loads(rounds, group)
    means, peak = (rounds.per_step((one.T * rounds.steps).T) for one in (load, load.max(axis=1)))
    ranks = np.flatnonzero(means >= OVERLOADED).tolist()
    received = rounds.per_step(rounds.received_bytes)
    if ranks:
        message = (
            f"The experts on r{who(run, ranks)[1:]} get {means[ranks].mean():.1f} times an even share of the "
            f"tokens, and the other ranks wait for them. A step brings "
            f"{wording.size(received[ranks].mean())} there, against "
            f"{wording.size(np.delete(received, ranks).mean())} elsewhere."
        )
    else:
        message = (
            f"In a mean step one rank's experts get {peak:.1f} times an even share of the tokens, and the "
            "other ranks wait for them. Which rank that is changes."
        )
    return Label(
        ranks=ranks,
        phase=PHASES[int(loss.means.max(axis=0).argmax())],
        message=message,
        details=["The routing is the cause, not the hardware."],
        evidence={"load": float(means[ranks].mean() if ranks else peak), "received_bytes": received},
        fix=ExpertImbalance.fix,
    )

"""Divides the time that all fixes together would win among the claims, so that none of it counts twice."""

from collections.abc import Sequence

import numpy as np

from ...analyse.run import Run
from ...records.phases import WAIT
from ...records.steps import Array
from .claims import Claim

# Ranks are seen to wait if one of them does so for this share of the run.
SEEN_WAITING = 0.05


def gains(run: Run, claims: Sequence[Claim], last: Sequence[bool]) -> list[Array]:
    """For each claim, what its fix wins in each round once the larger ones are fixed.

    The claims that are `last` come after all others, however large they are.
    """
    rounds, wait = run.rounds, run.rounds.phases[..., WAIT]
    alone = [rounds.gain_ms(claim.spared, claim.in_turns) for claim in claims]
    sizes = [rounds.share(claim.size_ms) for claim in claims]
    # Where a collective is not timed, the ranks that wait in it look as slow as the late rank, so no rank
    # seems to wait. Each claim then gets only the gain that the observed waiting allows.
    if run.communication_gap or rounds.share(wait.max(axis=1)) < SEEN_WAITING:
        return alone
    won: dict[int, Array] = {}
    for index in sorted(range(len(claims)), key=lambda index: (last[index], -sizes[index])):
        claim = claims[index]
        gain = rounds.gain_ms(claim.spared, claim.in_turns, wait)
        wait = wait + claim.spared - gain[:, None]
        hidden_ms = np.maximum(gain - alone[index], 0) * (not last[index])
        hidden = rounds.share(hidden_ms)
        # Faults that hide each other win little until the last one is fixed, so they share that by size.
        rivals = [one for one in won if rounds.share(won[one]) < min(hidden, sizes[one] - hidden / 2)]
        pooled_size = max(sum(sizes[one] for one in (index, *rivals)), 1e-9)
        pooled_ms = (hidden_ms + sum(won[one] for one in rivals)) / pooled_size
        won |= {one: pooled_ms * sizes[one] for one in rivals}
        won[index] = gain - hidden_ms + pooled_ms * sizes[index]
    return [won[index] for index in range(len(claims))]

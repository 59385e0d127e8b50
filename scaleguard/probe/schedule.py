"""Which pairs are measured, and in which round. No rank is in two pairs of a round."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

Pair = tuple[int, int]

# Up to this many hosts, or ranks of a host, every pair is measured.
ALL_PAIRS_UP_TO = 8
# Beyond that, each meets this many peers: enough to tell a slow host from a slow pair.
SAMPLED_ROUNDS = 7


def pair_rounds(members: Sequence[int]) -> list[list[Pair]]:
    """A round-robin tournament among `members`, or evenly spaced rounds of it where they are many."""
    seats = len(members) + len(members) % 2
    turns = seats - 1
    if len(members) < 2:
        return []
    kept = turns if len(members) <= ALL_PAIRS_UP_TO else SAMPLED_ROUNDS
    rounds = []
    for turn in (index * turns // kept for index in range(kept)):
        # The last seat stays and the others rotate. With an odd number of members it is empty.
        facing = [(turn, turns), *(((turn + k) % turns, (turn - k) % turns) for k in range(1, seats // 2))]
        rounds.append(
            [(members[min(seat)], members[max(seat)]) for seat in facing if max(seat) < len(members)]
        )
    return rounds


def plan(hosts: Sequence[Sequence[int]]) -> list[list[Pair]]:
    """Rounds between the hosts' first ranks, then rounds within all hosts at once."""
    within = zip_longest(*map(pair_rounds, hosts), fillvalue=())
    between = pair_rounds([ranks[0] for ranks in hosts])
    return [*between, *([pair for pairs in of_hosts for pair in pairs] for of_hosts in within)]


def is_sampled(hosts: Sequence[Sequence[int]]) -> bool:
    return max(len(hosts), *map(len, hosts)) > ALL_PAIRS_UP_TO


def apart(pairs: Iterable[Pair], rounds: Sequence[Sequence[Pair]]) -> list[list[Pair]]:
    """Rounds for a second look at `pairs`: each by itself, or as in `rounds` where they are too many."""
    chosen = sorted(pairs)
    if len(chosen) <= SAMPLED_ROUNDS:
        return [[pair] for pair in chosen]
    again = ([pair for pair in round_ if pair in chosen] for round_ in rounds)
    return [round_ for round_ in again if round_]

"""Names process groups, and numbers their collectives, alike on every member."""

from collections import Counter
from typing import Any, NamedTuple

import torch.distributed as dist

from ...jobs_errors import reraise_if_the_jobs
from ...records.steps import label_of

# A job may make a new group on every step.
MAX_GROUPS = 256


class Group(NamedTuple):
    label: int
    members: int
    place: int  # this rank's among them


class Groups:
    """Labels process groups without holding them: one that outlives its destruction can abort at exit."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int, int], Group] = {}

    def of(self, process_group: Any) -> Group:
        try:
            name = process_group.group_name
        # The group was constructed directly, so torch's registry does not have it.
        except RuntimeError as error:
            reraise_if_the_jobs(error)
            name = ""
        key = name, process_group.size(), process_group.rank()
        if (group := self._known.get(key)) is None:
            lowest = min(dist.get_process_group_ranks(process_group)) if _is_registered(process_group) else -1
            group = Group(label_of(f"{key[:2]} {lowest}"), *key[1:])
            if len(self._known) < MAX_GROUPS:
                self._known[key] = group
        return group


class Sequence:
    """Numbers a step's collectives. Each kind is counted by itself, so that one which only some ranks see
    in this step puts no other kind out of order.
    """

    def __init__(self) -> None:
        self._step = 0
        self._counts: Counter[tuple[int, ...]] = Counter()

    def next(self, step: int, *kind: int) -> int:
        if step != self._step:
            self._step, self._counts = step, Counter()
        self._counts[kind] = count = self._counts[kind] + 1
        return hash((step, count, kind)) & 0xFFFFFFFF  # The hash of numbers is the same in every process.


def global_rank(process_group: Any, place: int) -> int | None:
    return dist.get_global_rank(process_group, place) if _is_registered(process_group) else None


def _is_registered(process_group: Any) -> bool:
    try:
        return dist.get_rank(process_group) >= 0
    except (KeyError, ValueError, RuntimeError) as error:
        reraise_if_the_jobs(error)
        return False

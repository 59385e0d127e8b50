"""Numbers a process group's collectives alike on every member, and notices those that went unseen."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ...jobs_errors import reraise_if_the_jobs
from ...records.steps import label_of

# Calls between two of the backend's own numbers are counted on top. Any large odd spacing will do.
_SPACING = 65_537


class Group:
    def __init__(self, name: str, members: int, counter: Callable[[], int] | None = None) -> None:
        self.label = label_of(name)
        self.members = members
        self.counter = counter  # the backend's count of collectives, where it keeps one
        self._seen = self._base = counter() if counter else 0
        self._unseen = 0
        self._number = self._repeat = 0

    def started(self) -> int | None:
        """How many collectives this rank has started since measuring began. Safe on any thread."""
        return counter() - self._base if (counter := self.counter) else None

    def before_call(self) -> None:
        if self.counter:
            now = self.counter()
            self._unseen += now - self._seen
            self._seen = now

    def after_call(self, pair: bool = False) -> int:
        """Account for a call that was seen, and return its sequence number."""
        if self.counter:
            now = self.counter()
            if pair:  # gloo counts send and recv too, which the other members know nothing of
                self._base += now - self._seen
            self._seen = now
        if pair:
            return 0
        number = self._seen - self._base
        self._number, self._repeat = number, self._repeat + 1 if number == self._number else 0
        return (number * _SPACING + self._repeat) & 0xFFFFFFFF

    def take_unseen(self) -> int:
        """How many collectives ran outside any seen call since this was last asked."""
        self.before_call()
        unseen, self._unseen = self._unseen, 0
        return unseen


class Groups:
    def __init__(self) -> None:
        # By id: hashing a ProcessGroup takes microseconds. Holding it keeps the id its own.
        self._known: dict[int, tuple[Any, Group]] = {}
        self._registry = getattr(getattr(dist.distributed_c10d, "_world", None), "pg_map", {})
        self._registered = 0
        self.world = self.of(dist.group.WORLD)
        self.any_unseen()

    def of(self, process_group: Any) -> Group:
        known = self._known.get(id(process_group))
        if known is None:
            known = self._known[id(process_group)] = process_group, _describe(process_group)
        return known[1]

    def close(self) -> None:
        """Let go of the process groups. One that outlives its destruction can abort the process at exit."""
        for _, group in self._known.values():
            group.counter = None
        self._known, self._registry = {}, {}

    def any_unseen(self) -> bool:
        if len(self._registry) != self._registered:
            self._registered = len(self._registry)
            self._known = {id(each): (each, self.of(each)) for each in list(self._registry)}
        unseen = False
        for _, group in self._known.values():
            if group.take_unseen() and group.members > 1:
                unseen = True
        return unseen


def _describe(process_group: Any) -> Group:
    try:
        ranks = dist.get_process_group_ranks(process_group)
        name = f"{process_group.group_name} {min(ranks)} {len(ranks)}"
    except Exception as error:  # The group was made by hand, past torch's registry.
        reraise_if_the_jobs(error)
        name = f"unregistered {process_group.size()}"
    try:
        return Group(name, process_group.size(), process_group._get_sequence_number_for_group)
    except Exception as error:  # MPI and custom backends keep no count.
        reraise_if_the_jobs(error)
        return Group(name, process_group.size())

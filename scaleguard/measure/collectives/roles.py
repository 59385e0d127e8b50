"""Learns from a rank's collectives what each of its groups is for, and where it stands in a pipeline."""

import re
from collections import Counter
from typing import Any

from msgspec.structs import replace

from ...records.phases import ASIDE
from ...records.splitting import ROLE_OF_PURPOSE, Role
from ...records.steps import Purpose
from ..core.instrument import Instrument, Rank
from ..core.passive import unobserved
from ..core.tape import Call
from .callers import SCALARS_BYTES
from .groups import MAX_GROUPS, global_rank

# DeviceMesh and Megatron describe their groups with these words. The first role that matches counts.
WORDS: dict[Role, str] = {
    "data": "dp ddp fsdp data replicate shard batch",
    "pipeline": "pp pipe pipeline",
    "expert": "ep expert experts",
    "context": "cp context",
    "tensor": "tp tensor",
}
# A group without such a name gets the role that most of its bytes have. The role changes only to one with
# this many times the bytes, so that two roles with similar traffic do not alternate.
CLEARLY_MORE = 1.5
# The first step may be seen only in part, so a stage's place is taken from the next.
PLACED_IN_STEP = 2


class Roles(Instrument):
    needs_every_step = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._named: dict[int, Role | None] = {}  # by label
        self._bytes: Counter[tuple[int, Role]] = Counter()
        self._is_placed = self._splits_backward = False
        self._passes = self._microbatches = 0  # since the latest update, and in it

    def note(self, call: Call, process_group: Any, tensors: Any, sender: int) -> None:
        """Updates the group's role from `call`, and may correct the call's purpose.

        `sender` is the rank within the group that a receive names.
        """
        facts, label = self.rank.facts, call.group
        if label not in self._named:
            if len(self._named) >= MAX_GROUPS:
                return
            self._named[label] = named_role(process_group.group_desc)
            facts.update(groups=facts.latest.groups | {label: self._named[label] or "other"})
        named, is_large = self._named[label], call.bytes > SCALARS_BYTES
        # Attention over a split sequence passes blocks round a ring, or exchanges heads with all.
        is_in_layer = named in ("tensor", "context") and is_large and call.phase not in ASIDE
        if is_in_layer and call.purpose in (Purpose.STAGES, Purpose.EXPERTS, Purpose.EXTRA):
            call.purpose = Purpose.ACTIVATIONS
        if not (role := ROLE_OF_PURPOSE.get(call.purpose)):
            return
        if not named and (is_large or role == "data"):  # A loss or a norm says nothing of a split.
            self._bytes[label, role] += call.bytes
            if self._bytes[label, role] > CLEARLY_MORE * self._bytes[label, facts.latest.groups[label]]:
                facts.update(groups=facts.latest.groups | {label: role})
        if role == "expert" and is_large and facts.latest.splitting.experts is None:
            self._update(experts=label)
        elif role == "pipeline" and not self._is_placed and holds_activations(tensors):
            self._is_placed = self.recorder.numbered_step >= PLACED_IN_STEP
            has_upstream = self._is_placed and sender >= 0 and not self._passes
            self._update(is_stage=True, upstream=global_rank(process_group, sender) if has_upstream else None)

    def backward_is_split(self) -> None:
        self._splits_backward = True

    def backward_ends(self) -> None:
        self._passes += not self.recorder.backward_depth

    def optimizer_stepped(self, optimizer: Any) -> None:
        self._microbatches, self._passes = self._passes or self._microbatches, 0

    def counters(self) -> dict[str, Any]:
        is_known = self.rank.facts.latest.splitting.is_stage and not self._splits_backward
        return {"microbatches": self._microbatches * is_known}

    def _update(self, **fields: Any) -> None:
        facts = self.rank.facts
        if (splitting := replace(facts.latest.splitting, **fields)) != facts.latest.splitting:
            facts.update(splitting=splitting)


def named_role(description: str) -> Role | None:
    words = set(re.findall("[a-z]+", description.lower()))
    return next((role for role, names in WORDS.items() if words.intersection(names.split())), None)


def holds_activations(tensors: Any) -> bool:
    """Whether the tensors are floats and more than a few scalars. Shapes and pickles are sent as integers."""
    with unobserved():
        return any(one.is_floating_point() and one.nbytes > SCALARS_BYTES for one in tensors[:1])

"""Finds the job that a rank belongs to, even while its process group is still forming."""

import os
import sys
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from ..measure.facts.environment import launcher_variables
from ..measure.hangs.position import Position
from ..records.packet import Rendezvous
from ..records.wording import printable

# Beside those that every run records, these say how the ranks were meant to find each other.
VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "SLURM_STEP_ID", "SLURM_PROCID")


@dataclass(frozen=True)
class Meeting:
    rank: int = 0
    world_size: int = 1
    store: Any = None  # a store, an address, or None where the other ranks cannot be reached

    def as_rendezvous(self, answers: bool) -> Rendezvous:
        variables = {name: printable(os.environ[name]) for name in VARIABLES if name in os.environ}
        return Rendezvous(
            rank=self.rank,
            world_size=self.world_size,
            address=printable(self.store) if isinstance(self.store, str) else "",
            answers=answers,
            variables=launcher_variables(os.environ) | variables,
        )


def formed_meeting() -> Meeting | None:
    distributed = sys.modules.get("torch.distributed")
    try:
        if distributed and distributed.is_available() and distributed.is_initialized():
            store = distributed.distributed_c10d._get_default_store()
            return Meeting(distributed.get_rank(), distributed.get_world_size(), store)
    except (AttributeError, KeyError, RuntimeError, ValueError):  # It is being made or destroyed just now.
        pass
    return None


def find_meeting(position: Position) -> Meeting:
    if position.meeting is None:
        return formed_meeting() or Meeting(_number(None, "RANK", 0))
    method, rank, world_size = position.meeting
    url = urlsplit(method if type(method) is str else "")
    address = url.netloc if url.scheme == "tcp" else None
    if url.scheme == "env" and "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    return Meeting(_number(rank, "RANK", 0), _number(world_size, "WORLD_SIZE", 1), address)


def _number(given: object, variable: str, otherwise: int) -> int:
    text = os.environ.get(variable, "")
    return given if type(given) is int and given >= 0 else int(text) if text.isdecimal() else otherwise

"""Outside training no rank collects packets, so each rank posts its status under a key of its own."""

import os
from typing import Any

import msgspec

from ..records.base import Record
from ..records.packet import Status
from .mailboxes import peek
from .stores import Store, check_reachable, connect, innermost

# torchrun keeps its store over a restart, and its agents count restarts differently. So the keys are the same
# in every attempt, and a value counts only while it keeps changing.
_PREFIX = "scaleguard/posts/"
_SPEAKER = f"{_PREFIX}speaker"
# A rank whose value is the same for this many turns has stopped answering.
SILENT_TURNS = 4


class Post(Record, frozen=True):
    number: int  # It changes for as long as the rank is alive.
    host: str
    status: Status


class Posts:
    """Writes this rank's post and reads the others'. Every call may block, or raise if the store fails."""

    def __init__(self, chosen: Any, rank: int) -> None:
        """`chosen` is a store or an address."""
        self._chosen = chosen if isinstance(chosen, str) else innermost(chosen)
        self._rank = rank
        self._store: Store | None = None
        self._claim: bytes | None = None  # this rank's latest claim, while it is the speaker
        self._seen_claim: bytes | None = None
        self._unchanged_turns = 0  # for which `_seen_claim` has not changed

    def post(self, post: Post) -> None:
        try:
            if self._store is None:
                # Any rank but 0 only connects and opens no server, so 1 is passed.
                check_reachable(self._chosen, rank=1)
                self._store = connect(self._chosen, rank=1)
            self._store.multi_set([f"{_PREFIX}{self._rank}"], [msgspec.msgpack.encode(post)])
        except Exception:
            self._store = None
            raise

    def read(self, world_size: int) -> dict[int, Post]:
        assert self._store is not None
        values = {rank: peek(self._store, f"{_PREFIX}{rank}") for rank in range(world_size)}
        return {rank: msgspec.msgpack.decode(value, type=Post) for rank, value in values.items() if value}

    def become_speaker(self) -> bool:
        """Tries to become the one rank that reads all posts and tells the user.

        Returns whether it is that rank.
        """
        assert self._store is not None
        current, claim = self._look_at_claim(), os.urandom(8)
        is_free = current in (None, self._claim) or self._unchanged_turns >= SILENT_TURNS
        has_it = is_free and self._store.compare_set(_SPEAKER, current or b"", claim) == claim
        self._claim = claim if has_it else None
        return has_it

    def stop_speaking(self) -> None:
        if self._store and self._claim:
            self._store.delete_key(_SPEAKER)
        self._claim = None

    def has_speaker(self) -> bool:
        return self._look_at_claim() is not None and self._unchanged_turns < SILENT_TURNS

    def _look_at_claim(self) -> bytes | None:
        assert self._store is not None
        before, self._seen_claim = self._seen_claim, peek(self._store, _SPEAKER)
        self._unchanged_turns = self._unchanged_turns + 1 if before == self._seen_claim else 0
        return self._seen_claim

    def close(self) -> None:
        """Deletes this rank's post, and drops the store to free its port for the next process group."""
        try:
            self.stop_speaking()
            if self._store:
                self._store.delete_key(f"{_PREFIX}{self._rank}")
        finally:
            self._store = self._chosen = None

"""Outside training there is no rank that collects, so each rank posts where it stands under a key of its
own."""

from typing import Any

import msgspec

from ..records.base import Record
from ..records.packet import Status
from .mailboxes import peek
from .stores import Store, check_reachable, connect, innermost

_SPEAKER = "speaker"


class Post(Record, frozen=True):
    number: int  # It changes for as long as the rank is alive.
    host: str
    status: Status


class Posts:
    """Every call may block, or fail with the store."""

    def __init__(self, chosen: Any, rank: int, attempt: str) -> None:
        """`chosen` is a store or an address. `attempt` keeps a restarted job from reading earlier posts."""
        self._chosen = chosen if isinstance(chosen, str) else innermost(chosen)
        self._rank, self._prefix = rank, f"scaleguard/posts/{attempt}/"
        self._store: Store | None = None
        self._speaks = False

    def post(self, post: Post) -> None:
        try:
            if self._store is None:
                # Rank 1 stands for any rank that only connects, and opens no server.
                check_reachable(self._chosen, rank=1)
                self._store = connect(self._chosen, rank=1)
            self._store.multi_set([f"{self._prefix}{self._rank}"], [msgspec.msgpack.encode(post)])
        except Exception:
            self._store = None
            raise

    def read(self, world_size: int) -> dict[int, Post]:
        assert self._store is not None
        values = {rank: peek(self._store, f"{self._prefix}{rank}") for rank in range(world_size)}
        return {rank: msgspec.msgpack.decode(value, type=Post) for rank, value in values.items() if value}

    def become_speaker(self) -> bool:
        """Only one rank at a time reads all posts, and tells the user."""
        assert self._store is not None
        name = str(self._rank).encode()
        self._speaks = self._store.compare_set(self._prefix + _SPEAKER, b"", name) == name
        return self._speaks

    def stop_speaking(self) -> None:
        if self._store and self._speaks:
            self._store.delete_key(self._prefix + _SPEAKER)
        self._speaks = False

    def has_speaker(self) -> bool:
        return self._store is not None and peek(self._store, self._prefix + _SPEAKER) is not None

    def close(self) -> None:
        """Holding the store would keep its port from the next process group."""
        try:
            self.stop_speaking()
            if self._store:
                self._store.delete_key(f"{self._prefix}{self._rank}")
        finally:
            self._store = self._chosen = None

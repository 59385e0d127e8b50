"""Rank 0's side of the exchange."""

import msgspec

from ..records.packet import Packet
from .mailboxes import CALM, EMPTY, FAILED, HUNG, RUN_KEY, calm_key, mailbox
from .stores import Store

# Mailboxes read in one call. The GIL is held while their contents become Python objects.
BATCH = 128


class Collector:
    """Collects the ranks' packets. If the store raises, the call can be repeated without losing a packet."""

    def __init__(self, run: str, world_size: int) -> None:
        self.is_calm = self._has_said_calm = False  # The next `collect` tells the ranks of a change.
        self._run, self._opened = run, False
        self._open = list(range(1, world_size))  # ranks whose last packet has not come
        self._leaving: set[int] = set()  # ranks whose last packet is among those taken
        self._taken: list[tuple[int, Packet]] = []
        self._keys = {
            last: [mailbox(run, rank, last) for rank in range(world_size)] for last in (False, True)
        }
        self._decoder = msgspec.msgpack.Decoder(Packet)

    def collect(self, store: Store) -> list[tuple[int, Packet]]:
        """Each rank's waiting packets, in the order they were sent. The first call opens the mailboxes."""
        if not self._opened:
            for keys in self._keys.values():
                store.multi_set(keys[1:], [EMPTY] * (len(keys) - 1))
            store.multi_set([RUN_KEY], [self._run.encode()])
            self._opened = True
        if (is_calm := self.is_calm) != self._has_said_calm:
            store.multi_set([calm_key(self._run)], [CALM if is_calm else EMPTY])
            self._has_said_calm = is_calm
        self._take(store, self._open, last=False)
        heard = {rank for rank, _ in self._taken}
        self._take(store, [rank for rank in self._open if rank not in heard], last=True)
        if self._leaving:
            # A packet may have arrived between the two reads above, ahead of the rank's last one.
            self._take(store, sorted(self._leaving), last=False)
            self._taken.sort(key=lambda taken: taken[1].number)
            self._open, self._leaving = [rank for rank in self._open if rank not in self._leaving], set()
        taken, self._taken = self._taken, []
        return taken

    def close(self, store: Store, failed: bool, hung: bool = False) -> None:
        if not self._opened:
            return
        if failed:
            store.multi_set([RUN_KEY], [HUNG if hung else FAILED])
        else:
            store.delete_key(RUN_KEY)
        store.delete_key(calm_key(self._run))
        for keys in self._keys.values():
            for key in keys[1:]:
                store.delete_key(key)
        self._opened = False

    def _take(self, store: Store, ranks: list[int], last: bool) -> None:
        keys = self._keys[last]
        for start in range(0, len(ranks), BATCH):
            batch = ranks[start : start + BATCH]
            values = store.multi_get([keys[rank] for rank in batch])
            if full := [(rank, value) for rank, value in zip(batch, values, strict=True) if value != EMPTY]:
                self._taken += [(rank, self._decoder.decode(value)) for rank, value in full]
                self._leaving.update(rank for rank, _ in full if last)
                store.multi_set([keys[rank] for rank, _ in full], [EMPTY] * len(full))

"""Rank 0's side of the exchange."""

import msgspec

from ..records.packet import Packet
from .mailboxes import EMPTY, FAILED, RUN_KEY, mailbox
from .stores import Store

# Mailboxes read in one call. The GIL is held while their contents become Python objects.
BATCH = 128


class Collector:
    def __init__(self, store: Store, run: str, world_size: int) -> None:
        self._store = store
        self._open = list(range(1, world_size))  # ranks whose last packet has not come
        self._keys = {
            last: [mailbox(run, rank, last) for rank in range(world_size)] for last in (False, True)
        }
        self._decoder = msgspec.msgpack.Decoder(Packet)
        for keys in self._keys.values():
            store.multi_set(keys[1:], [EMPTY] * (world_size - 1))
        store.multi_set([RUN_KEY], [run.encode()])

    def collect(self) -> list[tuple[int, Packet]]:
        """Each rank's waiting packets, in the order they were sent."""
        packets = self._take(self._open, last=False)
        heard = {rank for rank, _ in packets}
        lasts = self._take([rank for rank in self._open if rank not in heard], last=True)
        if lasts:
            # A packet may have come between the two looks, ahead of the last one.
            left = {rank for rank, _ in lasts}
            packets += self._take(sorted(left), last=False) + lasts
            self._open = [rank for rank in self._open if rank not in left]
        return packets

    def close(self, failed: bool) -> None:
        if failed:
            self._store.multi_set([RUN_KEY], [FAILED])
        else:
            self._store.delete_key(RUN_KEY)
        for keys in self._keys.values():
            for key in keys[1:]:
                self._store.delete_key(key)

    def _take(self, ranks: list[int], last: bool) -> list[tuple[int, Packet]]:
        keys, packets = self._keys[last], []
        for start in range(0, len(ranks), BATCH):
            batch = ranks[start : start + BATCH]
            values = self._store.multi_get([keys[rank] for rank in batch])
            full = [(rank, value) for rank, value in zip(batch, values, strict=True) if value != EMPTY]
            if full:
                self._store.multi_set([keys[rank] for rank, _ in full], [EMPTY] * len(full))
                packets += [(rank, self._decoder.decode(value)) for rank, value in full]
        return packets

"""The side of the exchange that every rank but 0 runs."""

import threading
import time
from collections import deque

import msgspec

from ..records.packet import Packet
from .mailboxes import CALM, EMPTY, FAILED, HUNG, RUN_KEY, calm_key, mailbox, peek
from .stores import Store

# Older steps are dropped past this, which is well under the 8 MB that a TCPStore takes in one value.
MAX_PACKET_BYTES = 3 * 2**20
# Past this many readings of the weights, the oldest are kept, since they describe the parameters.
MAX_LOOKS = 128

# These are the runs that this process has left. A rank can start its next fit while rank 0 is still closing
# the last one, and must not join that again.
_left: deque[tuple[str, int]] = deque(maxlen=16)


class Sender:
    """Sends this rank's packets to rank 0. `add` and `send` may be called from two threads."""

    def __init__(self, rank: int) -> None:
        self.run: str | None = None
        self.heard = False  # whether rank 0 has been seen to take a packet
        self.untaken_s = 0.0  # how long the store has shown the last packet lying in the mailbox
        self.rank_0_ended = self.rank_0_failed = self.job_is_ending = False
        self.is_calm = False  # as of the latest `ask_if_calm`
        self._rank = rank
        self._offers = 0
        self._full_since: float | None = None
        self._lock = threading.Lock()
        self._waiting = Packet()
        # The published name may be that of a killed run. Until a packet is taken, it is kept to send again.
        self._unconfirmed: Packet | None = None

    def add(self, packet: Packet) -> None:
        with self._lock:
            self._waiting = merged(self._waiting, packet)

    def send(self, store: Store, last: bool = False) -> bool:
        """Offer what is waiting. Returns whether there is nothing more that this rank can do."""
        if not self.heard and not self.rank_0_ended:
            self._look_for_run(store)
        if self.run is None or self.rank_0_ended:
            return self.rank_0_ended
        with self._lock:
            packet, self._waiting = self._waiting, Packet(status=self._waiting.status)
        leaving = last and self.heard
        # Each offer gets a new number, so that it never equals the packet that is already in the mailbox.
        self._offers += 1
        data = msgspec.msgpack.encode(msgspec.structs.replace(packet, number=self._offers))
        asked_at = time.monotonic()
        try:
            found = store.compare_set(mailbox(self.run, self._rank, leaving), EMPTY, data)
        except Exception:
            self._put_back(packet)  # It may have arrived all the same, and rank 0 then skips the repeat.
            raise
        if found == data:
            self._full_since, self.untaken_s = None, 0.0
            if self._unconfirmed is None and not self.heard:
                self._unconfirmed = packet
            else:
                self._unconfirmed, self.heard = None, True
            return leaving
        if found == EMPTY and not self.heard and self._unconfirmed is None:
            # This rank has never had a mailbox there, as in the smaller attempt before an elastic restart.
            self.run = None
            self._put_back(packet)
            return False
        if found == EMPTY:  # there is no such key
            last_word = peek(store, RUN_KEY)
            self.job_is_ending = last_word == HUNG
            self.rank_0_ended, self.rank_0_failed = True, last_word == FAILED
            return True
        # Count from the first reply to the latest request, so that a slow store is not blamed on rank 0.
        if self._full_since is None:
            self._full_since = time.monotonic()
        else:
            self.untaken_s = asked_at - self._full_since
        self._put_back(packet)
        return False

    def ask_if_calm(self, store: Store) -> None:
        self.is_calm = self.run is not None and self.heard and peek(store, calm_key(self.run)) == CALM

    def leave(self) -> None:
        if self.run is not None:
            _left.append((self.run, self._rank))

    def _look_for_run(self, store: Store) -> None:
        value = peek(store, RUN_KEY)
        if value is None or value in (FAILED, HUNG):
            return
        run = value.decode()
        if run != self.run and (run, self._rank) not in _left:
            if self.run and self._unconfirmed and peek(store, mailbox(self.run, self._rank)) in (None, EMPTY):
                self.rank_0_ended = True  # Rank 0 took the packet, and that run is over.
                return
            self.run, self._full_since, self.untaken_s = run, None, 0.0
            if self._unconfirmed is not None:
                self._put_back(self._unconfirmed)
                self._unconfirmed = None

    def _put_back(self, packet: Packet) -> None:
        with self._lock:
            self._waiting = merged(packet, self._waiting)


def merged(older: Packet, newer: Packet) -> Packet:
    """Both packets as one. The older steps are dropped where it would grow too large."""
    follows = not newer.steps or newer.first_step == older.first_step + older.step_count
    size = len(older.steps) + len(older.calls) + len(newer.steps) + len(newer.calls)
    keep = bool(older.steps) and follows and size <= MAX_PACKET_BYTES
    if size > MAX_PACKET_BYTES and len(newer.steps) + len(newer.calls) > MAX_PACKET_BYTES:
        newer = msgspec.structs.replace(newer, steps=b"", calls=b"")
    return Packet(
        first_step=older.first_step if keep else newer.first_step,
        columns=newer.columns or older.columns,
        steps=older.steps + newer.steps if keep else newer.steps,
        calls=older.calls + newer.calls if keep else newer.calls,
        labels=older.labels | newer.labels,
        facts=newer.facts or older.facts,
        counters=newer.counters or older.counters,
        readings=newer.readings or older.readings,
        fingerprints=newer.fingerprints or older.fingerprints,
        looks=(older.looks + newer.looks)[:MAX_LOOKS],
        profile=newer.profile or older.profile,
        launch=newer.launch or older.launch,
        status=newer.status,
    )

"""How fast the rank's own TCP connections deliver to other hosts. It sends nothing itself."""

import statistics
import time
from collections import Counter, deque
from collections.abc import Callable

from ...records.facts import Connection, Traffic
from . import Sampled, Sampler
from .sockets import Ends, Sent, descriptors, ends_of, sent_on

# A connection that has delivered less than this carries heartbeats, and its time is that of round trips.
MIN_BYTES = 256 * 1024
MAX_PEERS, MAX_ADDRESSES = 4, 8
RECENT_S = 4.0
# The median of this many of the kernel's samples of a connection's rate is kept.
RATE_SAMPLES = 15
# All descriptors are searched for connections once the time since the first search has doubled, and at
# least this often. Between searches, only the connections that have carried something are read.
LONGEST_SEARCH_PAUSE_S = 120.0

_NOTHING = Sent(0, 0, 0, 0)


class Links(Sampler):
    def __init__(self, rank: Sampled, now: Callable[[], float] = time.monotonic) -> None:
        super().__init__(rank)
        self._now = now
        self._began = self._search_at = now()
        self._followed: list[int] = []  # descriptors
        self._first: dict[Ends, Sent] | None = None
        self._rates: dict[Ends, list[int]] = {}
        self._history: deque[tuple[float, dict[Ends, Sent]]] = deque()

    def read(self) -> dict[str, float]:
        now = self._now()
        searching = now >= self._search_at
        found = {
            ends: (descriptor, sent)
            for descriptor in (descriptors() if searching else self._followed)
            if (ends := ends_of(descriptor)) and (sent := sent_on(descriptor))
        }
        if searching:
            self._search_at = now + min(now - self._began, LONGEST_SEARCH_PAUSE_S)
            self._followed = [descriptor for descriptor, sent in found.values() if sent.bytes >= MIN_BYTES]
            if found:
                common = Counter(ends.local for ends in found).most_common(MAX_ADDRESSES)
                self.counters["addresses"] = tuple(sorted(address for address, _ in common))
        heavy = {ends: sent for ends, (_, sent) in found.items() if sent.bytes >= MIN_BYTES}
        self._rates = {
            ends: [*self._rates.get(ends, ()), sent.bytes_per_s][-RATE_SAMPLES:]
            for ends, sent in heavy.items()
        }
        heavy = {
            ends: sent._replace(bytes_per_s=statistics.median_low(self._rates[ends]))
            for ends, sent in heavy.items()
        }
        if self._first is None:
            self._first = {ends: sent for ends, (_, sent) in found.items()}
        history = self._history
        while len(history) > 1 and now - history[1][0] >= RECENT_S:
            history.popleft()
        # A job may close its connections just before the last reading.
        if traffic := _traffic(now - self._began, self._first, heavy):
            self.counters["traffic"] = traffic
            then, before = history[0] if history else (now, {})
            known = {ends: sent for ends, sent in heavy.items() if ends in before}
            if now - then >= RECENT_S and (recent := _traffic(now - then, before, known)):
                self.counters["recent_traffic"] = recent
        history.append((now, heavy))
        return {}


def _traffic(seconds: float, before: dict[Ends, Sent], after: dict[Ends, Sent]) -> Traffic | None:
    """The traffic to each peer between two readings.

    Several sockets to one peer, such as NCCL's channels, send at the same time and count as one.
    """
    by_peer: dict[int, list[Sent]] = {}
    for ends, sent in after.items():
        grown = Sent(*(now - then for now, then in zip(sent, before.get(ends, _NOTHING), strict=True)))
        if grown.bytes >= MIN_BYTES:
            by_peer.setdefault(ends.peer, []).append(grown._replace(bytes_per_s=sent.bytes_per_s))
    connections = []
    for peer, sockets in by_peer.items():
        busiest = max(sockets, key=lambda sent: sent.bytes)
        total = sum(sent.bytes for sent in sockets)
        times = busiest.busy_us / 1e6, busiest.blocked_us / 1e6
        connections.append(Connection(peer, total, *times, 8 * busiest.bytes_per_s))
    connections.sort(key=lambda connection: -connection.bytes)
    return Traffic(round(seconds, 3), tuple(connections[:MAX_PEERS])) if connections else None

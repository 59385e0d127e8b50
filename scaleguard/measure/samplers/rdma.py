"""The traffic, the rate and the errors of the host's RDMA ports, which socket counters do not show."""

from pathlib import Path

from ...records.facts import RdmaPorts
from ..facts.machine import rdma_ports, read
from . import Sampled, Sampler

# InfiniBand counts data in words of this size.
WORD_BYTES = 4
ERRORS = ("symbol_error", "port_rcv_errors", "link_error_recovery", "link_downed")
# A port that has sent less than this share of what the busiest one has is not the job's.
IN_USE = 0.1


class Rdma(Sampler):
    def __init__(self, rank: Sampled) -> None:
        super().__init__(rank)
        self._first = {port: _counts(port) for port in rdma_ports(rank.root)}

    def read(self) -> dict[str, float]:
        grown = {
            port: [max(now - then, 0) for now, then in zip(counts, first, strict=True)]
            for port, first in self._first.items()
            if first and (counts := _counts(port))
        }
        if not grown or len(grown) < len(self._first):
            return {}
        sent = [words for words, _, _ in grown.values()]
        if used := {port: counts for port, counts in grown.items() if counts[0] > IN_USE * max(sent)}:
            self.counters["rdma"] = RdmaPorts(
                bits_per_s=min(filter(None, map(_rate, used)), default=None),
                wait_ticks=sum(ticks for _, ticks, _ in used.values()),
                errors=sum(errors for _, _, errors in used.values()),
            )
        return {"rdma_sent_bytes": WORD_BYTES * sum(sent)}


def _counts(port: Path) -> tuple[int, int, int] | None:
    """The words sent, the ticks spent waiting and the errors, or None where the port counts nothing."""
    words, *others = (
        read(port / "counters" / name) for name in ("port_xmit_data", "port_xmit_wait", *ERRORS)
    )
    ticks, *errors = (int(text) if text.isdecimal() else 0 for text in others)
    return (int(words), ticks, sum(errors)) if words.isdecimal() else None


def _rate(port: Path) -> float | None:
    """The port's rate in bits a second, from the kernel's text such as "2.5 Gb/sec (1X SDR)"."""
    number = read(port / "rate").partition(" Gb/sec")[0]
    return float(number) * 1e9 if number.replace(".", "", 1).isdecimal() else None

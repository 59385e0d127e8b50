"""The bytes that leave the host by each network interface, and over RDMA."""

from ...records.wording import printable
from ..machine import rdma_ports, read
from . import Sampled, Sampler

# A host with containers has hundreds of interfaces. Those that have sent the most are followed.
MAX_INTERFACES = 8


class Network(Sampler):
    def __init__(self, rank: Sampled) -> None:
        super().__init__(rank)
        self._ports = rdma_ports(rank.root)
        sent = self._sent()
        self._interfaces = sorted(sent, key=sent.__getitem__)[-MAX_INTERFACES:]

    def read(self) -> dict[str, float]:
        sent = self._sent()
        readings = {f"sent_bytes.{printable(name)}": sent[name] for name in self._interfaces if name in sent}
        words = [read(port / "counters/port_xmit_data") for port in self._ports]
        if words and all(map(str.isdecimal, words)):
            readings["rdma_sent_bytes"] = 4 * sum(
                map(int, words)
            )  # InfiniBand counts in words of four bytes.
        return readings

    def _sent(self) -> dict[str, float]:
        lines = (line.partition(":") for line in read(self.rank.root / "proc/self/net/dev").splitlines()[2:])
        return {name.strip(): int(fields[8]) for name, _, rest in lines if len(fields := rest.split()) > 8}

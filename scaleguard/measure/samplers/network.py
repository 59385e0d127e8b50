"""The bytes that leave the host by each network interface."""

from ...records.wording import printable
from ..facts.machine import read
from . import Sampled, Sampler

# A host with containers has hundreds of interfaces. Those that have sent the most are followed.
MAX_INTERFACES = 8


class Network(Sampler):
    def __init__(self, rank: Sampled) -> None:
        super().__init__(rank)
        sent = self._sent()
        self._interfaces = sorted(sent, key=sent.__getitem__)[-MAX_INTERFACES:]

    def read(self) -> dict[str, float]:
        sent = self._sent()
        return {f"sent_bytes.{printable(name)}": sent[name] for name in self._interfaces if name in sent}

    def _sent(self) -> dict[str, float]:
        lines = (line.partition(":") for line in read(self.rank.root / "proc/self/net/dev").splitlines()[2:])
        return {name.strip(): int(fields[8]) for name, _, rest in lines if len(fields := rest.split()) > 8}

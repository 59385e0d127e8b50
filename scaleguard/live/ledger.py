"""Rank 0's account of the run: packets go in, and blocks and an analysed run come out."""

from collections.abc import Collection

from msgspec.structs import replace

from ..analyse.analysis import Analysis
from ..analyse.duplicates import find_duplicates
from ..analyse.join import Join
from ..analyse.run import Run
from ..records.facts import Counters, RankFacts
from ..records.meta import RunMeta
from ..records.packet import Fingerprints, Packet
from ..records.steps import Block

# Names come from the user's code, on every rank.
MAX_LABELS = 4096


class Ledger:
    def __init__(self, meta: RunMeta) -> None:
        self.meta = meta
        self.facts: dict[int, RankFacts] = {}
        self.changed = True  # since the last `run`
        self._join = Join(meta.world_size)
        self._analysis = Analysis(meta.world_size, meta.warmup_steps)
        self._counters: dict[int, Counters] = {}
        self._labels: dict[int, str] = {}
        self._prints: dict[int, Fingerprints] = {}
        self._prints_changed = False

    def add(self, rank: int, packet: Packet) -> None:
        self._join.add(rank, packet)
        if packet.labels and len(self._labels) < MAX_LABELS:
            self._labels.update(packet.labels)
        if packet.counters:
            self._counters[rank] = packet.counters
        if packet.facts:
            self.facts[rank] = packet.facts
        if packet.fingerprints:
            self._prints[rank] = packet.fingerprints
        if packet.facts or packet.fingerprints:
            self.changed = self._prints_changed = True

    def behind(self, rank: int) -> bool:
        return self._join.behind(rank)

    def blocks(self, gone: Collection[int]) -> list[Block]:
        """The steps that all ranks but the `gone` have now delivered."""
        blocks = list(self._join.blocks(gone))
        for block in blocks:
            self._analysis.add(block)
        self.changed |= bool(blocks)
        return blocks

    def amend(self, **fields: object) -> None:
        if any(getattr(self.meta, name) != value for name, value in fields.items()):
            self.meta, self.changed = replace(self.meta, **fields), True

    def run(self, final: bool) -> Run:
        # With some ranks' checksums still on their way, the others would look like the only duplicates.
        if self._prints_changed and (
            final or len(self._prints) + len(self.meta.absent) >= self.meta.world_size
        ):
            self.amend(duplicates=find_duplicates(self._prints, self.facts))
            self._prints_changed = False
        self.meta = replace(
            self.meta, ranks=dict(self.facts), counters=dict(self._counters), labels=dict(self._labels)
        )
        self.changed = False
        return self._analysis.run(self.meta)

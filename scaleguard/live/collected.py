"""What rank 0 has collected of the run. Packets go in, and blocks and an analysed run come out."""

from collections.abc import Collection

from msgspec.structs import replace

from ..analyse.analysis import Analysis
from ..analyse.duplicates import find_duplicates
from ..analyse.functions import Profiles
from ..analyse.join import Join
from ..analyse.progress import advanced
from ..analyse.replicas import WeightComparison
from ..analyse.run import Run
from ..analyse.series import SeriesBuilder, with_readings
from ..analyse.stages import NO_STAGES, find_stages
from ..records.facts import Counters, RankFacts
from ..records.launch import Launch
from ..records.meta import RunMeta
from ..records.packet import Fingerprints, Packet
from ..records.steps import Block

# Labels come from the user's code on every rank, so their number is capped.
MAX_LABELS = 4096
MAX_LAUNCHES = 16
_NO_COUNTERS = Counters()


class CollectedRun:
    def __init__(self, meta: RunMeta) -> None:
        self.meta = meta
        self.changed = True  # since the last `run`
        self.join = Join(meta.world_size, meta.columns)
        self.analysis = Analysis(meta.world_size, meta.warmup_steps)
        self.series = SeriesBuilder(meta.world_size)
        self._facts: dict[int, RankFacts] = {}
        self._counters: dict[int, Counters] = {}
        # The counters end with each rank's last step, since a hang after it would dilute every share.
        self._counted: dict[int, dict[str, float]] = {}
        self._labels: dict[int, str] = {}
        self._prints: dict[int, Fingerprints] = {}
        self._prints_changed = False
        self._profiles: dict[int, bytes] = {}
        self._weights = WeightComparison(meta.world_size)

    def add(self, rank: int, packet: Packet) -> None:
        self.join.add(rank, packet)
        if packet.labels and len(self._labels) < MAX_LABELS:
            self._labels.update(packet.labels)
        if packet.counters:
            self._counters[rank] = packet.counters
        if packet.readings:
            self.series.latest[rank] = packet.readings
            if rank not in self._counted or packet.readings["step"] > self._counted[rank]["step"]:
                self._counted[rank] = packet.readings
        if packet.launch:
            self.amend(launches=_telling(self.meta.launches | {rank: packet.launch}))
        if packet.profile:
            self._profiles[rank] = packet.profile
        if packet.looks:
            self._weights.add(rank, packet.looks)
        if packet.facts:
            self._facts[rank] = packet.facts
        if packet.fingerprints:
            self._prints[rank] = packet.fingerprints
        if packet.facts or packet.fingerprints:
            self.changed = self._prints_changed = True

    def blocks(self, gone: Collection[int]) -> list[Block]:
        """The steps that all ranks but the `gone` have now delivered."""
        blocks = list(self.join.blocks(gone))
        stages = find_stages(self.meta.world_size, self._facts) if blocks else NO_STAGES
        for block in blocks:
            self.analysis.add(block, stages)
            self.amend(progress=advanced(self.meta.progress, block))
        self.changed |= bool(blocks)
        return blocks

    def amend(self, **fields: object) -> None:
        if any(getattr(self.meta, name) != value for name, value in fields.items()):
            self.meta, self.changed = replace(self.meta, **fields), True

    def described(self) -> RunMeta:
        """The metadata with the facts that the ranks have sent so far."""
        return replace(self.meta, ranks=dict(self._facts), labels=dict(self._labels))

    def run(self, final: bool) -> Run:
        # With some ranks' checksums still on their way, the others would look like the only duplicates.
        all_there = final or len(self._prints) + len(self.meta.absent) >= self.meta.world_size
        if self._prints_changed and all_there:
            self.amend(duplicates=find_duplicates(self._prints, self._facts))
            self._prints_changed = False
        self.amend(replicas=self._weights.result(final))
        counters = self._counters | {
            rank: with_readings(self._counters.get(rank, _NO_COUNTERS), readings)
            for rank, readings in self._counted.items()
        }
        self.changed = False
        return self.analysis.run(
            replace(self.described(), counters=counters, profiles=Profiles(dict(self._profiles))),
            self.series.series(),
        )


def _telling(launches: dict[int, Launch]) -> dict[int, Launch]:
    """Caps `launches` by dropping a rank whose start-up work took a middling time. Rank 0 is always kept."""
    if len(launches) > MAX_LAUNCHES:
        del launches[sorted(launches.keys() - {0}, key=lambda rank: launches[rank].own_s)[MAX_LAUNCHES // 2]]
    return launches

"""A seeded simulation of a synchronous job, whose packets go through the real join and analysis.

    job = Job(world_size=4, ranks_per_host=2).add("backward", 40, ranks=[1])
    job.report().findings[0].rule    # "straggler"
    job.run()                        # the analysed Run
    job.write(tmp_path)              # a run folder, as a live run leaves it

Every method that changes the job returns it, so calls chain. The arrays `own_ms` [step, rank, phase],
`samples` and `input_size` [step, rank] and `comm_ms` [step] may also be written directly.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, repeat
from pathlib import Path

import msgspec
import numpy as np

from scaleguard.analyse.analysis import Analysis
from scaleguard.analyse.join import Join
from scaleguard.analyse.run import Run
from scaleguard.analyse.series import SeriesBuilder
from scaleguard.analyse.stages import find_stages
from scaleguard.diagnose.report import make_report
from scaleguard.records.facts import Counters, Loader, Machine, Model, RankFacts
from scaleguard.records.meta import RunMeta
from scaleguard.records.packet import Packet
from scaleguard.records.phases import PHASES
from scaleguard.records.report import Report
from scaleguard.records.steps import (
    CALL,
    CORE_COLUMNS,
    Block,
    Column,
    Flag,
    Purpose,
    Shape,
    label_of,
    row_type,
)
from scaleguard.storage.writer import RunWriter, new_folder

# The order of the phases within a step. Gradients are reduced after `backward`.
ORDER = [
    "data",
    "to_device",
    "forward",
    "backward",
    "optimizer",
    "other",
    "callbacks",
    "validation",
    "checkpoint",
]
USUAL_MS = {
    "data": 0.3,
    "to_device": 0.1,
    "forward": 15,
    "backward": 30,
    "optimizer": 3,
    "callbacks": 0.2,
    "other": 0.4,
}
ALL = slice(None)


@dataclass(frozen=True)
class _Collective:
    name: str
    after: str | None
    comm_ms: np.ndarray  # [step]
    runs: np.ndarray  # [step]
    bytes: float
    purpose: int
    shape: int


class Job:
    """Healthy until something is added: steps of about 50 ms, of which `comm_ms` reduce the gradients."""

    def __init__(
        self,
        world_size: int = 4,
        steps: int = 60,
        *,
        ranks_per_host: int = 1,
        phases_ms: dict[str, float] | None = None,  # replaces those entries of USUAL_MS
        comm_ms: float = 1.0,
        gradient_bytes: int = 4_000_000,
        batch_size: int = 32,
        accumulate: int = 1,
        reduce_every: int | None = None,  # None: on the steps that update; 0: never
        epoch_steps: int | None = None,
        noise: float = 0.01,  # the relative spread of every phase
        seed: int = 0,
    ) -> None:
        self.world_size, self.steps = world_size, steps
        self.random = np.random.default_rng(seed)
        usual = USUAL_MS | (phases_ms or {})
        self.own_ms = np.array([usual.get(phase, 0.0) for phase in PHASES]) * self.random.lognormal(
            0, noise, (steps, world_size, len(PHASES))
        )
        self.comm_ms = comm_ms * self.random.lognormal(0, noise, steps)
        self.samples = np.full((steps, world_size), float(batch_size))
        self.input_size = self.samples * 784
        self.gc_ms = np.zeros_like(self.own_ms)
        self.flags = np.full((steps, world_size), Flag.PRESENT | Flag.BACKWARD, np.uint32)
        self.flags[accumulate - 1 :: accumulate] |= Flag.UPDATED
        self.flags[:: epoch_steps or steps or 1] |= Flag.EPOCH_START
        self.first_trainer_step = 0
        self._columns: dict[str, object] = {}
        self._readings: dict[str, np.ndarray] = {}
        self._spans: dict[str, np.ndarray] = {}
        self._collectives: list[_Collective] = []
        self._meta: dict[str, object] = {
            "state": "finished",
            "started": "2025-01-01T00:00:00Z",
            "script": "train.py",
        }
        self._counters: dict[int, Counters] = {}
        self._facts = {
            rank: RankFacts(
                host=f"node{rank // ranks_per_host}",
                trainer="lightning",
                backend="gloo" if world_size > 1 else None,
                versions={"python": "3.11.9", "torch": "2.13.0"},
                machine=Machine(host_cores=64, cores="0-63", cpu_model="Simulated CPU"),
                model=Model(
                    name="Net",
                    parameters=gradient_bytes // 4,
                    gradient_bytes=gradient_bytes,
                    parallelism="ddp" if world_size > 1 else "none",
                    data_group=(0, world_size) if world_size > 1 else None,
                ),
                loader=Loader(
                    sampler="DistributedSampler", sampling="distributed", shard=(rank, world_size), workers=0
                ),
            )
            for rank in range(world_size)
        }
        every = accumulate if reduce_every is None else reduce_every
        if world_size > 1 and every:
            reducing = slice(every - 1, None, every)
            self.flags[reducing] |= Flag.REDUCED
            self.collective(
                "gradients", self.comm_ms, "backward", reducing, gradient_bytes, Purpose.GRADIENTS
            )

    def add(self, phase: str, ms, ranks=ALL, steps=ALL, name: str | None = None) -> "Job":
        """Add `ms` (a number, or an array that fits [steps, ranks]) to a phase. `name` is a callback's."""
        added = self._spread(ms, ranks, steps)
        self.own_ms[..., PHASES.index(phase)] += added
        if name:
            self._spans[name] = self._spans.get(name, 0) + added
        return self

    def collect_garbage(self, ms, ranks=ALL, steps=ALL, phase: str = "forward") -> "Job":
        self.gc_ms[..., PHASES.index(phase)] += self._spread(ms, ranks, steps)
        return self.add(phase, ms, ranks, steps)

    def collective(
        self,
        name: str,
        comm_ms,
        after: str | None = None,
        steps=ALL,
        bytes_: float = 4,
        purpose: int = Purpose.EXTRA,
        shape: int = Shape.SYMMETRIC,
    ) -> "Job":
        """Add a collective of all ranks after a phase, or at the start of the step. A root is rank 0."""
        runs = np.zeros(self.steps, bool)
        runs[steps] = True
        comm_ms = np.broadcast_to(comm_ms, self.steps)
        self._collectives.append(_Collective(name, after, comm_ms, runs, bytes_, purpose, shape))
        return self

    def column(self, name: str, values) -> "Job":
        """Add a column of one number a step. `values` fit [steps, ranks], or are a function that gives
        them."""
        self._columns[name] = values
        return self

    def readings(self, **values) -> "Job":
        """Have a sampler read these numbers, each of which fits [steps, ranks], after every step."""
        self._readings |= {name: self._spread(one, ALL, ALL) for name, one in values.items()}
        return self

    def computing(self) -> "Job":
        """Have the ranks spend all their own time on a core."""
        return self.column("cpu_ms", lambda: self.own_ms.sum(axis=2))

    def facts(self, ranks=ALL, **changes) -> "Job":
        """Change RankFacts. A dict changes only its entries: `facts(loader={"workers": 2})`."""
        for rank in np.arange(self.world_size)[ranks].tolist():
            self._facts[rank] = _changed(self._facts[rank], changes)
        return self

    def counters(self, ranks=ALL, **changes) -> "Job":
        """Change Counters, which start as ten seconds in which nothing was counted."""
        for rank in np.arange(self.world_size)[ranks].tolist():
            self._counters[rank] = _changed(self._counters.get(rank, Counters(seconds=10.0)), changes)
        return self

    def set(self, **changes) -> "Job":
        """Change RunMeta: `set(state="running", ignore=("straggler",))`. `absent` ranks send nothing."""
        self._meta |= changes
        return self

    @property
    def meta(self) -> RunMeta:
        names = [*self._spans, *(collective.name for collective in self._collectives)]
        absent = self._meta.get("absent", ())
        return RunMeta(
            world_size=self.world_size,
            ranks={rank: facts for rank, facts in self._facts.items() if rank not in absent},
            columns=(*CORE_COLUMNS, *map(Column, self._columns)),
            counters=self._counters,
            labels={label_of(name): name for name in names},
            **self._meta,
        )

    def packets(self, steps_per_packet: int | Sequence[int] = 20) -> Iterator[list[tuple[int, Packet]]]:
        """What the ranks send, one list of (rank, packet) for each exchange. Each may have its own size."""
        rows, calls = self._simulate()
        senders, further = sorted(self.meta.ranks), tuple(map(Column, self._columns))
        sizes = repeat(steps_per_packet) if isinstance(steps_per_packet, int) else steps_per_packet
        for first, stop in pairwise(accumulate(sizes, initial=0)):
            if first >= self.steps:
                return
            part = rows[first:stop].T.copy()
            within = slice(*np.searchsorted(calls["step"][:, 0], [first, stop]))
            own = calls[within].T.copy()
            yield [
                (
                    rank,
                    Packet(
                        first_step=first,
                        columns=further,
                        steps=part[rank].tobytes(),
                        calls=own[rank].tobytes(),
                    ),
                )
                for rank in senders
            ]

    def blocks(self, steps_per_packet: int | Sequence[int] = 20) -> Iterator[Block]:
        join = Join(self.world_size, self.meta.columns)
        for exchange in self.packets(steps_per_packet):
            for rank, packet in exchange:
                join.add(rank, packet)
            yield from join.blocks(self._meta.get("absent", ()))

    def run(self, steps_per_packet: int = 20) -> Run:
        meta = self.meta
        analysis = Analysis(self.world_size, meta.warmup_steps)
        stages = find_stages(self.world_size, meta.ranks)
        for block in self.blocks(steps_per_packet):
            analysis.add(block, stages)
        series, step_s = (
            SeriesBuilder(self.world_size),
            self.own_ms.sum(axis=2).mean() / 1000 if self.steps else 0,
        )
        for step in range(meta.warmup_steps, self.steps) if self._readings else ():
            for rank in range(self.world_size):
                own = {name: values[step, rank] for name, values in self._readings.items()}
                series.latest[rank] = own | {"step": step, "seconds": (step - meta.warmup_steps) * step_s}
            series.keep(step * step_s)
        return analysis.run(meta, series.series())

    def report(self, steps_per_packet: int = 20, **options) -> Report:
        """A rule that raises fails the test, unless `failed` says otherwise."""
        return make_report(self.run(steps_per_packet), **{"failed": reraise} | options)

    def write(
        self,
        output_dir: Path,
        name: str = "20250101-000000",
        cap_bytes: int = 2**28,
        steps_per_packet: int = 20,
    ) -> Path:
        """Write a new run folder under `output_dir` and return it."""
        meta = self.meta
        writer = RunWriter(new_folder(Path(output_dir), name), cap_bytes)
        analysis = Analysis(self.world_size, meta.warmup_steps)
        for block in self.blocks(steps_per_packet):
            analysis.add(block)
            writer.append(block)
        writer.write_meta(meta)
        writer.write_report(make_report(analysis.run(meta), run_dir=str(writer.folder), failed=reraise))
        return writer.folder

    def _spread(self, ms, ranks, steps) -> np.ndarray:
        values = np.zeros((self.steps, self.world_size))
        values[np.ix_(np.arange(self.steps)[steps], np.arange(self.world_size)[ranks])] = ms
        return values

    def _simulate(self) -> tuple[np.ndarray, np.ndarray]:
        """STEP rows [step, rank] and CALL rows [call, rank], as the ranks would record them."""
        rows = np.zeros((self.steps, self.world_size), row_type(self.meta.columns))
        rows["flags"], rows["samples"], rows["input_size"] = self.flags, self.samples, self.input_size
        rows["phases"], rows["gc_phases"] = self.own_ms, self.gc_ms
        rows["trainer_step"] = self.first_trainer_step + np.cumsum(self.flags & Flag.UPDATED > 0, axis=0)
        for name, values in self._columns.items():
            rows[name] = values() if callable(values) else values
        for slot, (name, ms) in enumerate(list(self._spans.items())[:2]):
            rows["span_labels"][..., slot], rows["span_ms"][..., slot] = label_of(name) * (ms > 0), ms
        order = [PHASES.index(phase) for phase in ORDER]
        done = np.zeros((self.steps, len(order) + 1, self.world_size))
        done[:, 1:] = np.cumsum(self.own_ms[..., order], axis=2).transpose(0, 2, 1)
        placed = sorted(
            ((ORDER.index(c.after) + 1 if c.after else 0, c) for c in self._collectives), key=lambda p: p[0]
        )
        calls = np.zeros((sum(int(c.runs.sum()) for c in self._collectives), self.world_size), CALL)
        calls["sequence"], calls["members"] = np.arange(len(calls))[:, None], self.world_size
        since = np.full(self.world_size, np.nan)  # each rank's time since the last symmetric collective
        clock, at = np.zeros(self.world_size), 0
        for step in range(self.steps):
            reached, met_at, tail_from = 0, None, at
            for place, collective in placed:
                if not collective.runs[step]:
                    continue
                worked = done[step, place] - done[step, reached]
                clock, since, reached = clock + worked, since + worked, place
                needed = clock.max() if collective.shape == Shape.SYMMETRIC else np.maximum(clock, clock[0])
                ms = needed - clock + collective.comm_ms[step]
                call = calls[at]
                call["step"], call["label"], call["bytes"] = (
                    step,
                    label_of(collective.name),
                    collective.bytes,
                )
                call["calls"], call["shape"], call["purpose"] = 1, collective.shape, collective.purpose
                call["ms"], call["arrival_ms"], call["phase"] = (
                    ms,
                    since,
                    PHASES.index("other" if collective.after in (None, "checkpoint") else collective.after),
                )
                clock, since, at = clock + ms, since + ms, at + 1
                if collective.shape == Shape.SYMMETRIC:
                    since, met_at, tail_from = np.zeros(self.world_size), place, at
            rest = done[step, -1] - done[step, reached]
            clock, since = clock + rest, since + rest
            if met_at is not None:
                rows["flags"][step] |= Flag.MET
                calls["in_tail"][tail_from:at] = 1
                rows["tail"][step][:, order[met_at:]] = self.own_ms[step][:, order[met_at:]]
                rows["gc_tail"][step] = self.gc_ms[step][:, order[met_at:]].sum(axis=1)
        return rows, calls


def _changed(record, changes):
    def merged(old, new):
        if isinstance(new, dict) and isinstance(old, msgspec.Struct):
            return _changed(old, new)
        return old | new if isinstance(new, dict) and isinstance(old, dict) else new

    return msgspec.structs.replace(record, **{k: merged(getattr(record, k), v) for k, v in changes.items()})


def reraise(rule: str, error: Exception) -> None:
    raise error

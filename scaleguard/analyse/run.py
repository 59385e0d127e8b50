"""An analysed run: everything that a rule or a figure may look at."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import msgspec
import numpy as np

from ..records.facts import Counters, RankFacts
from ..records.meta import RunMeta
from ..records.phases import WAIT
from ..records.report import Work
from ..records.steps import Array, Flag, Purpose
from .efficiency import Pace
from .host_cores import CoreUse, core_use
from .mesh import Mesh
from .recent_steps import RecentSteps
from .rounds import Rounds
from .series import Series, with_readings
from .timeline import Timeline
from .totals import Source, Totals
from .work import work_of

# With more steps than this that have a wait that cannot be timed, communication counts as incomplete.
MAX_UNOBSERVED_STEPS = 2
# Unsplit time below this share of the run cannot hide a finding.
NEGLIGIBLE_UNSPLIT = 0.02
# The kernel's counters are too coarse for a part of the run that is shorter than this.
MIN_COUNTED_MS = 1000
# Reductions of at most this share of the gradients' size have been compressed.
HALVED = 0.55

_NO_FACTS, _NO_COUNTERS = RankFacts(), Counters()


@dataclass(frozen=True)
class Run:
    """The figures of a run so far. Arrays by rank have a place for every rank, recorded or not."""

    meta: RunMeta
    mesh: Mesh
    steps: int  # the number of recorded steps, with warm-up
    warmup: Totals
    totals: Totals  # after warm-up; the warm-up itself while there is nothing else
    rounds: Rounds
    timeline: Timeline
    steps_without_records: int = 0  # before the last recorded one, as after the folder was deleted
    first_trainer_step: int = 0  # the trainer's own count after the first recorded step
    trainer_step: int = 0  # the trainer's own count after the last recorded step
    series: Series = field(default_factory=Series)  # the samplers' readings by name, each as [reading, rank]
    recent_steps: RecentSteps | None = None
    whole: "Run | None" = None  # If this is a part of a run, `whole` is the full run.
    # This caches `part()` by range of steps. Copies of this run with claimed time removed share the cache.
    _parts: dict[tuple[int, float], tuple[RunMeta, Totals]] = field(default_factory=dict)

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self.meta.world_size

    @property
    def warmed_up(self) -> bool:
        """Whether there are steps after warm-up. Until then the figures are those of warm-up."""
        return self.totals is not self.warmup

    def facts(self, rank: int = 0) -> RankFacts:
        """What a rank has noted once, such as its host, device, model and loader."""
        return self.meta.ranks.get(rank, _NO_FACTS)

    def counters(self, rank: int = 0) -> Counters:
        """What a rank has counted since warm-up, such as CPU time and bytes sent."""
        return self.meta.counters.get(rank, _NO_COUNTERS)

    def name(self, label: int) -> str:
        return self.meta.labels.get(label, "unnamed")

    def column(self, name: str) -> Array | None:
        """By rank, the mean per step of a column beyond the core ones. It is None where the run has none."""
        return self.totals.per_step(self.totals.columns[name]) if name in self.totals.columns else None

    def totals_between(self, step: int, stop: float = math.inf) -> Totals:
        """Estimated totals from `step` to `stop`, or the whole run's if no recent step is in that range."""
        if not (chosen := self.recent_steps and self.recent_steps.between(step, stop)):
            return self.totals
        totals = Totals(self.world_size)
        totals.add(*chosen)
        return totals

    def part(self, part: slice) -> "Run":
        """Some of the rounds as a run of their own, with the totals and the counters of that time."""
        if len(rounds := self.rounds[part]) == len(self.rounds):
            return self
        first = int(rounds.first_step[0])
        stop = int(self.rounds.first_step[part.stop]) if part.stop < len(self.rounds) else math.inf
        if (first, stop) not in self._parts:
            is_counted = rounds.step_ms * rounds.total_steps >= MIN_COUNTED_MS
            grown = self.series.between(first, stop) if is_counted else {}
            counters = {rank: with_readings(self.counters(rank), own) for rank, own in grown.items()}
            meta = msgspec.structs.replace(self.meta, counters=counters or self.meta.counters)
            # A round begins with the end of the step before its first.
            self._parts[first, stop] = meta, self.totals_between(first - 1, stop)
        meta, totals = self._parts[first, stop]
        return replace(self, meta=meta, totals=totals, rounds=rounds, whole=self)

    @cached_property
    def hosts(self) -> dict[str, list[int]]:
        """The ranks on each host."""
        hosts: dict[str, list[int]] = {}
        for rank in sorted(self.meta.ranks):
            hosts.setdefault(self.meta.ranks[rank].host, []).append(rank)
        return hosts

    @cached_property
    def on_one_cpu_host(self) -> bool:
        return len(self.hosts) == 1 and self.facts().device.kind == "cpu"

    @cached_property
    def on_one_cpu_machine(self) -> bool:
        """Whether all ranks train on the CPU of one machine.

        Its hosts may be containers, which have network links between them but share the cores.
        """
        machines = {facts.machine.kernel_id or facts.host for facts in self.meta.ranks.values()}
        return len(machines) == 1 and self.facts().device.kind == "cpu"

    @cached_property
    def recorded(self) -> Array:
        """Which ranks have steps."""
        return self.totals.steps > 0

    @cached_property
    def phases_ms(self) -> Array:
        """The mean time of each phase in a step, as a NumPy array of [rank, phase]."""
        return self.totals.per_step(self.totals.phases_ms)

    @cached_property
    def step_ms(self) -> float | None:
        """The mean step."""
        return float(self.totals.phases_ms.sum() / self.totals.steps.sum()) if self.recorded.any() else None

    def share(self, *phases: int) -> float:
        """The share of all ranks' time that went into `phases`."""
        return float(self.totals.phases_ms[:, list(phases)].sum() / max(self.totals.phases_ms.sum(), 1e-9))

    def ever(self, flag: int) -> Array:
        """In how many steps, warm-up included, each rank had `flag`."""
        counts: Array = self.warmup.count(flag) + self.totals.count(flag) * self.warmed_up
        return counts

    def sources(self, *purposes: int) -> dict[int, Source]:
        return {label: source for label, source in self.totals.sources.items() if source.purpose in purposes}

    @cached_property
    def run_queue_share(self) -> Array:
        """By rank, the share of time in which the training thread was ready to run and had no core."""
        share = np.zeros(self.world_size)
        for rank, counters in self.meta.counters.items():
            if counters.seconds > 0:
                share[rank] = min(max(counters.run_queue_s / counters.seconds, 0), 1)
        return share

    @cached_property
    def work(self) -> Work:
        """What one rank does in a step."""
        return work_of(self)

    @cached_property
    def count_disagreement(self) -> str:
        """What the loader, the trainer and the batch say about the samples, where they differ on a rank."""
        counting = (facts for rank, facts in self.meta.ranks.items() if self.mesh.batch_shares[rank])
        return next(filter(None, (facts.batching.disagreement for facts in counting)), "")

    @cached_property
    def rank_samples_per_s(self) -> Array:
        """Each rank's samples a second.

        It is 0 where they are unknown, and in the later stages of a pipeline.
        """
        return self._per_s(self.totals.samples * (self.mesh.batch_shares > 0) * (not self.count_disagreement))

    def _per_s(self, sums: Array) -> Array:
        return 1000 * sums / np.maximum(self.totals.phases_ms.sum(axis=1), 1e-9)  # type: ignore[no-any-return]

    @cached_property
    def samples_per_s(self) -> float | None:
        """The throughput of the whole job. It is None where the samples are unknown."""
        if not self.recorded.all() or not self.rank_samples_per_s.any():
            return None
        return float(self.rank_samples_per_s @ self.mesh.batch_shares)

    @cached_property
    def tokens_per_s(self) -> float | None:
        """The throughput in tokens, where the batches have them."""
        tokens = self.totals.columns.get("tokens")
        if tokens is None or not self.recorded.all() or not tokens.any():
            return None
        return float(self._per_s(tokens) @ self.mesh.batch_shares) or None

    @cached_property
    def epoch_steps(self) -> float | None:
        """The mean steps of an epoch, once one has been seen from its start to the next one's."""
        if self.whole:
            return self.whole.epoch_steps
        starts = [*self.warmup.epoch_starts, *self.totals.epoch_starts]
        epochs = round(float(self.ever(Flag.EPOCH_START).max())) - 1
        return (max(starts) - min(starts)) / epochs if epochs > 0 and max(starts) > min(starts) else None

    @cached_property
    def distinct_share(self) -> float:
        """The share of the samples that no other replica or loader worker repeats."""
        share = np.ones(self.world_size)
        for group in self.meta.duplicates.groups:
            share[list(group)] /= len(group)
        for rank in self.meta.duplicates.repeated_by_workers:
            share[rank] /= self.facts(rank).loader.workers or 1
        return float(np.average(share, weights=self.mesh.batch_shares))

    @cached_property
    def bubble(self) -> float | None:
        """The share of a step in which a pipeline stage waits for other stages, averaged over the stages.

        Waiting for a late rank of the same stage is left out.
        """
        if not self.mesh.stages or self.communication_gap or not self.step_ms:
            return None
        return self.bubble_of(self.phases_ms)

    def bubble_of(self, phases_ms: Array) -> float:
        """The bubble in a part of the run, from its means as [rank, phase]."""
        waits = [phases_ms[ranks, WAIT].min() for ranks in self.mesh.stages.ranks]
        return float(np.mean(waits) / max(phases_ms.sum(axis=1).mean(), 1e-9))

    @cached_property
    def model_parallel(self) -> bool:
        """Whether the ranks may all be one model, since they exchange activations but no gradients."""
        sources = (*self.warmup.sources.values(), *self.totals.sources.values())
        is_split = any(source.purpose in Purpose.OF_A_SPLIT_MODEL for source in sources)
        return bool(self.steps and not self.ever(Flag.REDUCED).any() and (is_split or self.communication_gap))

    @cached_property
    def communication_gap(self) -> str | None:
        """Why comm and wait do not cover all communication, or None where they do."""
        if self.whole:
            return self.whole.communication_gap
        if self.world_size == 1:
            return None
        if not self.recorded.all():
            return "not every rank sent records, and splitting comm from wait needs them all"
        for facts in self.meta.ranks.values():
            if "comm" in facts.unmeasured:
                return facts.unmeasured["comm"]
        if self.totals.count(Flag.UNOBSERVED).max() > min(MAX_UNOBSERVED_STEPS, self.totals.job_steps / 2):
            return "some collectives are waited for where that cannot be timed"
        if self.totals.unsplit_ms.sum() > NEGLIGIBLE_UNSPLIT * self.totals.phases_ms.sum():
            return "collectives that not every member waited for in the same step cannot be split"
        return None

    @cached_property
    def communication_measured(self) -> bool:
        """Whether comm and wait hold figures. With a gap, those are lower bounds."""
        if self.communication_gap is None:
            return True
        declared = any("comm" in facts.unmeasured for facts in self.meta.ranks.values())
        return not declared and bool(self.totals.count(Flag.SPLIT).any())

    @cached_property
    def core_use(self) -> CoreUse | None:
        return core_use(self)

    @cached_property
    def pace(self) -> Pace:
        return Pace(self)

    @cached_property
    def efficiency(self) -> float | None:
        """An estimate of what `compare` would measure against one rank alone."""
        if self.communication_gap or not self.step_ms:
            return None
        return float(self.efficiency_of(self.phases_ms, self.totals.job_steps))

    def efficiency_of(self, phases_ms: Array, steps: Array | float) -> Array:
        """The efficiency in a part of the run, from its means over `steps` steps, as [..., rank, phase]."""
        step_ms = np.maximum(phases_ms[..., self.recorded, :].sum(axis=-1).mean(axis=-1), 1e-9)
        repeats = sum(len(group) - 1 for group in self.meta.duplicates.groups) * (not self.model_parallel)
        return self.pace.alone_ms(phases_ms, steps) / step_ms * (1 - repeats / self.world_size)  # type: ignore[no-any-return]

    @cached_property
    def reductions_per_step(self) -> float:
        return float(self.totals.count(Flag.REDUCED).sum() / max(self.totals.steps.sum(), 1))

    @cached_property
    def gradient_bytes(self) -> int | None:
        """The gradient bytes in a step that reduces them.

        For a single process, those that it would reduce.
        """
        moved = sum(source.bytes for source in self.sources(Purpose.GRADIENTS).values())
        if moved and self.reductions_per_step:
            return round(moved / (self.reductions_per_step * self.totals.job_steps))
        whole, counters = self.facts().model.gradient_bytes, self.counters()
        # Lightning puts one DDP wrapper around all models, and that reduces them all on every pass.
        if self.facts().trainer == "lightning":
            return round(whole * (counters.backward_passes or 1)) or None
        return round(counters.backward_bytes) or whole or None

    @cached_property
    def backward_passes(self) -> float:
        """The reductions in a step that reduces gradients. For a single process, those it would make."""
        if self.reductions_per_step and self.facts().model.parallelism == "ddp":
            stalls = sum(source.stalls for source in self.sources(Purpose.GRADIENTS).values())
            return max(stalls / (self.reductions_per_step * self.totals.job_steps), 1.0)
        return max(self.counters().backward_passes, 1.0)

    @cached_property
    def sends_16_bit(self) -> bool:
        """Whether the gradients travel in 16 bits or fewer already."""
        model = self.facts().model
        if 0 < self.counters().gradient_bits <= 16:
            return True
        halved = (self.gradient_bytes or 0) <= HALVED * model.gradient_bytes and self.reductions_per_step > 0
        return bool(model.gradient_bytes) and (halved or model.gradient_bytes == 2 * model.parameters)

    @cached_property
    def exposed_reduction_ms(self) -> float | None:
        """How long one reduction holds the job up."""
        exposed = sum(source.comm_ms for source in self.sources(Purpose.GRADIENTS).values())
        reductions = self.reductions_per_step * self.totals.job_steps
        return exposed / reductions if exposed and reductions and self.communication_measured else None

    @cached_property
    def overlap_ms(self) -> float | None:
        """How long a reduction has been under way when backward ends, where that is known."""
        known = [counters.overlap_ms for counters in self.meta.counters.values()]
        return min((ms for ms in known if ms is not None), default=None)

    @cached_property
    def hidden_reduction_ms(self) -> float:
        """The part of a reduction's transfer that backward hides.

        The link may idle between buckets. But the last bucket is never hidden, which bounds the whole.
        """
        buckets, hidden_ms = self.counters().bucket_bytes, self.overlap_ms or 0
        if len(buckets) > 1 and buckets[-1] and self.exposed_reduction_ms:
            return min(hidden_ms, self.exposed_reduction_ms * sum(buckets[:-1]) / buckets[-1])
        return hidden_ms

    @cached_property
    def bandwidth_bits_per_s(self) -> float | None:
        """The bits a second over one link during a reduction.

        It is an upper bound where overlap is unknown.
        """
        if not self.exposed_reduction_ms or not self.gradient_bytes:
            return None
        model = self.facts().model
        members = max(model.data_group[1], 1) if model.data_group else self.mesh.replicas
        passes = 1 if model.parallelism.startswith("fsdp") else 2  # a reduce-scatter is half an all-reduce
        link_bytes = passes * self.gradient_bytes * (members - 1) / members
        return 8000 * link_bytes / (self.exposed_reduction_ms + self.hidden_reduction_ms) or None

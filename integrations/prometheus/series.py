"""A run's state as Prometheus series. Their number does not grow with the ranks."""

from collections.abc import Iterable, Iterator, Mapping

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from scaleguard import Update

STATES = ("running", "hung", "finished", "failed")
MAX_FINDINGS, MAX_CULPRITS = 16, 16
# By the name of the trackers' scalar: the series, the factor to its unit, and its help.
FIGURES = {
    "step/step_ms": ("step_duration_seconds", 1e-3, "A recent step."),
    "throughput/samples_per_s": ("samples_per_second", 1, "Recent throughput of the whole job."),
    "throughput/tokens_per_s": ("tokens_per_second", 1, "Recent throughput of the whole job."),
    "efficiency/estimated": ("efficiency_ratio", 1, "Estimated scaling efficiency."),
    "efficiency/mfu": ("model_flops_utilization_ratio", 1, "Model FLOPs over the peak of all devices."),
    "pipeline/bubble": ("pipeline_bubble_ratio", 1, "Share of a step in which a stage waits."),
}

_Samples = Iterable[tuple[Mapping[str, str], float | None]]


class Series(Collector):
    def __init__(self, update: Update, scalars: Mapping[str, float], job_id: str, now: float) -> None:
        self._update, self._scalars, self._now = update, scalars, now
        self._labels = {"id": job_id, "name": update.report.name or update.run.meta.script}

    def collect(self) -> Iterator[Metric]:
        families = [*self._of_the_job(), *self._of_findings(), *self._of_the_pace()]
        return (family for family in families if family.samples)

    @property
    def _state(self) -> str:
        state = self._update.run.meta.state
        is_hung = any(finding.is_hang for finding in self._update.open_findings)
        return "hung" if is_hung and state == "running" else state

    def _of_the_job(self) -> Iterator[Metric]:
        report, job = self._update.report, self._update.goodput
        states = (({"state": state}, state == self._state) for state in STATES)
        yield self._family("state", "1 for the state that the job last reported.", states)
        yield self._one("last_update_timestamp_seconds", "Renewed at least every 30 s.", self._now)
        yield self._one("healthy", "1 if the verdict is healthy. Absent while unknown.", report.healthy)
        yield self._one("ranks", "The world size.", report.world_size)
        yield self._family("steps", "Steps of this attempt.", [({}, report.steps)], "counter")
        yield self._one(
            "attempts", "Attempts of the job, this one included.", len(job.attempts) if job else 1
        )
        yield self._one(
            "goodput_ratio", "Useful share of a restarted job's time.", job.goodput if job else None
        )

    def _of_findings(self) -> Iterator[Metric]:
        update = self._update
        findings = update.open_findings[:MAX_FINDINGS]
        kinds = [({"rule": f.rule, "severity": f.severity, "phase": f.phase or ""}, f) for f in findings]
        yield self._family("finding_open", "1 for each open warning.", ((kind, 1) for kind, _ in kinds))
        costs = ((kind, finding.cost) for kind, finding in kinds)
        yield self._family("finding_cost_ratio", "Share of time that a fix would win back.", costs)
        # Each finding's first culprit comes before any second one.
        ordered = sorted(
            (at, f.rule, rank) for f in findings for at, rank in enumerate(f.ranks[:MAX_CULPRITS])
        )
        culprits = (
            ({"rule": rule, "rank": str(rank), "host": update.run.facts(rank).host}, 1)
            for _, rule, rank in ordered[:MAX_CULPRITS]
        )
        yield self._family("culprit", "1 for each rank that an open warning blames.", culprits)

    def _of_the_pace(self) -> Iterator[Metric]:
        """The series of step time and throughput. They are empty while the job hangs."""
        scalars = self._scalars if self._state != "hung" else {}
        for scalar, (name, factor, meaning) in FIGURES.items():
            yield self._one(name, meaning, factor * scalars[scalar] if scalar in scalars else None)
        phases = {key.partition("/")[2]: ms for key, ms in scalars.items() if key.startswith("phases_ms/")}
        means = (({"phase": phase}, ms / 1000) for phase, ms in phases.items())
        yield self._family("phase_duration_seconds", "A phase of a recent step, on a mean rank.", means)
        longest = (
            (
                {"phase": phase},
                max(ms for key, ms in scalars.items() if key.startswith(f"{phase}_ms/")) / 1000,
            )
            for phase in phases
        )
        yield self._family("phase_max_duration_seconds", "The same on the rank that takes longest.", longest)

    def _one(self, name: str, meaning: str, value: float | None) -> Metric:
        return self._family(name, meaning, [({}, value)])

    def _family(self, name: str, meaning: str, samples: _Samples, kind: str = "gauge") -> Metric:
        """One metric. Samples with equal labels are added up, since Prometheus refuses a repeated series."""
        sums: dict[tuple[tuple[str, str], ...], float] = {}
        for labels, value in samples:
            if value is not None:
                key = tuple(labels.items())
                sums[key] = min(sums[key] + value, 1.0) if key in sums else float(value)
        family = Metric(f"scaleguard_{name}", meaning, kind)
        for key, value in sums.items():
            family.add_sample(family.name + "_total" * (kind == "counter"), self._labels | dict(key), value)
        return family

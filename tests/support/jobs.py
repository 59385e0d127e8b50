"""Real training jobs with planted faults, described once and run under either trainer.

    result = run_job(Job(trainer="lightning", delays=(Delay("backward", 40, ranks=(1,)),)), tmp_path)

Sleeps stand for compute unless `matmuls` is set, so that the truth is known on a busy machine.
"""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from tests.support.hosts import namespace_hosts
from tests.support.ranks import Ranks, Said

TRAINERS = ("lightning", "ignite")
EVERY_LOOP = (*TRAINERS, "plain")
WARMUP_STEPS = 5
# The most by which time without a core may widen a test's margin, in each step.
MAX_NOISE_MS = 3


@dataclass(frozen=True)
class Delay:
    phase: str
    ms: float = 0
    ranks: tuple[int, ...] | None = None  # None is all of them
    every: int = 1
    start: int = 0  # the first step with it, counted from 0
    stop: int | None = None
    in_turn: bool = False  # one rank has it on each step
    action: Callable[[], object] | None = None  # run as well as the sleep

    def hits(self, rank, step, world_size):
        if step < self.start or (self.stop is not None and step >= self.stop) or (step + 1) % self.every:
            return False
        return (
            step // self.every % world_size == rank
            if self.in_turn
            else self.ranks is None or rank in self.ranks
        )


@dataclass(frozen=True)
class Job:
    trainer: str = "ignite"  # or "lightning", "pytorch_lightning" or "plain"
    world_size: int = 2
    steps: int = 30  # of each epoch
    epochs: int = 1
    batch: int = 8
    forward_ms: float = 15
    backward_ms: float = 25
    matmuls: int = 0  # real work in forward, and twice as much in backward
    slow_matmuls: Mapping[int, int] = field(default_factory=dict)  # extra matmuls, by rank
    delays: tuple[Delay, ...] = ()
    gradient_bytes: int = 0  # beyond those of a tiny network
    batch_norm: bool = False
    buffer_bytes: int = 0
    synced_bytes: int = 0  # all-reduced in every step; 4 is a logged loss
    accumulate: int = 1
    no_sync: bool = True  # whether accumulation skips the reduction
    wrapper: str = "ddp"  # or "none", "bypassed", "data-parallel"
    find_unused: bool = False
    unused: bool = False
    anomaly: bool = False
    data: str = (
        "sharded"  # or "whole", "shuffled", "stream", "sharded stream", "rank-sharded stream", "constant"
    )
    lengths: str = "equal"  # or "uneven" or "balanced": forward then takes time in proportion to length
    workers: int = 0
    persistent: bool = False
    worker_start_ms: float = 0
    worker_batch_ms: float = 0
    busy_workers: bool = False  # they compute for that time, rather than sleep
    batch_tensors: int = 0  # small ones beside the input and target; workers hand over each by itself
    garbage: int = 0  # live objects for a collection to go through
    cores: tuple[int, ...] | None = None  # the affinity of all ranks
    rates: float | Mapping[int, float] | None = None  # each rank then gets a host behind such a link
    env: Mapping[str, str] = field(default_factory=dict)
    guarded: tuple[int, ...] | None = None  # the ranks that run ScaleGuard; None is all
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Trained:
    """What one rank hands back."""

    report: Any
    step_starts: list[float]  # by the job's own clock
    ended_at: float  # time.time() at the end of the last step
    returned_at: float
    weights: bytes
    fetches: list[float]  # time.time() as the trainer turns to each batch
    withheld_ms: float  # a step: the time in which the machine kept the rank from running

    @property
    def noise_ms(self):
        return min(self.withheld_ms, MAX_NOISE_MS)

    @property
    def wall_ms(self):
        """The mean over the same steps as the report's, from the first one's fetch to the last one's end."""
        return 1000 * (self.ended_at - self.fetches[WARMUP_STEPS]) / (len(self.step_starts) - WARMUP_STEPS)

    @property
    def step_ms(self):
        starts = self.step_starts[WARMUP_STEPS:]
        return 1000 * (starts[-1] - starts[0]) / (len(starts) - 1)


@dataclass
class Result:
    ranks: list[Trained]
    said: list[list[Said]]
    output: list[str]

    @property
    def report(self):
        return self.ranks[0].report

    @property
    def serious(self):
        return [finding for finding in self.report.findings if finding.severity != "info"]

    def warnings(self, rank=0):
        return [record.text for record in self.said[rank] if record.level >= logging.WARNING]

    def faults(self, rank=0):
        """Warnings about ScaleGuard itself, as opposed to findings."""
        return [text for text in self.warnings(rank) if text.endswith("Training is not affected.")]


def train(rank, job, output_dir):
    from tests.support.trainers import build

    return build(job, rank, output_dir).run()


@contextmanager
def started(job, output_dir, function=train, *args):
    """The job's ranks, running. `function(rank, job, output_dir, *args)` may change the training."""
    with ExitStack() as stack:
        hosts = (
            stack.enter_context(namespace_hosts(job.world_size, job.rates)) if job.rates is not None else None
        )
        yield stack.enter_context(
            Ranks(function, job.world_size, job, output_dir, *args, hosts=hosts, env=dict(job.env))
        )


def run_job(job, output_dir, function=train, *args):
    with started(job, output_dir, function, *args) as ranks:
        every = range(job.world_size)
        return Result(ranks.results(), [ranks.said(r) for r in every], [ranks.output(r) for r in every])


def hang_in(folder, pattern="*/report.json"):
    for path in folder.glob(pattern):
        for finding in json.loads(path.read_text())["findings"]:
            if finding["rule"] == "hang":
                return finding

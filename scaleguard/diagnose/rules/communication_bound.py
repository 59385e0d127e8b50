"""Moving gradients, rather than waiting for a rank, is what takes the time."""

import math
from collections.abc import Iterator
from typing import Any

from ...analyse.run import Run
from ...records import wording
from ...records.phases import COMM
from ...records.steps import Purpose
from ..evidence import busy_gpu_note, steady_share
from ..rule import Cause, Rule, Stage, costs, timed

# The share of comm that the advice aims for.
TARGET_SHARE = 0.10
# A reduction this small and this quick is paying for round trips, not for bytes.
LATENCY_BYTES, LATENCY_MS = 256 * 1024, 10.0
ALWAYS_LATENCY_BYTES = 16 * 1024


class CommunicationBound(Rule):
    name = "communication-bound"
    stage = Stage.REMAINDER
    detects = (
        "Even the last rank to arrive spends a large share of the step in collectives: gradient bytes "
        "against the bandwidth achieved, or latency where the model is tiny."
    )
    matters = "Transfer that backward does not hide is added to every step, and more hosts do not shrink it."
    fix = (
        "Do more work per reduction (a larger batch or gradient accumulation; the finding says how much), "
        "send 16-bit gradients, or use a faster link."
    )
    false_alarms = (
        "On a CPU, ranks without a free core reduce slowly even over loopback. So the CPU ranks of one "
        "host get a warning only if even their quickest steps spend a tenth of their time in it."
    )

    def check(self, run: Run) -> Iterator[Cause]:
        if run.world_size == 1 or not timed(run) or not run.communication_measured:
            return
        rounds = run.rounds
        comm = rounds.phases[..., COMM]
        cost = rounds.price(comm)
        if not cost:
            return
        comm_ms, moved = cost * rounds.step_ms, run.gradient_bytes or 0
        calls = sum(source.calls for source in run.totals.sources.values()) / run.totals.job_steps
        reduction_ms = run.exposed_reduction_ms or 0
        latency = moved < ALWAYS_LATENCY_BYTES or (moved < LATENCY_BYTES and reduction_ms < LATENCY_MS)
        own_ms = float(rounds.per_step(rounds.own).mean())
        factor = max(2, math.ceil(comm_ms * (1 - TARGET_SHARE) / TARGET_SHARE / max(own_ms, 1e-3)))
        evidence: dict[str, Any] = {
            "comm_ms": comm_ms,
            "limit": "latency" if latency else "bandwidth",
            "gradient_bytes": moved,
            "bandwidth_bits_per_s": run.bandwidth_bits_per_s,
            "accumulation": math.ceil(factor / (run.reductions_per_step or 1)),
        }
        more = f"Do {factor} times as much work per reduction"
        if cost > TARGET_SHARE:
            fix = f"{more} to bring this under {wording.percent(TARGET_SHARE)}: "
        else:
            fix = f"Little is lost. {more} to halve this: "
        if batch := round(run.work.batch_size):
            evidence["batch_size"] = batch * factor
            fix += f"a batch size of {batch * factor:,} per rank, or "
        fix += f"gradient accumulation over {evidence['accumulation']} steps."
        if latency:
            fix += " A model this small may well train faster in one process."
        else:
            fix += (
                " 16-bit gradients (DDP's fp16_compress_hook) halve the bytes; `scaleguard probe` tests the "
                "links."
            )
        yield Cause(
            phase="comm",
            cost=cost,
            sustained=steady_share(run, comm),
            message=f"Communication takes {wording.milliseconds(comm_ms)} of a "
            f"{wording.milliseconds(rounds.step_ms)} step, apart from any waiting for late ranks. "
            f"{_why(run, moved, calls, latency)} {costs(run, cost)}{busy_gpu_note(run)}",
            evidence=evidence,
            fix=fix,
        )


def _why(run: Run, moved: int, calls: float, latency: bool) -> str:
    if latency:
        return (
            f"The gradients are only {wording.size(moved)}, so this is the latency of "
            f"{wording.count(max(round(calls), 1), 'collective')} a step, not bandwidth."
        )
    text = f"Each reduction moves {wording.size(moved)} of gradients"
    if bandwidth := run.bandwidth_bits_per_s:
        text += f" at {'no more than ' if run.overlap_ms is None else ''}{wording.rate(bandwidth)}"
    if gathered := sum(source.bytes for source in run.sources(Purpose.PARAMETERS).values()):
        text += f", and each step gathers {wording.size(gathered / run.totals.job_steps)} of sharded weights"
    return text + "."

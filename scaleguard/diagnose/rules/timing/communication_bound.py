"""Reports a job whose time goes into moving gradients, and not into waiting for a rank."""

import math
from collections.abc import Iterator
from typing import Any

from ....analyse.run import Run
from ....records import wording
from ....records.phases import COMM
from ....records.steps import Purpose
from ...chance import waking_ms
from ...evidence import busy_gpu_note, other_findings_note
from ...model.claims import Claim, Label, Loss
from ...rule import Rule, Stage, for_trainer
from ...settings import accumulation, can_accumulate

# The share of comm that the advice aims for.
TARGET_SHARE = 0.10
# The time of a reduction this small and this quick is set by latency, not by bandwidth.
LATENCY_BYTES, LATENCY_MS = 256 * 1024, 10.0
ALWAYS_LATENCY_BYTES = 16 * 1024
# A batch over this many times the present one is unlikely to fit, and so much more work for each update would
# be another training recipe.
MAX_BATCH_FACTOR, MAX_WORK_FACTOR = 16, 128
SPLIT_FIX = (
    "Split the model over fewer ranks, and keep those on one host or on the fastest links. Accumulating "
    "gradients does not help here. `scaleguard probe` tests the links."
)


class CommunicationBound(Rule):
    name = "communication-bound"
    stage = Stage.PHASE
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

    def check(self, run: Run) -> Iterator[Claim]:
        if run.world_size > 1 and run.communication_measured:
            yield Claim({COMM: run.rounds.phases[..., COMM]}, _label)


def _label(loss: Loss) -> Label:
    run, moved, comm_ms = loss.run, loss.run.gradient_bytes or 0, float(loss.measured.means[:, COMM].mean())
    is_quick = moved < LATENCY_BYTES and (run.exposed_reduction_ms or 0) < LATENCY_MS
    latency, split = is_quick or moved < ALWAYS_LATENCY_BYTES, run.sources(*Purpose.OF_A_SPLIT_MODEL).values()
    evidence: dict[str, Any] = {
        "comm_ms": comm_ms,
        "limit": "latency" if latency else "bandwidth",
        "gradient_bytes": moved,
        "bandwidth_bits_per_s": run.bandwidth_bits_per_s,
        "accumulation": None,
    }
    if 2 * sum(one.comm_ms for one in split) > sum(one.comm_ms for one in run.totals.sources.values()):
        calls, size = (
            sum(getattr(one, name) for one in split) / run.totals.job_steps for name in ("calls", "bytes")
        )
        why = (
            f"Most of it is between the parts of the model: {wording.count(round(calls), 'collective')} a "
            f"step, which move {wording.size(size)} of activations."
        )
        fix, evidence["limit"] = SPLIT_FIX, "activations"
    else:
        why, fix = _why(run, moved, latency), _fix(loss, latency, evidence)
    return Label(
        phase="comm",
        message=f"Communication takes {wording.milliseconds(comm_ms)} of a "
        f"{wording.milliseconds(loss.measured.step_ms)} step, apart from any waiting for late ranks. "
        f"{why}{other_findings_note(loss, range(run.world_size), COMM)}",
        details=[busy_gpu_note(run)],
        chance_ms=waking_ms(loss),
        evidence=evidence,
        fix=fix,
    )


def _fix(loss: Loss, latency: bool, evidence: dict[str, Any]) -> str:
    run, target = loss.run, wording.percent(TARGET_SHARE)
    own_ms = float(run.rounds.per_step(run.rounds.own).mean())
    factor = max(2, math.ceil(loss.step_ms * (1 - TARGET_SHARE) / TARGET_SHARE / max(own_ms, 1e-3)))
    ways, more = _more_work(run, factor, evidence), f"Do {factor:,} times as much work per reduction"
    if not ways:
        fix = (
            f"It would take {factor:,} times as much work per reduction to bring this under {target}, which "
            "is out of reach: use fewer hosts or a faster link."
        )
    elif loss.price.cost > TARGET_SHARE:
        fix = f"{more} to bring this under {target}: {ways}."
    else:
        fix = f"Little is lost. {more} to halve this: {ways}."
    if latency:
        return f"{fix} A model this small may well train faster in one process."
    return f"{fix}{_fewer_bytes(run)} `scaleguard probe` tests the links."


def _more_work(run: Run, factor: int, evidence: dict[str, Any]) -> str:
    """The ways that this job has to do `factor` times the work per reduction, which go into `evidence`
    too."""
    ways, loader = [], run.facts().loader
    samples = (loader.dataset_length or 0) // (max(loader.shard[1], 1) if loader.shard else 1)
    batch = round(run.work.batch_size) * factor
    steps = factor * max(run.work.accumulation, round(1 / (run.reductions_per_step or 1)))
    # Neither can reach past the end of an epoch.
    if factor <= MAX_BATCH_FACTOR and factor <= (run.epoch_steps or factor) and batch <= (samples or batch):
        ways.append(f"a batch size of {batch:,} per rank" if batch else f"a batch {factor} times as large")
        evidence |= {"batch_size": batch} if batch else {}
    if can_accumulate(run) and factor <= MAX_WORK_FACTOR and steps <= (run.epoch_steps or steps):
        ways.append(f"gradient accumulation over {steps:,} steps ({accumulation(run, steps)})")
        evidence["accumulation"] = steps
    return ", or ".join(ways)


def _fewer_bytes(run: Run) -> str:
    # DDP takes only one hook. Between the CPUs of one host, converting costs more than the bytes do.
    if run.sends_16_bit or run.facts().model.has_comm_hook or run.on_one_cpu_host:
        return ""
    hook, parallelism = "model.register_comm_hook(None, fp16_compress_hook)", run.facts().model.parallelism
    how = for_trainer(
        run,
        hook,
        lightning="Trainer(strategy=DDPStrategy(ddp_comm_hook=fp16_compress_hook))",
        transformers=f"trainer.model_wrapped{hook.removeprefix('model')}, once training has begun",
        accelerate="DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)",
    )
    if parallelism.startswith("fsdp"):
        how = "reduce_dtype in FSDP's mixed precision policy"
    elif parallelism == "horovod":
        how = "compression=hvd.Compression.fp16"
    return f" 16-bit gradients halve the bytes: {how}."


def _why(run: Run, moved: int, latency: bool) -> str:
    if latency:
        calls = sum(source.calls for source in run.totals.sources.values()) / run.totals.job_steps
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

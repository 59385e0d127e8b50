"""One process of the self-test. It trains with each fault in turn, and rank 0 writes down the checks."""

import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist

from ..records import wording
from .job import WARMUP_STEPS, Fault, Job, Outcome
from .result import Check
from .split_models import STAGE_MS, TensorParallel, pipeline_passes

# A phase may be off by the larger of PHASE_MS and PHASE_SHARE, a cost by PRICE, and a bubble by BUBBLE.
PHASE_MS, PHASE_SHARE, PRICE, BUBBLE = 1.5, 0.1, 0.1, 0.05
# This is a check without its setup: the name, what is expected, what was found, and whether that passes.
Row = tuple[str, str, str, bool]


def alone(job: Job, on_gpu: bool) -> Iterator[Row]:
    healthy = job.run(job, Fault(steps=35))
    # Without a GPU there is nothing to synchronise with, so the same run has the true times.
    truth = job.run(job, Fault(), watched=False, synchronised=True) if on_gpu else healthy
    for phase, true_ms in truth.phases_ms.items():
        ms = healthy.report.ranks[0].phases_ms[phase] if healthy.report else None
        close = ms is not None and abs(ms - true_ms) <= max(PHASE_MS, PHASE_SHARE * true_ms)
        yield f"time in {phase}", f"{true_ms:.1f} ms", "nothing" if ms is None else f"{ms:.1f} ms", close
    yield _quiet("a healthy job", healthy)
    yield _blamed("a slow loader", job.run(job, Fault({"data": 110})), healthy, "input-bound", [], "data")
    yield _blamed(
        "a slow callback", job.run(job, Fault({"callbacks": 110})), healthy, "slow-callback", [], "callbacks"
    )
    if on_gpu:
        yield _quiet("a loader that the GPU hides", job.run(job, Fault({"data": 25}, steps=60)))
        launching = Fault({"forward": 120, "backward": 40}, steps=50)
        yield _blamed("slow launches", job.run(job, launching), healthy, "host-bound", [], "forward")


def together(job: Job, rank: int, last: int) -> Iterator[Row]:
    model = torch.nn.parallel.DistributedDataParallel(job)
    yield _quiet("a healthy job", healthy := job.run(model, Fault(steps=35)))
    for name, fault, culprit, phase in (
        ("one rank's slow loader", Fault({"data": 160}), 0, "data"),
        ("one slow device", Fault(device_ms={"backward": 80}), last, "backward"),
    ):
        outcome = job.run(model, fault if rank == culprit else Fault())
        yield _blamed(name, outcome, healthy, "straggler", [culprit], phase)
    hung = job.run(model, Fault(hang_s=4.0, steps=14, hangs=rank == last))
    hangs = [finding.ranks for finding in hung.report.findings if finding.is_hang] if hung.report else []
    found = f"hang on {wording.ranks(hangs[0]) if hangs[0] else 'no rank'}" if hangs else "no hang"
    yield "one rank hangs", f"hang on rank {last}", found, hangs == [[last]]


def split(job: Job, device: torch.device, rank: int, last: int) -> Iterator[Row]:
    torch.manual_seed(0)  # The parts of one model get the same batches.
    model, slow = TensorParallel(job, device), Fault(device_ms={"forward": 80}) if rank == last else Fault()
    yield _quiet("a healthy tensor-parallel job", healthy := job.run(model, Fault(steps=35)))
    yield _blamed(
        "one slow tensor-parallel rank", job.run(model, slow), healthy, "straggler", [last], "forward"
    )
    blocked_ms: list[float] = []
    healthy = job.run(job, Fault(), passes=partial(pipeline_passes, blocked_ms))
    # A CPU's sleeps overrun on a busy machine, so its waits are clocked. A GPU's host does not wait.
    idle_ms = (
        statistics.mean(blocked_ms[WARMUP_STEPS:]) if device.type == "cpu" else healthy.step_ms - STAGE_MS
    )
    idle, bubble = idle_ms / healthy.step_ms, healthy.report.bubble if healthy.report else None
    found = "nothing" if bubble is None else wording.percent(bubble)
    yield (
        "a pipeline's bubble",
        wording.percent(idle),
        found,
        bubble is not None and abs(bubble - idle) <= BUBBLE,
    )
    outcome = job.run(job, slow, passes=partial(pipeline_passes, []))
    yield _blamed("one slow stage", outcome, healthy, "unbalanced-stages", [last], "forward")


def _quiet(name: str, outcome: Outcome) -> Row:
    report = outcome.report
    return (
        name,
        "Healthy",
        "Healthy" if report and report.healthy else _said(outcome),
        bool(report and report.healthy),
    )


def _blamed(name: str, outcome: Outcome, healthy: Outcome, rule: str, ranks: list[int], phase: str) -> Row:
    gain = 1 - healthy.step_ms / outcome.step_ms
    expected = f"{rule}{f' on {wording.ranks(ranks)}' if ranks else ''}, in {phase}, {wording.percent(gain)}"
    if not outcome.report or not outcome.report.findings:
        return name, expected, _said(outcome), False
    # A long pipeline loses more to its bubble than to any one stage.
    first = min(outcome.report.findings, key=lambda finding: finding.rule == "pipeline-bubble")
    error = (first.cost or 0) - gain
    priced = abs(error) <= PRICE or first.cost_bound == ("at most" if error > 0 else "at least")
    right = (first.rule, first.ranks, first.phase) == (rule, ranks, phase) and first.severity != "info"
    return name, expected, first.headline, right and priced


def _said(outcome: Outcome) -> str:
    return outcome.report.verdict if outcome.report else "no report"


def main(folder: Path, rank: int, world_size: int, backend: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    device = (
        torch.device("cuda", rank * (backend == "nccl")) if torch.cuda.is_available() else torch.device("cpu")
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    job = Job(device, folder / "runs")
    # The first optimizer imports much of torch, which must not happen beside rank 0's timing.
    torch.optim.SGD(job.parameters())
    kind = "GPU" if device.type == "cuda" else "CPU"

    def write(rows: Iterator[Row], setup: str) -> None:
        for name, expected, found, passed in rows:
            if rank == 0:
                with (folder / "checks.jsonl").open("ab") as file:
                    file.write(msgspec.json.encode(Check(name, setup, expected, found, passed)) + b"\n")

    if rank == 0:
        write(alone(job, device.type == "cuda"), f"1 {kind}")
    if world_size > 1:
        dist.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=world_size)
        write(together(job, rank, world_size - 1), setup := f"{world_size} {kind} ranks, {backend}")
        if device.type == "cpu" or backend == "nccl":  # gloo cannot send from a GPU to one other rank.
            write(split(job, device, rank, world_size - 1), setup)
        dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])

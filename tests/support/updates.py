"""A simulated job as a sink sees it: an update after each exchange, with a run folder that grows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from scaleguard.analyse.analysis import Analysis
from scaleguard.analyse.series import Series
from scaleguard.diagnose.report import make_report
from scaleguard.live.stalls import stall_of
from scaleguard.present.scalars import scalars_since
from scaleguard.present.update import Update
from scaleguard.records.packet import Status
from scaleguard.records.report import Code, Finding, FunctionTime, Report
from scaleguard.records.stacks import Frame
from scaleguard.storage.writer import RunWriter, new_folder
from tests.support.simulated import Job, reraise


def updates(
    job: Job, output_dir: Path | None, name: str = "20250101-000000", every: int = 20
) -> Iterator[Update]:
    writer = output_dir and RunWriter(new_folder(Path(output_dir), name), 2**28)
    finished = job.meta
    running = msgspec.structs.replace(finished, state="running")
    analysis = Analysis(job.world_size, finished.warmup_steps)
    said, earlier = set(), None
    for block in job.blocks(every):
        analysis.add(block)
        final = block.first_step + len(block.rows) == job.steps
        run = analysis.run(finished if final else running)
        report = make_report(run, run_dir=writer and str(writer.folder))
        if writer:
            writer.append(block)
            writer.write_meta(run.meta)
            writer.write_report(report)
        new = [f for f in report.findings if f.severity != "info" and f.rule not in said]
        said.update(finding.rule for finding in new)
        scalars = scalars_since(earlier, run, report)
        earlier = run.totals if run.warmed_up else None
        yield Update(report=report, step=run.steps, scalars=scalars, new_findings=new, final=final, run=run)


def looks(job: Job) -> Iterator[Report]:
    """The reports of a live run that is looked at whenever it has grown by a tenth, and at its end."""
    analysis = Analysis(job.world_size, job.meta.warmup_steps)
    running = msgspec.structs.replace(job.meta, state="running")
    for block in job.blocks([math.ceil(1.1**look) for look in range(200)]):
        analysis.add(block)
        yield make_report(analysis.run(running), failed=reraise)


def feed(sink, job: Job, output_dir: Path | None, **options) -> Update:
    """Run `job` through `sink`, and return the last update."""
    for update in updates(job, output_dir, **options):
        sink.write(update)
    sink.close()
    return update


LONG_HOST = "gpu-worker-17.rack-4.training.example.internal"
MODEL_FILE = "/home/someone/projects/translation/src/translation/models/attention/masking.py"


def with_everything(output_dir: Path | None = None, name: str = "20250101-000000") -> Update:
    """The end of a run whose report has something for every figure and table."""
    job = (
        Job(4, 200, comm_ms=8).add("forward", 40, ranks=[1], steps=slice(50, None)).facts([1], host=LONG_HOST)
    )
    *_, update = updates(job, output_dir, name, every=100)
    readings = np.zeros((20, 4), [(key, "f8") for key in ("step", "memory_bytes", "gpu_memory_bytes")])
    readings["step"] = np.arange(10, 201, 10)[:, None]
    readings["memory_bytes"], readings["gpu_memory_bytes"] = 2e9, 5e9
    readings["memory_bytes"][:, 2] += 1e7 * readings["step"][:, 2]
    hosts = [rank.host for rank in update.report.ranks]
    ring = [
        {"from": source, "to": to, "bits_per_s": 94e6 if "node3" in (source, to) else 870e6}
        for source, to in zip(hosts, [*hosts[1:], hosts[0]], strict=True)
    ]
    code = [Code(function="rebuild_mask", file=MODEL_FILE, line=31, share=0.93, activity="computing")]
    common = {"severity": "warning", "message": "Something is wrong.", "fix": "Run `scaleguard probe`."}
    findings = [
        msgspec.structs.replace(update.report.findings[0], code=code),
        *update.report.findings[1:],
        Finding(rule="slow-link", ranks=[3], phase="comm", evidence={"connections": ring}, **common),
        Finding(rule="input-bound", since_step=120, until_step=160, **common),
        Finding(rule="memory-growth", ranks=[2], evidence={"grows": "process"}, **common),
    ]
    functions = [
        FunctionTime(phase="forward", function="rebuild_mask", file=MODEL_FILE, line=31, ms=30, peers_ms=0),
        FunctionTime(
            phase="forward", function="Attention.forward", file=MODEL_FILE, line=8, ms=15, peers_ms=15
        ),
        FunctionTime(
            phase="backward", function="training_step", file="train.py", line=44, ms=30, peers_ms=29
        ),
    ]
    report = msgspec.structs.replace(
        update.report,
        name="wider model",
        tokens_per_s=123456.789,
        samples_source="the loader's batch size",
        findings=findings,
        functions=functions,
        function_ranks=[1],
        wall_time_s={"imports": 6.0, "setup": 31.0, "steps": 18.0, "validation": 4.0, "checkpoints": 1.0},
    )
    run = replace(update.run, series=Series(readings))
    return replace(update, report=report, run=run, new_findings=[finding for finding, _ in report.problems])


def hung(steps: int = 60, lasted_s: float = 60.0) -> Job:
    """A live job in which rank 1 is stuck in its own code, below many frames of a library."""
    library = [f"/venv/site-packages/lightning/loops/loop_{depth}.py:7 in advance" for depth in range(40)]
    stack = (
        "> train.py:3 in <module>",
        *library,
        f"> {MODEL_FILE}:9 in __getitem__",
        "/usr/lib/socket.py:7 in read",
    )
    stuck = Status(
        step=steps, phase="data", idle_s=60, stack=stack, place=Frame("__getitem__", MODEL_FILE, 9)
    )
    waiting = Status(step=steps, phase="backward", idle_s=60, collective="all_reduce", stack=stack[:1])
    stall = msgspec.structs.replace(stall_of({0: waiting, 1: stuck}), lasted_s=lasted_s)
    return Job(2, steps).set(state="running", stalls=(stall,))

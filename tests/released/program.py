"""A user's program, written against the first release: `torchrun --nproc_per_node=2 program.py FOLDER`.

It ran unchanged on that release, and wrote `tests/storage/samples/format-1-ignite`. Do not edit it.
"""

import gc
import sys
import time

import torch
import torch.distributed as dist
from ignite.engine import Engine, Events

import scaleguard
from scaleguard import Finding, Rule, Sink
from scaleguard.integrations.ignite import ScaleGuardHandler


class Mine(Rule):
    name = "mine"

    def check(self, run):
        if run.step_ms and run.samples_per_s and run.efficiency and run.facts(1).host in run.hosts:
            yield Finding(rule=self.name, severity="info", message=f"{run.world_size} ranks.", fix="None.")


class Keeps(Sink):
    def write(self, update):
        self.last = update.step, update.final, update.report.steps, update.run.steps, update.new_findings
        self.scalars = update.scalars or getattr(self, "scalars", {})


def main(folder):
    dist.init_process_group("gloo")
    rank, sink = dist.get_rank(), Keeps()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(engine, batch):
        loss = model(batch).mean()
        time.sleep(0.02 + 0.06 * rank)
        loss.backward()
        optimizer.step()

    def plot():
        gc.collect(1)

    engine = Engine(step)
    engine.add_event_handler(Events.ITERATION_COMPLETED, plot)
    guard = ScaleGuardHandler(
        output_dir=folder,
        hang_timeout=60,
        batch_size=len,
        warmup_steps=3,
        sinks=[sink],
        summary=False,
        ignore=["debug-mode"],
        thresholds={"straggler.critical": 0.95},
        rules=[Mine()],
        max_disk_mb=10,
    ).attach(engine, model=model, optimizer=optimizer)
    engine.run([torch.full((8, 4), rank + at / 100) for at in range(30)])
    guard.detach(engine)
    if rank == 0:
        report = scaleguard.read_report(folder)
        first = report.findings[0]
        assert (first.rule, first.severity, first.ranks, first.phase) == (
            "straggler",
            "warning",
            [1],
            "forward",
        )
        assert report.findings == guard.report.findings and report.findings[-1].rule == "mine"
        assert sink.last[:4] == (30, True, 30, 30) and "throughput/samples_per_s" in sink.scalars
        assert report.ranks[0].phases_ms["wait"] > 40 and report.healthy is False
        print("The program works.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])

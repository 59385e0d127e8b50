"""The examples, started as their first lines say, and each without the others' trainers installed."""

import importlib

import pytest

from tests.launchers.launching import ROOT, command, in_process, only_report
from tests.support.ranks import free_port

TRAINERS = {"lightning", "pytorch_lightning", "ignite", "transformers"}


def run_example(folder, trainer, *launcher):
    # Lightning's torchmetrics imports transformers wherever pip lists it, so it cannot be hidden there.
    needed = {trainer, "transformers"} if trainer == "lightning" else {trainer}
    arguments, without = (*launcher, ROOT / f"examples/{trainer}_digits.py"), sorted(TRAINERS - needed)
    (site := folder / "site").mkdir()
    (site / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({without}))\n")
    output = command(*arguments, cwd=folder, PYTHONPATH=site, CUDA_VISIBLE_DEVICES="")
    report = only_report(folder, writer="scaleguard_logs")
    assert (report.world_size, report.steps, report.work.batch_size) == (2, 45, 64)
    for rank in report.ranks:
        assert sum(rank.phases_ms.values()) == pytest.approx(report.step_ms, rel=0.05)
        assert min(rank.phases_ms[phase] for phase in ("data", "forward", "backward", "comm")) > 0
    assert output.count("Run folder:") == 1 and "Training is not affected" not in output
    assert any("scaleguard" in str(path.relative_to(folder)) for path in folder.rglob("*tfevents*"))


def test_lightning(tmp_path):
    run_example(tmp_path, "lightning")


@pytest.mark.parametrize("trainer", ["ignite", "plain", "transformers"])
def test_under_torchrun(tmp_path, trainer):
    torchrun = "-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}"
    run_example(tmp_path, trainer, *torchrun)


def short_case():
    for path in (ROOT / "tests/benchmarks/cases").glob("[a-z]*.py"):
        importlib.import_module(f"tests.benchmarks.cases.{path.stem}")
    from tests.benchmarks.cases import jobs, rig

    def job():
        jobs.make_trainer(jobs.OnAGpu(1e4, step_ms=10)).run(jobs.digits(8, sharded=False), epoch_length=10)

    return rig.train("Unsharded", job, 2)


def test_the_cases_import_and_their_rig_trains(tmp_path):
    """`make cases` runs them in full."""
    report, output = in_process(short_case, tmp_path)
    assert report.findings[0].rule == "unsharded-data" and "ScaleGuard: Critical: unsharded-data" in output

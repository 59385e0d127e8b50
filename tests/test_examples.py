"""The examples, each without the others' trainers installed.

tests/launchers/test_schedulers.py runs those for clusters, and the tests of Prometheus load its alerts.
"""

import importlib
import runpy
import sys

import pytest

from scaleguard import read_report
from tests.launchers.launching import ROOT, command, in_process, only_report, runs_under, torchrun
from tests.support.ranks import free_port

TRAINERS = {"lightning", "pytorch_lightning", "ignite", "transformers"}
# Two ranks take this many steps for three epochs of the first DIGITS images.
DIGITS, STEPS = 768, 18


def assert_measured(folder, output, steps):
    report = only_report(folder, writer="scaleguard_logs")
    assert (report.world_size, report.steps, report.work.batch_size) == (2, steps, 64)
    for rank in report.ranks:
        assert sum(rank.phases_ms.values()) == pytest.approx(report.step_ms, rel=0.05)
        assert min(rank.phases_ms[phase] for phase in ("data", "forward", "backward", "comm")) > 0
    assert output.count("Run folder:") == 1 and "Training is not affected" not in output
    assert any("scaleguard" in str(path.relative_to(folder)) for path in folder.rglob("*tfevents*"))


@pytest.mark.untimed
def test_lightning(tmp_path):
    # Lightning's torchmetrics imports transformers wherever pip lists it, so it cannot be hidden here.
    without = sorted(TRAINERS - {"lightning", "transformers"})
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({without}))\n")
    output = command(
        ROOT / "examples/lightning_digits.py", cwd=tmp_path, PYTHONPATH=site, CUDA_VISIBLE_DEVICES=""
    )
    assert_measured(tmp_path, output, 45)


def use_fewer_digits():
    from sklearn import datasets

    images, labels = datasets.load_digits(return_X_y=True)
    datasets.load_digits = lambda **_: (images[:DIGITS], labels[:DIGITS])


def under_torchrun(trainer):
    """The forked ranks keep the imported torch. They import ScaleGuard anew, and find no other trainer."""
    use_fewer_digits()
    for name in list(sys.modules):
        if (package := name.partition(".")[0]) == "scaleguard":
            del sys.modules[name]
        elif package in TRAINERS - {trainer}:
            sys.modules[name] = None
    sys.modules.update(dict.fromkeys(TRAINERS - {trainer}))
    torchrun(
        0, [("--nproc_per_node=2", f"--master_port={free_port()}", ROOT / f"examples/{trainer}_digits.py")]
    )


@pytest.mark.untimed
@pytest.mark.parametrize("trainer", ["ignite", "plain", "transformers"])
def test_under_torchrun(tmp_path, trainer):
    _, output = in_process(under_torchrun, tmp_path, trainer, CUDA_VISIBLE_DEVICES="")
    assert_measured(tmp_path, output, STEPS)


def demo():
    """Its ranks are forked here, which saves four interpreters their imports."""
    from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry

    use_fewer_digits()
    StrategyRegistry.register("ddp_spawn", DDPStrategy, override=True, start_method="fork")
    sys.path.insert(0, str(ROOT / "examples"))
    runpy.run_path(str(ROOT / "examples/demo.py"), run_name="__main__")


@pytest.mark.serial
def test_the_demo_names_its_slow_function(tmp_path):
    _, output = in_process(demo, tmp_path, CUDA_VISIBLE_DEVICES="")
    healthy, slow = map(read_report, runs_under(tmp_path))
    assert (healthy.steps, slow.steps) == (STEPS, STEPS) and "Training is not affected" not in output
    finding = slow.findings[0]
    assert (finding.rule, finding.ranks, finding.code[0].function) == ("straggler", [1], "class_weights")


@pytest.mark.serial
def test_the_slow_loader_is_input_bound(tmp_path):
    """`make demo` tunes it, as the tests of `tune` do with a job of their own."""
    script = "-m", "scaleguard", "run", "--", sys.executable, ROOT / "examples/slow_loader.py"
    command(*script, cwd=tmp_path, SCALEGUARD_STOP_AFTER=30)
    [finding] = [finding for finding in only_report(tmp_path).findings if finding.rule == "input-bound"]
    assert finding.evidence["cause"] == "no-workers" and finding.severity != "info"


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

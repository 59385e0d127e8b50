"""Jobs that Lightning and Ignite start by themselves."""

import pytest

from tests.launchers.launching import ROOT, assert_blames, command, in_process, only_report, runs_under
from tests.launchers.slow_job import STEPS, train_ignite
from tests.support.ranks import free_port


@pytest.mark.serial
def test_lightnings_own_launcher_needs_no_code_change(tmp_path):
    settings = {"SCALEGUARD": 1, "SCALEGUARD_OUTPUT_DIR": "runs", "SCALEGUARD_SINKS": "none"}
    output = command(ROOT / "tests/launchers/slow_module.py", cwd=tmp_path, PYTHONPATH=ROOT, **settings)
    assert_blames(only_report(tmp_path, writer="runs"), 1)
    assert output.count("Run folder:") == 1


def fit_with(*strategies):
    from scaleguard.integrations.lightning import ScaleGuardCallback
    from tests.launchers.slow_module import fit

    callback = ScaleGuardCallback(sinks=[])
    reports = [callback.report]
    for strategy in strategies:
        fit(1, strategy=strategy, devices=1 if strategy == "auto" else 2, callbacks=[callback])
        reports.append(callback.report)
    return reports


@pytest.mark.serial
@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_notebook"])
def test_the_parent_of_spawned_ranks_gets_the_report(strategy, tmp_path):
    (before, after), _ = in_process(fit_with, tmp_path, strategy)
    assert before is None and after.steps == STEPS
    assert_blames(after, 1)
    assert after.findings == only_report(tmp_path).findings


def test_a_notebook_gets_the_latest_report_whoever_made_it(tmp_path):
    (_, alone, forked, alone_again), _ = in_process(fit_with, tmp_path, "auto", "ddp_notebook", "auto")
    assert [report.world_size for report in (alone, forked, alone_again)] == [1, 2, 1]
    assert len(runs_under(tmp_path)) == 3


def parallel(folder):
    import ignite.distributed as idist

    with idist.Parallel("gloo", nproc_per_node=2, master_port=free_port(), start_method="fork") as launcher:
        launcher.run(train_ignite, folder, 1)


@pytest.mark.timed
def test_ignites_parallel(tmp_path):
    in_process(parallel, tmp_path, tmp_path)
    assert_blames(only_report(tmp_path, writer="disk0"), 1)

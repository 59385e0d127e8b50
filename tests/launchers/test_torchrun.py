"""Jobs that torchrun starts. No rank sees another's folder."""

import pytest

from scaleguard import read_report
from tests.launchers.launching import SLOW_JOB, assert_blames, on_machines, only_report, runs_under, torchrun
from tests.launchers.slow_job import STEPS
from tests.support.hosts import namespace_hosts
from tests.support.ranks import free_port

pytestmark = pytest.mark.timed


def test_two_nodes_with_unequal_rank_counts(hosts_available, tmp_path):
    with namespace_hosts(2) as hosts:
        meeting = "--nnodes=2", f"--master-addr={hosts[0].address}"
        arguments = [
            (*meeting, f"--node-rank={node}", f"--nproc-per-node={ranks}", SLOW_JOB, 2)
            for node, ranks in enumerate([1, 2])
        ]
        on_machines(torchrun, [{}, {}], tmp_path, arguments, hosts=hosts)
    report = only_report(tmp_path, writer="disk0")
    assert [rank.host for rank in report.ranks] == ["node0", "node1", "node1"]
    assert_blames(report, 2, "node1")


def test_an_elastic_restart_begins_a_run_of_its_own(tmp_path):
    meeting = "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{free_port()}", "--local-addr=localhost"
    arguments = (*meeting, "--nproc-per-node=2", "--max-restarts=1", SLOW_JOB, 1, STEPS - 4)
    on_machines(torchrun, [{}], tmp_path, [arguments])
    killed, restarted = map(read_report, runs_under(tmp_path))
    assert 0 < killed.steps < restarted.steps == STEPS
    assert_blames(restarted, 1)

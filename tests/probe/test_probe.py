"""The probe on real processes and shaped links."""

import json
import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
from click.testing import CliRunner

from scaleguard.cli import app
from scaleguard.errors import ScaleGuardError
from scaleguard.probe.run import probe_links
from scaleguard.scaling.forecast import forecast_scaling
from tests.probe import targets
from tests.support.hosts import namespace_hosts
from tests.support.ranks import Ranks, free_port, run_ranks

needs_hosts = pytest.mark.usefixtures("hosts_available")


def on_ranks(function, world_size, *args, **options):
    return run_ranks(function, world_size, *args, group=False, **options)


@pytest.mark.serial
@needs_hosts
def test_names_the_host_behind_a_slow_link_and_reads_that_link():
    with namespace_hosts(4, {0: 500e6, 1: 500e6, 2: 94e6, 3: 500e6}) as hosts:
        result, *others = on_ranks(targets.probe, 5, hosts=[*hosts, hosts[2]])
    assert all(other == result for other in others)
    assert [(finding.rule, finding.ranks) for finding in result.findings] == [("slow-link", [2, 4])]
    assert "node2" in result.findings[0].message
    between = [link for link in result.links if not link.local]
    assert len(between) == 6
    assert [link.ranks for link in result.links if link.local] == [(2, 4)]
    for link in (link for link in between if 2 in link.ranks):
        assert link.bits_per_s == pytest.approx(94e6, rel=0.1)
    assert not any(host.rated_bits_per_s for host in result.hosts), "a veth's 10 Gbit/s means nothing"


@pytest.mark.serial
@needs_hosts
def test_blames_nobody_among_equal_links_and_feeds_a_forecast():
    with namespace_hosts(4, 94e6) as hosts:
        result = on_ranks(targets.probe, 4, hosts=hosts)[0]
    assert result.findings == []
    assert all(link.several_streams_bits_per_s < 1.2 * 94e6 for link in result.links)
    forecast = forecast_scaling(ranks=[2], step_ms=10, gradient_size="94Mbit", probe=result)
    assert forecast.forecasts[0].step_ms == pytest.approx(1050, rel=0.3)


@needs_hosts
def test_a_link_that_is_down_is_named():
    with namespace_hosts(2) as hosts:
        errors = on_ranks(targets.probe, 2, 2, hosts=[replace(host, interface="lo") for host in hosts])
    for error in errors:
        assert "rank 0 (node0) and rank 1 (node1) cannot exchange data" in str(error)
        assert "GLOO_SOCKET_IFNAME" in str(error)


@pytest.mark.serial
def test_finds_a_slow_device_under_slurm_variables():
    def slurm(rank):
        job = {"SLURM_PROCID": rank, "SLURM_NTASKS": 2, "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
        return job | dict.fromkeys(("RANK", "WORLD_SIZE", "MASTER_ADDR"), "")

    result = on_ranks(targets.probe_with_a_slow_device, 2, 1, env=slurm)[0]
    assert [(finding.rule, finding.ranks) for finding in result.findings] == [("straggler", [1])]


def test_runs_before_and_inside_a_process_group_and_disturbs_neither():
    for before, inside, *rest in on_ranks(targets.probe_then_train, 2):
        assert [link.ranks for link in before.links + inside.links] == [(0, 1), (0, 1)]
        assert rest == [2, True, 2]


@pytest.mark.parametrize(
    ("ranks", "sizes", "said"),
    [
        ([0, 2], [3, 3], "rank 1 of 3 (WORLD_SIZE) did not show up"),
        ([1, 2], [3, 3], "rank 0 did not show up"),
        ([0, 1, 1], [3, 3, 3], "two processes both have rank 1"),
        ([0, 1], [2, 4], "another rank has"),
    ],
)
def test_ranks_that_do_not_form_one_job_are_told_why(ranks, sizes, said):
    errors = on_ranks(targets.probe, len(ranks), 2, env=lambda i: {"RANK": ranks[i], "WORLD_SIZE": sizes[i]})
    assert all(isinstance(error, ScaleGuardError) for error in errors)
    assert said in str(errors[0])


@pytest.mark.parametrize(
    ("victim", "number"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (0, signal.SIGSTOP)]
)
def test_a_rank_that_dies_or_freezes_leaves_nobody_hanging(victim, number):
    with Ranks(targets.probe_until_a_signal, 2, victim, number, group=False) as ranks:
        said = ranks.wait_for(lambda: ranks.output(1 - victim).partition("ended: ")[2])
    assert f"rank {victim}" in said


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": taken.getsockname()[1]}
        assert "choose another MASTER_PORT" in str(on_ranks(targets.probe, 1, 2, env=job)[0])


def test_under_torchrun_rank_0_alone_prints_and_saves(tmp_path):
    output = tmp_path / "new folder" / "links.json"
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    done = subprocess.run(
        [sys.executable, "-m", *torchrun, "-m", "scaleguard", "probe", "--json", "--output", str(output)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result == json.loads(output.read_text())
    assert result["format"] == 1
    assert {"ranks", "bits_per_s", "latency_us"} <= result["links"][0].keys()
    assert done.stderr.count("round 1 of 1") == 1


def test_a_result_that_cannot_be_saved_is_printed(tmp_path):
    (tmp_path / "file").touch()
    done = CliRunner().invoke(app, ["probe", "--output", str(tmp_path / "file" / "links.json")])
    assert isinstance(done.exception, ScaleGuardError)
    assert "cannot write" in str(done.exception)
    assert "one process has no links" in done.stdout
    assert json.loads(done.stdout[done.stdout.index("{") :])["devices"][0]["gflops"] > 0


@pytest.mark.parametrize("options", [{"timeout": 0}, {"timeout": float("nan")}, {"backend": "mpi"}])
def test_bad_options_are_refused(options):
    with pytest.raises(ScaleGuardError, match=next(iter(options))):
        probe_links(**options)

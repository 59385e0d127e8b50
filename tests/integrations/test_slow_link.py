"""A slow link is named in the training run itself, on real shaped hosts. `make accuracy` tries more."""

import pytest

import scaleguard
from tests.support.hosts import GOODPUT_SHARE
from tests.support.jobs import Job, run_job

pytestmark = pytest.mark.timed


def test_the_slow_one_of_four_hosts(hosts_available, tmp_path):
    job = Job("plain", 4, steps=16, gradient_bytes=1_200_000, rates={0: 8e8, 1: 8e8, 2: 94e6, 3: 8e8})
    result = run_job(job, tmp_path)
    [finding] = [one for one in result.serious if one.rule == "slow-link"]
    assert finding.ranks == [2] and "node2" in finding.message and finding.cost > 0.3 and not result.faults()
    assert finding.evidence["bits_per_s"] == pytest.approx(94e6 * GOODPUT_SHARE, rel=0.15)
    connections = finding.evidence["connections"]
    assert len(connections) == 4 and all("node2" in (one["from"], one["to"]) for one in connections[:2])
    assert finding.message in [one.message for one in scaleguard.read_report(tmp_path).findings]


def test_two_hosts_name_their_link_within_the_one_problem(hosts_available, tmp_path):
    report = run_job(Job("ignite", steps=14, gradient_bytes=1_500_000, rates={1: 94e6}), tmp_path).report
    cause, [link] = report.problems[0]
    assert (cause.rule, link.rule, link.ranks) == ("communication-bound", "slow-link", [])
    assert "between node0 and node1" in link.message
    assert link.evidence["bits_per_s"] == pytest.approx(94e6 * GOODPUT_SHARE, rel=0.15)

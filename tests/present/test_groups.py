import numpy as np
import pytest

from scaleguard.present.groups import rank_groups
from scaleguard.records.phases import PHASES
from scaleguard.records.report import Finding, RankReport, Report

pytestmark = pytest.mark.untimed


def report_of(hosts, culprits=(), backward_ms=None):
    backward_ms = backward_ms or {}

    def phases(rank):
        return dict.fromkeys(PHASES, 0.0) | {"backward": backward_ms.get(rank, 30.0)}

    ranks = [
        RankReport(rank=rank, host=host, phases_ms=phases(rank) if host else dict.fromkeys(PHASES))
        for rank, host in enumerate(hosts)
    ]
    finding = Finding(rule="straggler", severity="warning", ranks=list(culprits), message="", fix="")
    return Report(
        world_size=len(ranks), steps=9, step_ms=30, samples_per_s=None, ranks=ranks, findings=[finding]
    )


def test_many_ranks_are_grouped_by_host_with_the_culprit_apart():
    groups = rank_groups(report_of(["a"] * 8 + ["b"] * 8, [9], {9: 70}), 8)
    assert [(group.name, group.host, group.culprit) for group in groups] == [
        ("ranks 0-7", "a", False),
        ("ranks 8 and 10-15", "b", False),
        ("rank 9", "b", True),
    ]
    assert [group.phases_ms["backward"] for group in groups] == [30, 30, 70]


def test_outliers_and_silent_ranks_are_not_averaged_away():
    hosts = [f"node{rank // 8}" for rank in range(512)]
    hosts[300] = None
    groups = {
        group.name: group for group in rank_groups(report_of(hosts, backward_ms={100: 36, 200: 10}), 12)
    }
    assert [groups[f"rank {rank}"].phases_ms["backward"] for rank in (100, 200, 300)] == [36, 10, None]
    assert list(groups.values())[-1].host.endswith(" hosts")


@pytest.mark.parametrize("seed", range(20))
def test_every_rank_is_in_one_row_and_no_row_mixes_culprits_with_others(seed):
    random = np.random.default_rng(seed)
    size, limit = int(random.integers(1, 200)), int(random.integers(4, 20))
    culprits = set(np.flatnonzero(random.random(size) < random.choice([0, 0.02, 0.5, 1])).tolist())
    hosts = [f"node{host}" for host in random.integers(0, random.integers(1, 60), size)]
    groups = rank_groups(report_of(hosts, culprits, dict(enumerate(random.lognormal(3, 0.3, size)))), limit)
    assert len(groups) <= limit
    assert sorted(rank for group in groups for rank in group.ranks) == list(range(size))
    assert all((rank in culprits) == group.culprit for group in groups for rank in group.ranks)

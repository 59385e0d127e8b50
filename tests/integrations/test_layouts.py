"""Every collective is counted and a slow rank is named, however the model is spread over the ranks."""

import pytest
import torch

from tests.support import layouts
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.alone

IS_OLD = torch.__version__ < "2.6"  # FSDP does not run on its CPUs.
ROLES = {
    layouts.ddp: {"data": [[0, 1]]},
    layouts.tensor: {"tensor": [[0, 1]]},
    layouts.compiled_ddp: {"data": [[0, 1]]},
    layouts.compiled_tensor: {"tensor": [[0, 1]]},
    layouts.pipeline: {"pipeline": [[0, 1]]},
} | (
    {}
    if IS_OLD
    else {
        layouts.fsdp1: {"data": [[0, 1]]},
        layouts.fsdp2: {"data": [[0, 1]]},
        layouts.hsdp: {"data": [[0, 1], [0, 2], [1, 3], [2, 3]]},
        layouts.data_and_tensor: {"data": [[0, 2], [1, 3]], "tensor": [[0, 1], [2, 3]]},
    }
)


@pytest.mark.parametrize("make", ROLES, ids=lambda make: make.__name__)
def test_counts_equal_the_profilers_and_only_a_slow_rank_is_named(make, tmp_path):
    world_size = 1 + max(rank for groups in ROLES[make].values() for ranks in groups for rank in ranks)
    healthy, slow = layouts.check(run_ranks(layouts.three_ways, world_size, make, tmp_path))
    roles = {
        group.role: [one.ranks for one in slow.groups if one.role == group.role] for group in slow.groups
    }
    assert roles == ROLES[make]
    # The groups' figures add up to the ranks' own.
    for phase in ("comm", "wait"):
        in_groups = sum(getattr(group, f"{phase}_ms") * len(group.ranks) for group in slow.groups)
        assert in_groups == pytest.approx(sum(rank.phases_ms[phase] for rank in slow.ranks), abs=0.05)
    assert healthy.measured_in_full == 1 and not (make is layouts.pipeline and healthy.healthy)
    whole = {layouts.ddp: 2 * layouts.WIDTH, layouts.pipeline: -layouts.WIDTH * (layouts.WIDTH + 1)}.get(
        make, 0
    )
    assert healthy.parameters == whole + sum(one.numel() for one in layouts.network().parameters())

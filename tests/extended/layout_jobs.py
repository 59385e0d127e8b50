"""The layouts that need DeepSpeed or a C++ compiler. `make layouts` runs them."""

import pytest

from tests.support import layouts
from tests.support.ranks import run_ranks


@pytest.mark.parametrize("make", [layouts.zero_1, layouts.zero_2, layouts.zero_3], ids=["1", "2", "3"])
def test_deepspeed_zero(make, tmp_path):
    healthy, _ = layouts.check(run_ranks(layouts.three_ways, 2, make, tmp_path))
    assert [group.role for group in healthy.groups] == ["data"]
    assert healthy.gradient_bytes == 4 * sum(one.numel() for one in layouts.network().parameters())


def test_inductor(tmp_path):
    healthy, _ = layouts.check(run_ranks(layouts.three_ways, 2, layouts.inductor, tmp_path))
    assert [group.role for group in healthy.groups] == ["tensor"]

"""The layouts that need DeepSpeed or a C++ compiler. `make layouts` runs them."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.cpp_extension import load_inline

import scaleguard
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


BACKEND = """
#include <torch/csrc/distributed/c10d/Backend.hpp>

struct Doubling : c10d::Backend {
    using Backend::Backend;
    const std::string getBackendName() const override { return "doubling"; }
    c10::intrusive_ptr<c10d::Work> allreduce(
        std::vector<at::Tensor>& all, const c10d::AllreduceOptions&) override {
        all[0].mul_(2);
        return nullptr;
    }
};

c10::intrusive_ptr<c10d::Backend> make(int rank, int size) {
    return c10::make_intrusive<Doubling>(rank, size);
}
"""


def without_a_work(rank, folder):
    module = load_inline("doubling", BACKEND, functions=["make"], build_directory=str(folder))
    dist.Backend.register_backend("doubling", lambda _, *place: module.make(*place[:2]), devices=["cpu"])
    dist.init_process_group("doubling", store=dist.HashStore(), rank=0, world_size=2)
    model, value = torch.nn.Linear(2, 1), torch.ones(1)
    with scaleguard.watch(model, output_dir=folder, sinks=[], summary=False) as guard:
        for batch in guard.steps(torch.ones(8, 3, 2)):
            model(batch).sum().backward()
            assert dist.all_reduce(value) is None
    return value.item(), guard.report.groups[0].calls


def test_a_backend_that_returns_no_work_as_nccl_does_for_a_synchronous_call(tmp_path):
    assert run_ranks(without_a_work, 1, tmp_path) == [(2**8, 1)]

"""The layouts that need DeepSpeed or a C++ compiler. `make layouts` runs them."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.cpp_extension import load_inline

import scaleguard
from tests.support import layouts, split_jobs
from tests.support.automatic import switch_on
from tests.support.ranks import run_ranks


@pytest.mark.parametrize("make", [layouts.zero_1, layouts.zero_2, layouts.zero_3], ids=["1", "2", "3"])
def test_deepspeed_zero(make, tmp_path):
    healthy, _ = layouts.check(run_ranks(layouts.three_ways, 2, make, tmp_path))
    assert [group.role for group in healthy.groups] == ["data"]
    assert healthy.gradient_bytes == 4 * sum(one.numel() for one in layouts.network().parameters())
    assert 4 * healthy.parameters == healthy.gradient_bytes


def deepspeed_pipeline(stages):
    """Its engine fetches the microbatches, runs the passes and updates, all in one call."""
    deepspeed = layouts.deepspeed_on_cpus()
    layers = split_jobs.language_model(*(split_jobs.Layer() for _ in range(stages)))
    parts = [layers[:2], *layers[2:-2], layers[-2:]]
    deepspeed.init_distributed("gloo")
    model = deepspeed.pipe.PipelineModule(
        parts, stages, loss_fn=split_jobs.loss_of, partition_method="uniform"
    )
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": split_jobs.BATCH}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    batches = iter(split_jobs.loader(engine.grid.get_data_parallel_rank(), 1))
    for _ in range(split_jobs.STEPS):
        engine.train_batch(batches)


def unchanged_pipeline(rank, folder, stages, culprit):
    switch_on(folder, summary="0")
    split_jobs.planted.slow_ms = 30 * (rank == culprit)
    deepspeed_pipeline(stages)


@pytest.mark.parametrize(
    ("stages", "culprit", "rule"),
    [(4, None, None), (4, 1, "unbalanced-stages"), (2, None, None), (2, 0, "straggler"), (2, 3, "straggler")],
)
def test_deepspeeds_pipeline_engine(stages, culprit, rule, tmp_path):
    run_ranks(unchanged_pipeline, 4, tmp_path, stages, culprit)
    report = scaleguard.read_report(tmp_path)
    assert layouts.blamed(report) == [(rule, [culprit])] * bool(rule)
    assert report.mesh.sizes == {"data": 4 // stages, "pipeline": stages} and report.steps == split_jobs.STEPS
    tokens = 4 // stages * split_jobs.BATCH * split_jobs.LENGTH
    assert report.tokens_per_s * report.step_ms / 1000 == pytest.approx(tokens, rel=0.05)
    whole = split_jobs.language_model(*(split_jobs.Layer() for _ in range(stages)))
    assert report.parameters == split_jobs.size_of(whole)
    named = [code.function for finding in report.findings if finding.rule == rule for code in finding.code]
    assert named[:1] == ["look_something_up"] * bool(rule)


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

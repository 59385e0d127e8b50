"""Timings stay right under the techniques that real jobs use. In each, rank 1 is 30 ms late in backward."""

import contextlib
import time
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.support.jobs import Delay, Job, run_job
from tests.support.ranks import run_ranks
from tests.support.trainers import build

pytestmark = pytest.mark.alone

STEPS, LATE_MS = 15, 30


class Late(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep((15 + LATE_MS * (dist.get_rank() == 1)) / 1000)
        return gradient


@dataclass
class Output:
    value: torch.Tensor


class Network(nn.Module):
    def __init__(self, run_first=lambda layer, x: layer(x), pack=lambda y: y):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.run_first, self.pack = run_first, pack

    def forward(self, x):
        time.sleep(0.005)
        return self.pack(Late.apply(self.second(self.run_first(self.first, x))))


def plain_step(model, unpack=lambda y: y, around=contextlib.nullcontext, after_backward=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(engine, batch):
        with around():
            loss = unpack(model(batch)).float().mean()
        loss.backward()
        after_backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def ddp(network=None, **options):
    return DistributedDataParallel(network or Network(), **options)


def hooked():
    model = ddp()
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return plain_step(model)


def checkpointed(reentrant):
    def run_first(layer, x):
        return checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant)

    return lambda: plain_step(ddp(Network(run_first)))


def two_models():
    steps = plain_step(ddp()), plain_step(ddp(nn.Linear(8, 8)))
    return lambda engine, batch: [step(engine, batch) for step in steps]


def alike_on_all_ranks():
    torch.manual_seed(0)
    return Network()


def by_hand():
    model = alike_on_all_ranks()
    return plain_step(model, after_backward=lambda: [dist.all_reduce(p.grad) for p in model.parameters()])


def overlapped_by_hand():
    model = alike_on_all_ranks()

    def reduce():
        for work in [dist.all_reduce(p.grad, async_op=True) for p in model.parameters()]:
            work.wait()

    return plain_step(model, after_backward=reduce)


def fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = Network(), init_device_mesh("cpu", (2,))
    for module in (model.first, model.second, model):
        fully_shard(module, mesh=mesh)
    return plain_step(model)


TECHNIQUES = {
    "communication hook": hooked,
    "mixed precision": lambda: plain_step(ddp(), around=lambda: torch.autocast("cpu", torch.bfloat16)),
    "checkpointing": checkpointed(False),
    "reentrant checkpointing": checkpointed(True),
    "static graph": lambda: plain_step(ddp(static_graph=True)),
    "dict output": lambda: plain_step(ddp(Network(pack=lambda y: {"y": y})), lambda out: out["y"]),
    "dataclass output": lambda: plain_step(ddp(Network(pack=Output)), lambda out: out.value),
    "two models": two_models,
    "all-reduce by hand": by_hand,
    "asynchronous all-reduce": overlapped_by_hand,
    "fsdp2": fsdp2,
}


def measure(step, output_dir, steps=STEPS, around=None, seed=None):
    from ignite.engine import Engine

    from scaleguard.integrations.ignite import ScaleGuardHandler

    engine = Engine(step)
    guard = ScaleGuardHandler(output_dir=output_dir, sinks=[], ignore=["slower-than-before"]).attach(engine)
    torch.manual_seed(dist.get_rank() if seed is None else seed)
    with around or contextlib.nullcontext():
        engine.run([torch.randn(4, 8) for _ in range(steps)])
    return guard.report


def measure_all(rank, output_dir):
    names = [name for name in TECHNIQUES if name != "fsdp2" or torch.__version__ >= "2.6"]
    reports = {name: measure(TECHNIQUES[name](), output_dir) for name in names}
    with torch.profiler.profile() as profiler:
        reports["profiler"] = measure(plain_step(ddp()), output_dir)
    assert any("addmm" in event.key for event in profiler.key_averages())
    model = ddp()
    reports["join"] = measure(plain_step(model), output_dir, STEPS + rank, Join([model]))
    return reports


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return run_ranks(measure_all, 2, tmp_path_factory.mktemp("runs"))[0]


def assert_rank_1_is_late_in_backward(report):
    assert (report.findings[0].rule, report.findings[0].ranks, report.findings[0].phase) == (
        "straggler",
        [1],
        "backward",
    )
    victim, culprit = (rank.phases_ms for rank in report.ranks[:2])
    assert culprit["backward"] - victim["backward"] == pytest.approx(LATE_MS, abs=5)
    assert victim["wait"] - culprit["wait"] == pytest.approx(LATE_MS, abs=6)
    assert victim["comm"] == pytest.approx(culprit["comm"], abs=4) and victim["forward"] > 4


@pytest.mark.parametrize("name", [*TECHNIQUES, "profiler", "join"])
def test_timings_stay_right(reports, name):
    if name not in reports:
        pytest.skip("this torch has no FSDP2 on a CPU")
    assert_rank_1_is_late_in_backward(reports[name])
    assert reports[name].efficiency is not None
    assert not {"no-gradient-sync", "redundant-sync", "unsharded-data"} & {
        f.rule for f in reports[name].findings
    }


def test_a_hook_that_halves_the_gradients_is_seen_to(reports):
    assert (
        reports["communication hook"].gradient_bytes * 2 == reports["static graph"].gradient_bytes == 4 * 144
    )


def two_by_two(rank, output_dir):
    """Ranks 0 and 1 share a batch and meet in forward, as do 2 and 3; gradients go across."""
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]

    def run_first(layer, x):
        dist.all_reduce(torch.zeros(1), group=pairs[rank // 2])
        return layer(x)

    return measure(
        plain_step(ddp(Network(run_first), process_group=pairs[2 + rank % 2])), output_dir, seed=rank // 2
    )


def test_waits_are_followed_through_several_groups(tmp_path):
    report = run_ranks(two_by_two, 4, tmp_path)[0]
    assert_rank_1_is_late_in_backward(report)
    assert all(report.ranks[rank].phases_ms["wait"] > LATE_MS - 6 for rank in (0, 2, 3))
    assert report.samples_per_s == pytest.approx(2 * 4 * 1000 / report.step_ms, rel=0.05)
    assert "unsharded-data" not in [finding.rule for finding in report.findings]


def profiled(rank, job, output_dir):
    training = build(job, rank, output_dir)
    strategy = training.pl.strategies.DDPStrategy(static_graph=True)
    training.arguments |= {
        "profiler": "simple",
        "plugins": [],
        "precision": "bf16-mixed",
        "strategy": strategy,
    }
    trained = training.run()
    durations = training.trainer.profiler.recorded_durations
    assert (
        len(durations["[Strategy]DDPStrategy.backward"]) == len(durations["run_training_batch"]) == job.steps
    )
    return trained


def test_lightnings_own_profiler_and_mixed_precision(tmp_path):
    job = Job("lightning", steps=STEPS, delays=(Delay("backward", LATE_MS, ranks=(1,)),))
    assert_rank_1_is_late_in_backward(run_job(job, tmp_path, profiled).report)

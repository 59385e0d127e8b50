"""A small model in the parallel layouts of torch and DeepSpeed, on CPUs. Sleeps stand for the computing."""

import contextlib
import os
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import scaleguard

WIDTH, BLOCKS, BLOCK_MS, SLOW_MS, CULPRIT = 16, 2, 10, 20, 1
# With ten steps after warm-up, a warning needs a cost of 20%, and the slow rank of four costs about that.
STEPS, WARMUP_STEPS = 20, 4
_extra_ms = 0


@torch.library.custom_op("layouts::compute", mutates_args=())
def compute(x: torch.Tensor) -> torch.Tensor:
    """As an operator, it sleeps inside a compiled graph too."""
    time.sleep((BLOCK_MS + _extra_ms) / 1000)
    return x.clone()


compute.register_fake(torch.empty_like)
compute.register_autograd(lambda _, gradient: gradient)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(compute(x)).relu())


def network():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *(Block() for _ in range(BLOCKS)))


@dataclass
class Layout:
    model: nn.Module
    step: object
    replica: int  # Ranks with the same one get the same batches.


def plainly(model, replica=None, forward=None, clips=False):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)

    def step(batch):
        (forward or model)(batch).mean().backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return Layout(model, step, dist.get_rank() if replica is None else replica)


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def sharded(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for module in (*model[1:], model):
        fully_shard(module, mesh=mesh)
    return model


def split(model, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for block in model[1:]:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def ddp():
    model = network().append(nn.BatchNorm1d(WIDTH))
    return plainly(DistributedDataParallel(model, bucket_cap_mb=0.004))


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy, device = ModuleWrapPolicy({Block}), torch.device("cpu")
    return plainly(FullyShardedDataParallel(network(), auto_wrap_policy=policy, device_id=device))


def fsdp2():
    return plainly(sharded(network(), mesh_of(dp=dist.get_world_size())), clips=True)


def hsdp():
    return plainly(sharded(network(), mesh_of(replicate=2, shard=2)))


def tensor():
    return plainly(split(network(), mesh_of(tp=dist.get_world_size())), replica=0)


def data_and_tensor():
    mesh = mesh_of(dp=2, tp=2)
    return plainly(sharded(split(network(), mesh["tp"]), mesh["dp"]), mesh["dp"].get_local_rank())


def compiled_ddp():
    return plainly(torch.compile(DistributedDataParallel(network()), backend="aot_eager"))


def compiled_tensor(backend="aot_eager"):
    return plainly(torch.compile(split(network(), mesh_of(tp=dist.get_world_size())), backend=backend), 0)


def inductor():
    return compiled_tensor("inductor")


def pipeline():
    rank, block = dist.get_rank(), Block()
    optimizer = torch.optim.SGD(block.parameters(), 0.01)

    def step(batch):
        for part in batch.chunk(2):
            if rank == 0:
                dist.send(output := block(part), 1)
                dist.recv(gradient := torch.empty_like(part), 1)
                output.backward(gradient)
            else:
                dist.recv(given := torch.empty_like(part), 0)
                block(given.requires_grad_()).mean().backward()
                dist.send(given.grad, 0)
        optimizer.step()
        optimizer.zero_grad()

    return Layout(block, step, 0)


def deepspeed_on_cpus():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Only inference needs it compiled.
    return deepspeed


def zero(stage):
    model, deepspeed = network(), deepspeed_on_cpus()
    sharding = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": sharding}
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)[
        0
    ]

    def step(batch):
        engine.backward(engine(batch).mean())
        engine.step()

    return Layout(engine, step, dist.get_rank())


def zero_1():
    return zero(1)


def zero_2():
    return zero(2)


def zero_3():
    return zero(3)


@dataclass
class Trained:
    report: object
    weights: list
    graphs: list  # the code of those that were compiled
    profiled: int  # the collectives that torch's profiler saw after warm-up


def train(make, output_dir=None, slow=False):
    """Without `output_dir` it runs under torch's profiler, in place of ScaleGuard."""
    from torch._dynamo.output_graph import OutputGraph

    def noting_graph(output, graph, *args, **kwargs):
        graphs.append(graph.code)
        return compile_graph(output, graph, *args, **kwargs)

    global _extra_ms
    # Four ranks sleep for longer, or two cores would truly be too few for them.
    _extra_ms = 3 * BLOCK_MS * (dist.get_world_size() > 2) + SLOW_MS * (slow and dist.get_rank() == CULPRIT)
    torch._dynamo.reset()
    torch.manual_seed(0)
    layout, graphs, compile_graph = make(), [], OutputGraph.call_user_compiler
    OutputGraph.call_user_compiler = noting_graph
    batches = torch.rand(STEPS, 4, WIDTH, generator=torch.Generator().manual_seed(layout.replica))
    profiler, options = torch.profiler.profile(), {"sinks": [], "warmup_steps": WARMUP_STEPS}
    guard = scaleguard.watch(layout.model, output_dir=output_dir, **options) if output_dir else None
    with guard or contextlib.nullcontext():
        for at, batch in enumerate(guard.steps(batches) if guard else batches):
            if at == WARMUP_STEPS and not guard:
                profiler.start()
            layout.step(batch)
    OutputGraph.call_user_compiler, profiled = compile_graph, 0
    if not guard:
        profiler.stop()
        profiled = sum(event.name.startswith("c10d::") for event in profiler.events())
    shards = (
        getattr(one, "ds_tensor", getattr(one, "_local_tensor", one)) for one in layout.model.parameters()
    )
    return Trained(guard and guard.report, [shard.tolist() for shard in shards], graphs, profiled)


def three_ways(rank, make, output_dir):
    """Without ScaleGuard, with it, and with it and a slow rank."""
    return train(make), train(make, output_dir / "healthy"), train(make, output_dir / "slow", slow=True)


def blamed(report):
    """The serious findings, without those about slow collectives, which may well be true on gloo."""
    serious = (f for f in report.findings if f.severity != "info")
    return [(finding.rule, finding.ranks) for finding in serious if finding.ranks or not finding.phase]


def check(by_rank):
    for without, healthy, _ in by_rank:
        assert healthy.weights == without.weights and healthy.graphs == without.graphs
    without, healthy, slow = by_rank[0]
    counted = sum(group.calls for group in healthy.report.groups if 0 in group.ranks)
    assert counted * (STEPS - WARMUP_STEPS) == without.profiled > 0
    assert not blamed(healthy.report) and not healthy.report.unmeasured.keys() & {"comm", "wait"}
    rule = "unbalanced-stages" if slow.report.mesh.stages else "straggler"
    assert blamed(slow.report) == [(rule, [CULPRIT])]
    return healthy.report, slow.report

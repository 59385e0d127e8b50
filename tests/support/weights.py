"""Real jobs whose weights drift apart or never change, and sound ones that look like them.

Each function prepares a job, and returns its model and its step.
"""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.lr_scheduler import LambdaLR

import scaleguard

STEPS = 48


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


def sgd(model, rate=0.05):
    return torch.optim.SGD(model.parameters(), rate)


def stepping(model, optimizer=None, forward=None, before=None, between=None, after=None):
    """The model and its step. Hooks get the step's number, from 1. False from `between` skips the update."""
    optimizer = optimizer or sgd(model)

    def step(number, x):
        with (before and before(number)) or contextlib.nullcontext():
            optimizer.zero_grad()
            ((forward or model)(x).float() - x[:, :4]).square().mean().backward()
        if not between or between(number) is not False:
            optimizer.step()
        if after:
            after(number)

    return model, step


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()


# The ranks' weights drift apart.


def unfrozen_with_a_view_alive(rank):
    net = network()
    net[0].requires_grad_(False)
    net.views = [net[0].weight.view(-1) for _ in range(3)]

    def unfreeze(number):
        net[0].requires_grad_(number > 10)

    return stepping(DDP(net), before=unfreeze)


def replaced_layer(rank):
    model = DDP(network(), find_unused_parameters=True)
    model.module[2] = nn.Linear(8, 4)
    return stepping(model)


def uncalled_wrapper(rank):
    body, head = DDP(network()), DDP(nn.Linear(4, 4))
    return stepping(body, sgd(nn.ModuleList([body, head])), lambda x: head.module(body(x)))


def uncalled_wrapper_beside_a_metric(rank):
    model, step = uncalled_wrapper(rank)
    return model, lambda number, x: (step(number, x), number % 5 or dist.all_reduce(torch.ones(100)))


def reloaded_once(rank):
    model = DDP(network())
    state = copy.deepcopy(model.state_dict())
    return stepping(
        model, sgd(model, 0.05 * (1 + rank)), after=lambda at: at == 8 and model.load_state_dict(state)
    )


def not_a_number_on_one_rank(rank):
    """The NaN is kept out of the loss, or else the gradients would carry it to the other rank."""
    model = DDP(network())
    return stepping(
        model,
        forward=lambda x: model(x).nan_to_num(),
        after=lambda at: (rank, at) == (1, 10) and model.module[2].bias.data[0].fill_(torch.nan),
    )


def rates_differ(rank):
    return stepping(model := DDP(network()), sgd(model, 0.05 * (1 + rank)))


def one_rank_skips_an_update(rank):
    return stepping(DDP(network()), between=lambda number: (rank, number) != (1, 7))


def loaded_on_one_rank(rank):
    model = DDP(network())
    model.module.load_state_dict(network(seed=rank == 0).state_dict())
    return stepping(model)


def stops_reducing(rank):
    model = DDP(network())
    return stepping(model, before=lambda number: model.no_sync() if number > 12 else None)


def one_gradient_forgotten(rank):
    net = network()
    return stepping(net, between=lambda _: average([p.grad for p in list(net.parameters())[:-1]]))


def one_tensor_averaged_and_another_forgotten(rank):
    net = network()
    return stepping(
        net,
        between=lambda _: average([net[0].weight.grad, net[0].bias.grad]),
        after=lambda number: number % 7 or average([net[2].weight.data]),
    )


def noise_after_the_reduction(rank):
    model = DDP(network())
    return stepping(model, between=lambda _: model.module[0].weight.grad.add_(torch.randn(8, 8)))


def a_replica_of_shards_is_changed(rank):
    net = fully_shard(network(), mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicas", "shards")))
    return stepping(net, after=lambda number: net[0].weight.to_local().data.mul_(1 + rank * (number == 5)))


# Some or all of the weights stop changing.


def optimizer_made_before_sharding(rank):
    optimizer = sgd(net := network())
    return stepping(fully_shard(net, mesh=init_device_mesh("cpu", (2,))), optimizer)


def optimizer_of_the_original(rank):
    return stepping(DDP(copy.deepcopy(net := network())), sgd(net))


def optimizer_of_the_original_and_a_temperature(rank):
    model, scale = DDP(copy.deepcopy(net := network())), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*net.parameters(), scale], 0.05)
    return stepping(model, optimizer, lambda x: model(x) * scale, between=lambda _: average([scale.grad]))


def second_optimizer_without_gradients(rank):
    model = DDP(network())
    second = sgd(model.module[0])
    return stepping(model, sgd(model.module[2]), after=lambda _: (second.zero_grad(), second.step()))


def head_replaced_after_the_optimizer(rank):
    optimizer = sgd(net := network())
    net[2] = nn.Linear(8, 4)
    return stepping(DDP(net), optimizer)


def gradients_dropped(rank):
    return stepping(model := DDP(network()), between=lambda _: model.zero_grad())


def gradients_zeroed(rank):
    return stepping(model := DDP(network()), between=lambda _: model.zero_grad(set_to_none=False))


def rounded_away(rank):
    model = DDP(network().bfloat16())
    return stepping(model, sgd(model, 1e-9), lambda x: model(x.bfloat16()))


def schedule_ends_early(rank):
    schedule = LambdaLR(optimizer := sgd(model := DDP(network())), lambda done: max(1 - done / 10, 0))
    return stepping(model, optimizer, after=lambda _: schedule.step())


def master_copies(rank, copies_back=False):
    model = DDP(network())
    masters = [p.detach().double().requires_grad_() for p in model.parameters()]

    def take_gradients(_):
        for master, p in zip(masters, model.parameters(), strict=True):
            master.grad, p.grad = p.grad.double(), None

    def give_values(_):
        for master, p in zip(masters, model.parameters(), strict=True) if copies_back else ():
            p.data.copy_(master.data)

    return stepping(model, torch.optim.SGD(masters, 0.05), between=take_gradients, after=give_values)


# These are sound.


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(_, tokens):
        dist.all_to_all_single(received := torch.empty_like(tokens), tokens.contiguous())
        return received

    backward = forward


def routed_experts(rank):
    model, expert = DDP(network()), nn.Linear(4, 4)
    optimizer = sgd(nn.ModuleList([model, expert]))
    return stepping(model, optimizer, lambda x: _Exchange.apply(expert(_Exchange.apply(model(x)))))


def ignored_experts(rank):
    DDP._set_params_and_buffers_to_ignore_for_model(net := network(rank), ["2.weight", "2.bias"])
    return stepping(DDP(net))


def torchs_local_sgd(rank):
    model, alone = DDP(network()), dist.new_subgroups(1)[0]
    state = post_localSGD_hook.PostLocalSGDState(None, alone, start_localSGD_iter=4)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    return stepping(model, PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(100, warmup_steps=4)))


def own_local_sgd(rank, first=0):
    model = DDP(network())

    def now_and_then(number):
        average([p.data for p in model.parameters()] if number % 19 == 0 else [])

    return stepping(
        model, before=lambda number: model.no_sync() if number > first else None, after=now_and_then
    )


def own_local_sgd_after_a_warm_up(rank):
    return own_local_sgd(rank, first=5)


def local_sgd_of_many_layers_by_gathering(rank):
    torch.manual_seed(0)
    model = DDP(nn.Sequential(*(nn.LayerNorm(8) for _ in range(50)), nn.Linear(8, 4)))

    def now_and_then(number):
        if number % 13 == 0:
            own = nn.utils.parameters_to_vector(model.parameters()).detach()
            dist.all_gather(everyones := [own.clone(), own.clone()], own)
            nn.utils.vector_to_parameters(sum(everyones) / 2, model.parameters())

    return stepping(model, before=lambda number: model.no_sync() if number > 2 else None, after=now_and_then)


def a_probe_and_an_unused_head(rank):
    model = DDP(network())
    return stepping(model, sgd(nn.ModuleList([model.module[2], nn.Linear(4, 1, bias=False)])))


def frozen_layers(rank):
    teacher, net = network(rank).requires_grad_(False), network()
    net[0].requires_grad_(False)
    model = DDP(net)
    return stepping(nn.ModuleList([teacher, model]), forward=lambda x: model(x) + teacher(x))


def frozen_by_leaving_out(rank):
    return stepping(model := DDP(network()), sgd(model.module[2]))


def an_average_on_one_rank(rank):
    model, mean = DDP(network()), network()

    def follow(_):
        for own, p in zip(mean.parameters(), model.parameters(), strict=True) if rank == 0 else ():
            own.data.lerp_(p.data, 0.1)

    return stepping(nn.ModuleList([model, mean]), sgd(model), model, after=follow)


def fsdp2(rank):
    net, mesh = network(), init_device_mesh("cpu", (2,))
    return stepping([fully_shard(part, mesh=mesh) for part in (net[0], net)][-1])


def fsdp1(rank, **options):
    return stepping(FullyShardedDataParallel(network(), device_id=torch.device("cpu"), **options))


def fsdp1_with_the_original_parameters(rank):
    return fsdp1(rank, use_orig_params=True)


def sharded_optimizer(rank):
    model = DDP(network())
    return stepping(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.05))


def loss_scaler(rank, fused=False):
    """The scale is so large that the first 30 updates are skipped."""
    model, scaler = DDP(network()), torch.amp.GradScaler("cpu", init_scale=2.0**46)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)

    def step(_, x):
        optimizer.zero_grad()
        scaler.scale(model(x).half().float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    return model, step


def fused_loss_scaler(rank):
    return loss_scaler(rank, fused=True)


def slow_warm_up(rank):
    model = DDP(network().bfloat16())
    schedule = LambdaLR(optimizer := sgd(model), lambda done: done * 1e-9)
    return stepping(model, optimizer, lambda x: model(x.bfloat16()), after=lambda _: schedule.step())


def master_copies_copied_back(rank):
    return master_copies(rank, copies_back=True)


def rows_that_are_not_read(rank):
    torch.manual_seed(0)
    model = DDP(nn.Sequential(nn.Embedding(1000, 4), nn.Linear(4, 4)))
    return stepping(model, sgd(model.module[0]), lambda x: model(torch.full((len(x),), 1)))


def rounding_differs(rank):
    model = DDP(network())
    return stepping(model, after=lambda _: model.module[0].weight.data.mul_(1 + rank * 1.2e-7))


def accumulation_of_different_lengths(rank):
    """Each update takes two steps on rank 0 and three on rank 1, for the first ten of them."""
    model = DDP(network())
    optimizer = sgd(model)

    def step(number, x):
        if number <= 10 * (2 + rank):
            with model.no_sync() if number % (2 + rank) else contextlib.nullcontext():
                model(x).square().mean().backward()
            if number % (2 + rank) == 0:
                optimizer.step()
                optimizer.zero_grad()

    return model, step


def compressed_gradients(rank):
    model = DDP(network())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return stepping(model)


def train_each(rank, jobs, folder):
    """The reports, by the job's name."""
    results = {}
    for job in jobs:
        model, step = job(rank)
        torch.manual_seed(rank)
        options = {"output_dir": folder / job.__name__, "sinks": [], "summary": False}
        with scaleguard.watch(model, **options) as guard:
            for number, x in enumerate(guard.steps(list(torch.randn(STEPS, 4, 8))), 1):
                step(number, x)
        results[job.__name__] = guard.report
    return results

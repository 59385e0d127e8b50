"""What a rank's models are, where they live, and how they are spread over the ranks."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...records.facts import DataParallelUse, Device, Model
from ..core.passive import (
    attribute,
    bytes_in,
    class_name,
    class_names,
    is_a,
    named_modules,
    tensors_of,
    unobserved,
)
from ..gpu.properties import uuid_of

# By class name, so that none of these libraries is imported.
WRAPPERS = {"FSDPModule": "fsdp2", "FullyShardedDataParallel": "fsdp1", "DeepSpeedEngine": "deepspeed"}
# DDP and torch.compile keep the module that they wrap under one of these names.
_WRAPPED = {"module", "_orig_mod"}
FIRST_BUCKET_BYTES, BUCKET_BYTES = 2**20, 25 * 2**20  # DDP's defaults


def parameters_of(models: Iterable[nn.Module]) -> list[Any]:
    return list({id(p): p for model in models for p in tensors_of(model)}.values())


def gradient_bytes(parameters: Iterable[Any]) -> int:
    with unobserved():
        return bytes_in([parameter for parameter in parameters if parameter.requires_grad])


def main_device(models: Sequence[nn.Module], tensors: Sequence[Any] = ()) -> torch.device:
    """The device on which `models` compute, or `tensors` if the models are not known.

    The current CUDA device is no guide, since a program may move its model with `.to(rank)` alone.
    """
    parameters = [*parameters_of(models), *tensors]
    with unobserved():
        devices: Iterable[torch.device] = (parameter.device for parameter in parameters)
        if device := next((one for one in devices if one.type not in ("cpu", "meta")), None):
            return device
        # With CPU offload, FSDP2 keeps the weights on the CPU and computes on the device of their mesh.
        if any(class_name(one) == "DTensor" and one.device_mesh.device_type == "cuda" for one in parameters):
            return torch.device("cuda", torch.cuda.current_device())
        # FSDP1 and DeepSpeed can offload their weights too.
        modules = (module for model in models for _, module in named_modules(model))
        is_offloaded = any(WRAPPERS.keys() & set(class_names(module)) for module in modules)
        return _fullest_gpu() if is_offloaded or not parameters else torch.device("cpu")


def _fullest_gpu() -> torch.device:
    """The GPU that holds most of this process's tensors, or the CPU. Asking creates no CUDA context."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    allocated, index = max(((torch.cuda.memory_allocated(at), at) for at in range(count)), default=(0, 0))
    return torch.device("cuda", index) if allocated else torch.device("cpu")


def describe_device(device: torch.device) -> Device:
    # Counting goes through NVML, and so creates no CUDA context in a job that has none.
    visible = torch.cuda.device_count()
    if device.type != "cuda":
        return Device(kind=device.type, index=device.index, visible_gpus=visible)
    index = torch.cuda.current_device() if device.index is None else device.index
    name = torch.cuda.get_device_properties(index).name
    return Device(kind="cuda", index=index, name=name, uuid=uuid_of(index), visible_gpus=visible)


def describe_model(models: Sequence[nn.Module], device: torch.device) -> Model:
    modules = {id(m): (path, m) for model in models for path, m in named_modules(model)}.values()
    parameters = parameters_of(models)
    spread = [(path, m) for path, m in modules if is_a(m, nn.DataParallel)]
    with unobserved():
        gpus = {p.device.index for p in parameters if p.device.type == "cuda"}
        whole = _whole_parameters([m for _, m in modules], parameters)
        count, size = sum(n for _, n in whole), sum(n * p.element_size() for p, n in whole)
        trained_size = sum(n * p.element_size() for p, n in whole if p.requires_grad)
    experts = {id(p) for _, m in modules for p in _left_out_of_ddp(m)}
    gpus.update(index for _, m in spread for index in m.device_ids)
    parallelism, data_group = _parallelism([m for _, m in modules], parameters)
    return Model(
        name="+".join(dict.fromkeys(model_name(model) for model in models)),
        parameters=count,
        # DeepSpeed and Megatron mark their parameters with these attributes.
        expert_parameters=sum(n for p, n in whole if id(p) in experts or attribute(p, "allreduce") is False),
        tensor_parameters=sum(n for p, n in whole if attribute(p, "tensor_model_parallel") is True),
        has_dtensors=any(class_name(p) == "DTensor" for p in parameters),
        bytes=size + bytes_in([one for model in models for one in tensors_of(model, "_buffers")]),
        gradient_bytes=trained_size,
        gpus=len(gpus) or int(device.type == "cuda"),
        parallelism="xla" if device.type == "xla" else parallelism,
        data_group=data_group,
        find_unused_parameters=any(
            is_a(m, DistributedDataParallel) and m.find_unused_parameters and not m.static_graph
            for _, m in modules
        ),
        has_comm_hook=any(
            is_a(m, DistributedDataParallel) and attribute(m, "_comm_hooks") for _, m in modules
        ),
        data_parallel=tuple(DataParallelUse(path=path, devices=len(m.device_ids)) for path, m in spread),
    )


def _whole_parameters(modules: list[Any], parameters: list[Any]) -> list[tuple[Any, int]]:
    """The parameters, each with its number of elements before FSDP1 or ZeRO sharded it."""
    flat = [one for m in modules if (one := attribute(attribute(m, "_handle"), "flat_param")) is not None]
    if flat:
        return [(one, sum(attribute(one, "_numels"))) for one in {id(one): one for one in flat}.values()]
    return [(one, attribute(one, "ds_numel") or one.numel() * (not one.is_sparse)) for one in parameters]


def _left_out_of_ddp(module: Any) -> list[Any]:
    if not is_a(module, DistributedDataParallel) or not (names := attribute(module, "parameters_to_ignore")):
        return []
    return [
        parameter
        for path, inner in named_modules(attribute(module, "_modules")["module"])
        for name, parameter in attribute(inner, "_parameters").items()
        if f"{path}.{name}".lstrip(".") in names
    ]


def default_buckets(models: Iterable[nn.Module]) -> tuple[int, ...]:
    """The bytes in each bucket that DDP would make, which a forecast from one process needs."""
    buckets = [0]
    for parameter in reversed(parameters_of(models)):
        if buckets[-1] >= (BUCKET_BYTES if len(buckets) > 1 else FIRST_BUCKET_BYTES):
            buckets.append(0)
        buckets[-1] += gradient_bytes([parameter])
    return tuple(filter(None, buckets))


def model_name(model: nn.Module) -> str:
    """The name of the user's class, under whatever wraps it."""
    while len(inner := dict(attribute(model, "_modules").items())) == 1 and inner.keys() & _WRAPPED:
        [model] = inner.values()
    return class_name(model).removeprefix("FSDP")


def _parallelism(modules: list[Any], parameters: list[Any]) -> tuple[str, tuple[int, int] | None]:
    for module in modules:
        if is_a(module, DistributedDataParallel):
            ranks = dist.get_process_group_ranks(module.process_group)
            return "ddp", (min(ranks), len(ranks))
        if kind := next(filter(None, map(WRAPPERS.get, class_names(module))), None):
            if kind == "deepspeed" and is_a(
                group := attribute(module, "data_parallel_group"), dist.ProcessGroup
            ):
                return kind, (min(dist.get_process_group_ranks(group)), group.size())
            return kind, _sharding_group(module) if kind == "fsdp2" else None
    for parameter in parameters:
        if class_name(parameter) == "DTensor":
            mesh = parameter.device_mesh
            place = mesh.mesh.flatten().tolist().index(dist.get_rank())
            return "tensor", (place, dist.get_world_size() // mesh.size())
    return "none", None


def _sharding_group(root: Any) -> tuple[int, int] | None:
    for _, module in named_modules(root):
        state = module._get_fsdp_state() if "FSDPModule" in class_names(module) else None
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        if (info := getattr(groups[0], "mesh_info", None)) is not None:
            return int(info.mesh.mesh.min()), info.mesh.size()
    return None

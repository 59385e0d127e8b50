"""The settings that several rules advise, as each trainer's user writes them."""

from ..analyse.run import Run
from .rule import for_trainer


def can_accumulate(run: Run) -> bool:
    """Whether the job can turn on gradient accumulation. Lightning refuses it under manual optimization."""
    return not run.facts().batching.manual_optimization


def accumulation(run: Run, steps: int | str) -> str:
    return for_trainer(
        run,
        "with model.no_sync() around all but the last",
        lightning=f"Trainer(accumulate_grad_batches={steps})",
        transformers=f"TrainingArguments(gradient_accumulation_steps={steps})",
        accelerate=f"Accelerator(gradient_accumulation_steps={steps})",
        fabric="with fabric.no_backward_sync(model) around all but the last",
    )


def launch(run: Run, processes: int) -> str:
    """How to have one process for each of a host's GPUs, with DistributedDataParallel between them."""
    torchrun = f"torchrun --nproc_per_node={processes}"
    return for_trainer(
        run,
        f"{torchrun}, with the model in DistributedDataParallel",
        lightning=f"Trainer(devices={processes}, strategy='ddp')",
        ignite=f"{torchrun}, with idist.Parallel(backend='nccl')",
        transformers=torchrun,
        accelerate=f"accelerate launch --multi_gpu --num_processes={processes}",
        fabric=f"Fabric(devices={processes}, strategy='ddp')",
    )


def ddp_option(run: Run, name: str, value: object = False) -> str:
    """How to pass an option to DistributedDataParallel."""
    return for_trainer(
        run,
        f"DistributedDataParallel(model, {name}={value})",
        lightning=f"Trainer(strategy=DDPStrategy({name}={value}))",
        ignite=f"idist.auto_model(model, {name}={value})",
        transformers=f"TrainingArguments(ddp_{name}={value})",
        accelerate=f"Accelerator(kwargs_handlers=[DistributedDataParallelKwargs({name}={value})])",
        fabric=f"Fabric(strategy=DDPStrategy({name}={value}))",
    )


def loader_option(run: Run, name: str, value: object) -> str:
    return for_trainer(
        run,
        f"{name}={value} on the DataLoader",
        transformers=f"dataloader_{name}={value} in TrainingArguments",
    )


def groups_by_length(run: Run) -> bool:
    """Whether the job batches by length: a setting says so, or batches vary but have little padding."""
    padding, sizes = run.work.padding, run.rounds.input_size / run.rounds.steps[:, None]
    if run.facts().groups_by_length:
        return True
    # A batch of random lengths lacks a large part of what its longest sequence has.
    return padding is not None and len(sizes) > 0 and padding < sizes.std() / max(sizes.mean(), 1e-9) / 2


def length_grouping(run: Run) -> str:
    if run.facts().versions.get("transformers", "").startswith("4."):
        return "TrainingArguments(group_by_length=True)"
    return 'TrainingArguments(train_sampling_strategy="group_by_length")'


def anomaly_detection_off(run: Run) -> str:
    plain = "torch.autograd.set_detect_anomaly(False)"
    return for_trainer(run, plain, lightning=f"Trainer(detect_anomaly=False), or {plain}")


def batching_by_length(run: Run) -> str:
    """The ways to have batches with less padding and of equal work that this job does not use yet."""
    if groups_by_length(run):
        return "batch by token count, or pack sequences."
    return "batch by length or token count, or pack sequences." + for_trainer(
        run,
        "",
        lightning=" Lightning reshuffles unless the Trainer has use_distributed_sampler=False.",
        transformers=f" {length_grouping(run)} batches by length.",
        fabric=" Fabric reshuffles unless setup_dataloaders has use_distributed_sampler=False.",
    )


def skipping_reductions(run: Run) -> str:
    which = "on micro-batches that don't step"
    if run.facts().model.parallelism == "fsdp2":
        return f"Call model.set_requires_gradient_sync(False) {which}."
    plain = f"Run forward and backward under model.no_sync() {which}."
    return for_trainer(
        run,
        plain,
        lightning=f"Run forward and backward under optimizer.toggled_model(sync_grad=False) {which}."
        if run.facts().batching.manual_optimization
        else "Accumulate with Trainer(accumulate_grad_batches=...) alone, which skips those reductions.",
        ignite=f"{plain} Ignite's gradient_accumulation_steps does not.",
        transformers="Accumulate with TrainingArguments(gradient_accumulation_steps=...) alone, and leave "
        "sync_each_batch off in its accelerator_config.",
        accelerate=f"Run forward and backward under accelerator.no_sync(model) {which}, as "
        "accelerator.accumulate(model) does.",
        fabric=f"Run forward and backward under fabric.no_backward_sync(model) {which}.",
    )

"""The GPU waits for its host."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...analyse.device_use import device_use, hidden_host_ms, main_host_phase
from ...analyse.run import Run
from ...records import wording
from ...records.phases import CALLBACKS, COMPUTE, DATA, OPTIMIZER, OTHER, PHASES, TO_DEVICE
from ...records.report import Bound
from ...records.steps import Array
from ..evidence import main_ranks, run_less_often, slowest_span
from ..rule import (
    FLOOR_MS,
    HICCUPS_IN_ONE_PLACE,
    Cause,
    Rule,
    Stage,
    costs,
    culprits,
    for_trainer,
    timed,
    where,
)

# A host that waits for its device this share of a step gives up a backlog that would have hidden its work.
SYNCHRONISING = 0.1
NO_SYNCHRONISING = (
    "Keep values on the device: call .item(), .cpu() or print on a tensor only every so many steps. "
    "torch.cuda.set_sync_debug_mode('warn') shows each place."
)
LAUNCHES = (
    "Give each kernel more to do ({batch}), launch fewer ({compiled}, CUDA graphs), and remove "
    ".item() and .cpu() from the step."
)
FIXES = {
    DATA: "Prepare batches ahead in loader workers ({workers}), and collate them into few tensors.",
    TO_DEVICE: "Move few, pinned tensors ({pinned}), made in the loader.",
    OPTIMIZER: "Use a fused optimizer ({fused}), and do not synchronise in its step.",
    CALLBACKS: run_less_often("it"),
    OTHER: "Shorten the Python between the model's calls, and remove .item() and .cpu() from it.",
}
# By the names above: how each setting is spelled in plain torch, and in Hugging Face's TrainingArguments.
SETTINGS = {
    "workers": ("num_workers", "dataloader_num_workers"),
    "pinned": ("pin_memory=True, non_blocking=True", "dataloader_pin_memory=True"),
    "fused": ("fused=True", "optim='adamw_torch_fused'"),
    "batch": ("a larger batch", "per_device_train_batch_size"),
    "compiled": ("torch.compile", "torch_compile=True"),
}


class HostBound(Rule):
    name = "host-bound"
    stage = Stage.REMAINDER
    detects = (
        "A GPU stands idle within the step, because Python launches work more slowly than the device does "
        "it, or because a synchronisation empties the device's queue. The cost is that idle time, by NVML. "
        "Without NVML it is an upper bound."
    )
    matters = "A faster GPU gains nothing, and every rank is as slow as its Python."
    fix = "Use larger batches, `torch.compile` or CUDA graphs, a fused optimizer, and fewer `.item()` calls."
    false_alarms = "A model that computes on the CPU on purpose, or that is spread over several GPUs."
    unseen_on_hardware = "All of it, apart from the replay of two timelines from real GPUs."

    def check(self, run: Run) -> Iterator[Cause]:
        if not timed(run) or run.facts().model.gpus > 1 or not (use := device_use(run)):
            return
        rounds = run.rounds
        # Earlier causes have taken their part of the idle time already.
        means = np.maximum(rounds.per_step(rounds.phases), 1e-9)
        idle_ms = np.clip(means - (run.phases_ms - use.idle_ms), 0, use.idle_ms)
        removed = rounds.phases * (idle_ms / means).astype(np.float32)
        cost = rounds.price(removed.sum(axis=2))
        if cost * rounds.step_ms < FLOOR_MS:
            return
        ranks = main_ranks(idle_ms.sum(axis=1))
        idle = idle_ms[ranks].mean(axis=0)
        phase, why, fix, evidence = _reason(run, ranks, idle)
        # NVML also counts NCCL's kernels that run beside an idle compute stream.
        bound: Bound | None = "at least" if run.facts().backend == "nccl" else None
        bound = bound if use.measured else "at most"
        unsure = phase in COMPUTE and not use.surely_idle[ranks].all()
        state = f"is idle {'up to ' * (not use.measured)}{wording.milliseconds(float(idle.sum()))} a step"
        if not np.isnan(busy := float(use.busy[ranks].mean())):
            state = (
                f"is busy {'at most ' * (bound == 'at least')}{wording.percent(busy)} of the time. It {state}"
            )
        yield Cause(
            ranks=culprits(run, ranks),
            phase=PHASES[phase],
            cost=cost,
            bound=bound,
            sustained=0 if unsure else rounds.price(removed.sum(axis=2), HICCUPS_IN_ONE_PLACE),
            doubt="the GPU may be waiting for Python, which cannot be told without NVML" if unsure else None,
            message=f"The GPU{where(run, ranks)} {state}, {why}. {costs(run, cost, bound)}",
            evidence={
                "idle_ms": idle.sum(),
                "idle_in": PHASES[int(idle.argmax())],
                "device_busy": busy,
                **evidence,
            },
            fix=fix.format(
                **{name: for_trainer(run, a, transformers=b) for name, (a, b) in SETTINGS.items()}
            ),
            removed=removed,
        )


def _reason(run: Run, ranks: list[int], idle: Array) -> tuple[int, str, str, dict[str, Any]]:
    """The phase to blame, the rest of the sentence, the fix and the evidence."""
    phase, synced = int(idle.argmax()), run.column("synced_phases")
    hidden = hidden_host_ms(run)[ranks].mean(axis=0)
    stall = main_host_phase(hidden)
    if hidden[stall] >= idle.sum():
        spent = wording.milliseconds(hidden[stall])
        span = slowest_span(run, ranks) if stall == CALLBACKS else None
        place = f"{PHASES[stall]}, mostly in {span[0]}" if span else PHASES[stall]
        why = f"because its queue runs dry once the host has spent {spent} in {place}"
        return stall, why, FIXES[stall], {"cause": "stall", **({"callback": span[0]} if span else {})}
    waits = np.zeros(len(PHASES)) if synced is None else synced[ranks].mean(axis=0)
    if waits.sum() >= SYNCHRONISING * run.rounds.step_ms:
        place = PHASES[int(waits.argmax())]
        why = f"mostly in {PHASES[phase]}, because a synchronisation in {place} empties its queue"
        return phase, why, NO_SYNCHRONISING, {"cause": "synchronisation", "synchronises_in": place}
    return (
        phase,
        f"mostly in {PHASES[phase]}, where it waits for Python",
        FIXES.get(phase, LAUNCHES),
        {"cause": "python"},
    )

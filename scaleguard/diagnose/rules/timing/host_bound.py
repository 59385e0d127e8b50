"""Reports a GPU that is idle because it waits for its host."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ....analyse.device_use import IN_STEP, DeviceUse, device_use, hidden_host_ms, main_host_phase
from ....analyse.run import Run
from ....records import wording
from ....records.phases import CALLBACKS, COMPUTE, DATA, OPTIMIZER, OTHER, PHASES, TO_DEVICE
from ....records.report import Bound
from ....records.steps import Array
from ...code import functions_in
from ...evidence import run_less_often, slowest_span
from ...model.claims import Claim, Label, Loss, by_stretch
from ...rule import Rule, Stage, culprits, for_trainer, where

# A host that waits for its GPU for this share of a step empties the queue that would have hidden its work.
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
    stage = Stage.PHASE
    detects = (
        "A GPU stands idle within the step, because Python launches work more slowly than the device does "
        "it, or because a synchronisation empties the device's queue. The cost is that idle time, by NVML. "
        "Without NVML it is an upper bound."
    )
    matters = "A faster GPU gains nothing, and every rank is as slow as its Python."
    fix = "Use larger batches, `torch.compile` or CUDA graphs, a fused optimizer, and fewer `.item()` calls."
    false_alarms = "A model that computes on the CPU on purpose, or that is spread over several GPUs."
    unseen_on_hardware = "All of it, apart from the replay of two timelines from real GPUs."

    def check(self, run: Run) -> Iterator[Claim]:
        return by_stretch(run, _claim) if run.facts().model.gpus <= 1 and device_use(run) else iter(())


def _claim(run: Run) -> Claim | None:
    if not (use := device_use(run)):
        return None
    # Earlier claims have taken their part of the idle time already.
    means = np.maximum(run.rounds.means, 1e-9)
    idle_ms = np.clip(means - (run.phases_ms - use.idle_ms), 0, use.idle_ms)
    ms = {phase: run.rounds.phases[..., phase] * (idle_ms / means)[:, phase] for phase in IN_STEP}
    return Claim(ms, partial(_label, run, use))


def _label(run: Run, use: DeviceUse, loss: Loss) -> Label:
    ranks = loss.ranks
    idle = loss.means[ranks].mean(axis=0)
    phase, why, fix, evidence = _reason(run, ranks, idle)
    # NVML also counts NCCL's kernels that run beside an idle compute stream.
    bound: Bound | None = "at least" if run.facts().backend == "nccl" else None
    bound = bound if use.measured else "at most"
    unsure = phase in COMPUTE and not use.surely_idle[ranks].all()
    state = f"is idle {'up to ' * (not use.measured)}{wording.milliseconds(float(idle.sum()))} a step"
    if not np.isnan(busy := float(use.busy[ranks].mean())):
        state = f"is busy {'at most ' * (bound == 'at least')}{wording.percent(busy)} of the time. It {state}"
    functions = functions_in(loss, ranks, phase)
    return Label(
        ranks=culprits(run, ranks),
        phase=PHASES[phase],
        bound=bound,
        message=f"The GPU{where(run, ranks)} {state}, {why}.",
        details=[functions.sentence],
        code=functions.code,
        chance_ms=loss.step_ms * unsure,
        doubt="the GPU may be waiting for Python, which cannot be told without NVML" if unsure else None,
        evidence={
            "idle_ms": idle.sum(),
            "idle_in": PHASES[int(idle.argmax())],
            "device_busy": busy,
            **evidence,
        },
        fix=functions.fix(
            fix.format(**{name: for_trainer(run, a, transformers=b) for name, (a, b) in SETTINGS.items()})
        ),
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

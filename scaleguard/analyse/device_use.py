"""How busy each GPU is, and in which phases it stands idle.

The CUDA events show where a device had caught up with its host, but not how much it did between them: a job
that launches tiny kernels looks like one that synchronises after large ones. NVML's utilisation tells them
apart. It counts a wait in NCCL as work, so that is taken off again.
"""

from dataclasses import dataclass

import numpy as np

from ..records.phases import BACKWARD, CALLBACKS, COMM, COMPUTE, DATA, OTHER, TO_DEVICE, WAIT
from ..records.steps import Array
from .run import Run

# NVML averages over up to a second, so fewer readings than this may still show the warm-up.
MIN_SAMPLES = 3
# Without NVML, the busy share is given only if the CUDA events leave less than this share of a step unclear.
MAX_DOUBT = 0.05
# A host's own time explains an idle device if it is this share of the idle time.
MOST_OF_THE_LOSS = 0.8
# These are the phases of the step itself. An idle device in any other has a rule of its own.
IN_STEP = [TO_DEVICE, *COMPUTE, OTHER]


@dataclass(frozen=True)
class DeviceUse:
    idle_ms: Array  # [rank, phase]: means per step, in the phases of IN_STEP
    busy: Array  # by rank: the share of time in which it computes, or NaN where that is not known
    measured: bool  # Without NVML's readings, `idle_ms` is an upper bound.
    # By rank: whether the device is surely idle in the computing phases. Without NVML, a synchronisation at
    # the end of forward looks like that too, but backward seldom holds one.
    surely_idle: Array
    idle_share: Array  # by rank: of the whole step, as far as that is sure


def device_use(run: Run) -> DeviceUse | None:
    """How busy each rank's GPU is, or None if the run was not timed on a GPU."""
    starved, exposed = run.column("starved_phases"), run.column("exposed_phases")
    if starved is None or exposed is None or not run.recorded.any():
        return None
    phases, step_ms = run.phases_ms, np.maximum(run.phases_ms.sum(axis=1), 1e-9)
    in_step, computing = (np.isin(np.arange(phases.shape[1]), part) for part in (IN_STEP, COMPUTE))
    # The device may also have idled early in a phase, although it had queued work again by the end.
    at_most = np.where(computing, np.clip(exposed, starved, phases), starved)
    sync_ms = phases[:, [COMM, WAIT]].sum(axis=1)
    readings = [run.counters(rank).gpu for rank in range(run.world_size)]
    used = np.array([gpu.utilisation if gpu and gpu.samples >= MIN_SAMPLES else np.nan for gpu in readings])
    if np.isnan(used[run.recorded]).any():
        busy = 1 - (sync_ms + starved.sum(axis=1)) / step_ms
        in_doubt = (at_most * computing).sum(axis=1) > MAX_DOUBT * step_ms
        sure = starved[:, BACKWARD] >= phases[:, BACKWARD] / 2
        idle_ms = (starved * (sure[:, None] | ~computing)).sum(axis=1)
        busy = np.where(in_doubt | ~run.recorded, np.nan, busy.clip(0, 1))
        return DeviceUse(at_most * in_step, busy, False, sure, idle_ms / step_ms)
    covered = run.column("covered_phases")
    spinning_ms = (sync_ms + (0 if covered is None else covered.sum(axis=1))) * (
        run.facts().backend != "gloo"
    )
    busy = np.clip(used - spinning_ms / step_ms, 0, 1 - sync_ms / step_ms)
    left_ms = np.maximum(np.nan_to_num((1 - busy) * step_ms) - sync_ms - (starved * ~in_step).sum(axis=1), 0)
    idle = np.zeros_like(phases)
    # The idle time goes first where the device is surest to have been idle.
    for room in (
        starved * (in_step & ~computing),
        starved * computing,
        (np.clip(exposed, starved, phases) - starved) * in_step,
    ):
        room = np.maximum(room, 0)
        taken_ms = np.minimum(left_ms, room.sum(axis=1))
        idle += room * (taken_ms / np.maximum(room.sum(axis=1), 1e-9))[:, None]
        left_ms = left_ms - taken_ms
    idle_share = np.nan_to_num(1 - busy - sync_ms / step_ms)
    return DeviceUse(idle, np.where(run.recorded, busy, np.nan), True, run.recorded, idle_share)


def hidden_host_ms(run: Run) -> Array:
    """[rank, phase]: the host's own time that the device's queue hid. It is 0 without a GPU."""
    host, synced = run.column("host_phases"), run.column("synced_phases")
    if host is None or synced is None:
        return np.zeros_like(run.phases_ms)
    return np.maximum(host - synced - run.phases_ms, 0)  # type: ignore[no-any-return]


def main_host_phase(ms: Array) -> int:
    """Of the phases in which the host launches no work, the one with most of `ms`."""
    return max((DATA, TO_DEVICE, CALLBACKS, OTHER), key=ms.__getitem__)


def stalling_phase(
    run: Run, ranks: list[int], peers: list[int], phase: int, lost_ms: float
) -> tuple[int, Array | None]:
    """The phase in which the hosts of `ranks` lose the time for which their GPUs stand idle in `phase`.

    Where that is an earlier one, the hosts' own times by rank and phase come with it.
    """
    hidden = hidden_host_ms(run)
    hidden = hidden[ranks].mean(axis=0) - hidden[peers].mean(axis=0)
    earlier = main_host_phase(hidden)
    is_earlier = phase in COMPUTE and hidden[earlier] >= MOST_OF_THE_LOSS * lost_ms
    return (earlier, run.column("host_phases")) if is_earlier else (phase, None)


def waits_for_host(run: Run, ranks: list[int], peers: list[int], phases: list[int]) -> bool:
    """Whether much of the time that `ranks` spend in `phases` beyond their `peers` is an idle GPU's."""
    if not (use := device_use(run)):
        return False
    idle_ms, all_ms = (
        ms[ranks][:, phases].mean() - ms[peers][:, phases].mean() for ms in (use.idle_ms, run.phases_ms)
    )
    return bool(idle_ms > all_ms / 3 > 0)

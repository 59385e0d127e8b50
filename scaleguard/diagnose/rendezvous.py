"""Explains from a launcher's variables why ranks are still waiting for their process group to form."""

from collections.abc import Sequence

from ..records import wording
from ..records.packet import Rendezvous

SHOWN = (
    "RANK",
    "WORLD_SIZE",
    "NODE_RANK",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "SLURM_NTASKS",
    "SLURM_STEP_NUM_TASKS",
)
LOOPBACK = ("127.", "localhost:", "::1:", "[::1]")
# SLURM numbers the batch script and its other own steps from here up.
FIRST_SPECIAL_STEP = 0xFFFFFFF0


def why_they_do_not_meet(rendezvous: Rendezvous, missing: Sequence[int]) -> tuple[str, str, list[int]]:
    """The sentences on the cause, the fix, and the culprits."""
    address = rendezvous.address
    culprits = list(missing)
    if rendezvous.answers and missing:
        facts = f"{wording.sentence(wording.ranks(missing))} of {rendezvous.world_size:,} "
        facts += f"{wording.agree(missing, 'has', 'have')} not arrived."
    elif rendezvous.answers:
        facts = f"All {rendezvous.world_size:,} ranks have arrived, but cannot connect to each other."
    elif address:
        facts = f"Nothing answers at {address}, where rank 0 should listen."
        culprits = [0] if rendezvous.rank else []
    else:
        facts = "Which ranks have arrived cannot be seen, since they do not meet at a known address."
    implied, fix = _implied(rendezvous, missing)
    return " ".join(filter(None, [facts, implied, _shown(rendezvous)])), fix, culprits


def why_torchrun_waits(rendezvous: Rendezvous) -> tuple[str, str]:
    """The message and the fix for a torchrun that waits for other machines.

    They name no machine, since no rank exists yet and torchrun does not say which machines have joined.
    """
    return (
        f"torchrun is waiting for other machines, and has started no rank. {_shown(rendezvous)}".strip(),
        "Start the same command on as many machines as --nnodes says, under SLURM with `srun`. Give each its "
        "own --node_rank, one of them 0, and all the same address.",
    )


def _shown(rendezvous: Rendezvous) -> str:
    shown = ", ".join(
        f"{name}={rendezvous.variables[name]}" for name in SHOWN if name in rendezvous.variables
    )
    return shown and f"The variables are {shown}."


def _implied(rendezvous: Rendezvous, missing: Sequence[int]) -> tuple[str, str]:
    variables, size = rendezvous.variables, rendezvous.world_size

    def number(name: str) -> int | None:
        return int(text) if (text := variables.get(name, "")).isdecimal() else None

    if rendezvous.answers and not missing:
        return "", "Check the firewalls between the hosts, and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME."
    by_torchrun, step = "TORCHELASTIC_RUN_ID" in variables, number("SLURM_STEP_ID")
    in_slurm = "SLURM_JOB_ID" in variables or "SLURM_NTASKS" in variables
    in_step = "SLURM_STEP_NUM_TASKS" in variables or (step is not None and step < FIRST_SPECIAL_STEP)
    if in_slurm and not in_step and not by_torchrun and len(missing) == size - 1:
        return (
            "This process is in a SLURM job but was not started by srun, so nothing has started the others.",
            "Put `srun` before the command in the batch script.",
        )
    if rendezvous.rank >= size:
        return (
            f"A world size of {size:,} has no rank {rendezvous.rank:,}.",
            "Correct the rank or the world size.",
        )
    if not rendezvous.answers and rendezvous.address and rendezvous.rank:
        stray = " NODE_RANK makes this machine a later one." if number("NODE_RANK") else ""
        return (
            f"The job has no rank 0, or this rank cannot reach it.{stray}",
            "Start a rank 0, and unset a NODE_RANK or RANK that is left over from elsewhere. If there is "
            "one, check MASTER_ADDR, MASTER_PORT and the firewall.",
        )
    started = number("WORLD_SIZE") if by_torchrun else number("SLURM_STEP_NUM_TASKS")
    if started is None and rendezvous.address.startswith(LOOPBACK):
        started = number("LOCAL_WORLD_SIZE")
    if started is not None and started < size:
        return (
            f"The world size is {size:,}, but the launcher has started "
            f"{wording.count(started, 'process', 'processes')}.",
            "Make the world size (devices times nodes) equal to the number of processes that are started.",
        )
    return (
        f"Either the world size of {size:,} is more than was started, or those ranks have failed or are "
        "still starting."
        if missing
        else "",
        "Check the world size against the processes that are started, and read the missing ranks' logs.",
    )

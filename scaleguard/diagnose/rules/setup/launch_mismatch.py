"""Reports a launcher and a process group that disagree about the job."""

import math
from collections.abc import Iterable, Iterator, Mapping

from ....analyse.run import Run
from ....records import wording
from ...rule import Cause, Rule

# Products of variables that give the number of processes asked for, at least. A launcher that starts
# another launcher (srun torchrun, or a PyTorchJob whose pods spawn) asks for fewer than there are.
SIZES = (
    ("WORLD_SIZE",),
    ("PET_NNODES", "PET_NPROC_PER_NODE"),
    ("PET_NNODES", "LOCAL_WORLD_SIZE"),
    ("PET_NNODES",),
    ("OMPI_COMM_WORLD_SIZE",),
    ("PMI_SIZE",),
    ("HOROVOD_SIZE",),
)
# The first of these that is set counts. A SLURM step inherits the later ones from its allocation, and may use
# fewer tasks than they say.
SLURM_SIZES = (("SLURM_STEP_NUM_TASKS",), ("SLURM_NTASKS",), ("SLURM_NNODES", "SLURM_NTASKS_PER_NODE"))
# In order of authority: the innermost launcher's view is the one that formed the group.
NODE_RANKS = ("GROUP_RANK", "NODE_RANK", "PET_NODE_RANK", "SLURM_NODEID")


class LaunchMismatch(Rule):
    name = "launch-mismatch"
    immediate = True
    spoils_speed = f"did not run as it was launched ({name})"
    detects = (
        "torchrun, SLURM, MPI, Kubeflow or the trainer asked for more processes than the "
        "process group holds; two hosts have the same node rank; or a process's `RANK` is not its rank."
    )
    matters = "The processes do not form one job: each trains alone on everything, or machines stand idle."
    fix = "Create the process group, and make the launcher's node and task counts agree with the trainer's."
    false_alarms = "Independent runs started as the tasks of one SLURM step or one `mpirun`, as in a sweep."

    def check(self, run: Run) -> Iterator[Cause]:
        for look in (_too_small, _duplicate_nodes, _renumbered):
            if cause := look(run):
                yield cause
                return


def _asked(launcher: Mapping[str, str]) -> list[tuple[int, str]]:
    """The numbers of processes that the launchers ask for, each with the variables that say so."""
    if "TORCHELASTIC_RUN_ID" in launcher:
        # torchrun's own argument overrides PET_NPROC_PER_NODE, and SLURM's task count often means cores.
        return _products(launcher, [names for names in SIZES if "PET_NPROC_PER_NODE" not in names])
    if launcher.get("SLURM_JOB_NAME") in ("bash", "interactive"):  # an allocation to work in, not a launch
        return _products(launcher, SIZES)
    return _products(launcher, SIZES) + _products(launcher, SLURM_SIZES)[:1]


def _products(launcher: Mapping[str, str], sizes: Iterable[tuple[str, ...]]) -> list[tuple[int, str]]:
    return [
        (
            math.prod(int(launcher[name]) for name in names),
            " and ".join(f"{name}={launcher[name]}" for name in names),
        )
        for names in sizes
        if all(launcher.get(name, "").isdecimal() for name in names)
    ]


def _too_small(run: Run) -> Cause | None:
    facts = run.facts()
    launcher = dict(facts.launcher)
    if len({other.launcher.get("LOCAL_WORLD_SIZE") for other in run.meta.ranks.values()}) > 1:
        launcher.pop("LOCAL_WORLD_SIZE", None)  # The nodes differ in size, so rank 0's says nothing of them.
    views = _asked(launcher)
    views.append((facts.trainer_world_size or 0, "the trainer's devices and num_nodes"))
    asked, source = max(views, key=lambda view: view[0])
    if asked <= run.world_size:
        return None
    alone = run.world_size == 1
    return Cause(
        at_least="critical" if alone else "warning",
        message=f"The launch asks for {asked} processes ({source}), but "
        + (
            "this one trains alone, outside any group."
            if alone
            else f"the process group holds {run.world_size}."
        ),
        evidence={"asked": asked, "world_size": run.world_size, "source": source},
        fix="Create the process group (init_process_group, idist.Parallel with a backend, or "
        "strategy='ddp'), and make devices times num_nodes equal the launcher's count. "
        + (
            "Only torchrun reads the PET_ variables, so start the script with it, and without --standalone."
            if source.startswith("PET_")
            else "Under SLURM, start the script with srun."
        ),
    )


def _duplicate_nodes(run: Run) -> Cause | None:
    name = next((name for name in NODE_RANKS if name in run.facts().launcher), None)
    claims: dict[str, dict[str, list[int]]] = {}
    for rank, facts in sorted(run.meta.ranks.items()):
        if name in facts.launcher:
            claims.setdefault(facts.launcher[name or ""], {}).setdefault(facts.host, []).append(rank)
    for value, hosts in claims.items():
        if len(hosts) > 1:
            return Cause(
                ranks=[rank for ranks in list(hosts.values())[1:] for rank in ranks],
                at_least="warning",
                message=f"The hosts {wording.listed(hosts)} all have {name}={value}; each needs a node rank "
                "of its own.",
                evidence={"variable": name, "value": value, "hosts": list(hosts)},
                fix="Number the nodes 0, 1, 2 and so on (--node_rank or NODE_RANK).",
            )
    return None


def _renumbered(run: Run) -> Cause | None:
    told = {
        rank: facts.launcher["RANK"]
        for rank, facts in run.meta.ranks.items()
        if "RANK" in facts.launcher and facts.launcher.get("WORLD_SIZE") == str(run.world_size)
    }
    wrong = sorted(rank for rank, value in told.items() if value.isdecimal() and int(value) != rank)
    if not wrong:
        return None
    return Cause(
        ranks=wrong,
        at_least="warning",
        message=f"Rank {wrong[0]} of the process group was started with RANK={told[wrong[0]]}. Libraries "
        "that read the variable will pick another device or shard than those that ask the group.",
        evidence={"RANK": {rank: told[rank] for rank in wrong[: wording.MAX_LISTED]}},
        fix="Let one launcher set the ranks: remove the variables that a container hook or an outer "
        "launcher left.",
    )

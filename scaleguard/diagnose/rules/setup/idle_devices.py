"""Reports GPUs that were given to the job and are not used."""

from collections.abc import Iterator

from ....analyse.run import Run
from ....records import wording
from ...rule import Cause, Rule, culprits
from ...settings import launch

# Signs that a scheduler or the user set these GPUs aside for this job, rather than their just being there.
GRANTS = ("CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "KUBERNETES")


class IdleDevices(Rule):
    name = "idle-devices"
    immediate = True
    detects = (
        "A host shows the job more GPUs than its ranks use. It is a warning where the GPUs were granted (by "
        "`CUDA_VISIBLE_DEVICES`, SLURM or Kubernetes) or the model is on the CPU, and otherwise information."
    )
    matters = "The job holds, and perhaps pays for, devices that do nothing."
    fix = "Start one process per GPU and move the model to it, or ask for fewer GPUs."
    false_alarms = "GPUs that another process of the same job uses, such as an inference server."
    unseen_on_hardware = "All of it."

    def check(self, run: Run) -> Iterator[Cause]:
        known = run.meta.ranks
        if len(known) < run.world_size or not any(facts.device.visible_gpus for facts in known.values()):
            return
        idle: dict[str, tuple[int, int]] = {}
        for host, ranks in run.hosts.items():
            members = [known[rank] for rank in ranks]
            visible = max(facts.device.visible_gpus for facts in members)
            # Ranks that share a GPU are `shared-device`, so each rank on a GPU counts as using one.
            used = sum(facts.model.gpus for facts in members)
            if used < visible and all(facts.model.parameters for facts in members):
                idle[host] = (used, visible)
        if not idle:
            return
        host, (used, visible) = next(iter(idle.items()))
        facts = run.facts(run.hosts[host][0])
        granted = any(name in facts.launcher or name in facts.environment for name in GRANTS)
        more = f" So do {wording.count(len(idle) - 1, 'more host')}." if len(idle) > 1 else ""
        yield Cause(
            ranks=culprits(run, (rank for name in idle for rank in run.hosts[name])),
            at_least="warning" if granted or not used else "info",
            message=f"{host} has {wording.count(visible, 'GPU')} visible and "
            f"{f'uses {used}' if used else 'trains on the CPU'}.{more}",
            evidence={"hosts": {name: {"used": u, "visible": v} for name, (u, v) in idle.items()}},
            fix=f"Start {wording.count(visible, 'process', 'processes')} per host, each with the model on "
            f"its own GPU ({launch(run, visible)}), or ask for fewer GPUs."
            if len(run.hosts[host]) < visible
            else "Put each rank's model on a GPU of its own, or ask for fewer GPUs.",
        )

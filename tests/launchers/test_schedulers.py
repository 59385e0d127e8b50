"""Jobs with the variables that Kubeflow and SLURM would set for the files in examples/cluster."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
import yaml

from scaleguard.measure.facts.environment import host_and_node
from tests.launchers.launching import ROOT, SLOW_JOB, assert_blames, on_machines, only_report, torchrun
from tests.launchers.slow_job import own_disk
from tests.support.hosts import namespace_hosts
from tests.support.ranks import free_port

CLUSTER = ROOT / "examples/cluster"


def pods(manifest, master="127.0.0.1"):
    """Each pod's variables, from the training operator and from the manifest, and the pods' command."""
    job = yaml.safe_load((CLUSTER / manifest).read_text())
    per_pod, port = int(job["spec"]["nprocPerNode"]), free_port()
    replicas = [
        (f"{job['metadata']['name']}-{role.lower()}-{number}", spec["template"]["spec"]["containers"][0])
        for role, spec in job["spec"]["pytorchReplicaSpecs"].items()
        for number in range(spec["replicas"])
    ]
    everyone = []
    for index, (name, container) in enumerate(replicas):
        assert container["name"] == "pytorch"  # the operator knows its container by this
        own = manifest_variables(container, name, index)
        meeting = {"MASTER_ADDR": master, "MASTER_PORT": port}
        for_torchrun = meeting | {"NNODES": len(replicas), "NODE_RANK": index, "NPROC_PER_NODE": per_pod}
        own |= meeting | {f"PET_{name}": value for name, value in for_torchrun.items()}
        everyone.append(own | {"RANK": index, "WORLD_SIZE": len(replicas) * per_pod})
    return everyone, container["command"]


def trainjob_pods(manifest):
    """The same for a TrainJob, whose controller sets only what torchrun reads."""
    job = yaml.safe_load((CLUSTER / manifest).read_text())
    trainer = job["spec"]["trainer"]
    common = {
        "PET_NNODES": trainer["numNodes"],
        "PET_NPROC_PER_NODE": trainer.get("numProcPerNode", "auto"),
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": free_port(),
    }
    names = [f"{job['metadata']['name']}-node-0-{index}-x7k2p" for index in range(trainer["numNodes"])]
    everyone = [
        common | {"PET_NODE_RANK": index} | manifest_variables(trainer, name, index)
        for index, name in enumerate(names)
    ]
    return everyone, trainer["command"]


def manifest_variables(container, pod, index):
    fields = {"metadata.name": pod, "spec.nodeName": f"gpu-node-{index + 6}"}
    own = {
        each["name"]: each.get("value") or fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        for each in container["env"]
    }
    if "SCALEGUARD_OUTPUT_DIR" in own:
        own["SCALEGUARD_OUTPUT_DIR"] = f".{own['SCALEGUARD_OUTPUT_DIR']}"
    return own


def tasks(script, folder):
    """Each task's variables and the tasks' command, from running `script` with an srun that prints both."""
    asked = dict(re.findall(r"^#SBATCH --([\w-]+)=(\S+)", (CLUSTER / script).read_text(), re.M))
    nodes, per_node = int(asked["nodes"]), int(asked["ntasks-per-node"])
    job = {
        "SLURM_JOB_ID": 4242,
        "SLURM_JOB_NAME": asked["job-name"],
        "SLURM_SUBMIT_DIR": ".",
        "SLURM_CPUS_PER_TASK": asked.get("cpus-per-task", 1),
        "SLURM_NNODES": nodes,
        "SLURM_NTASKS": nodes * per_node,
        "SLURM_NTASKS_PER_NODE": per_node,
        "SLURM_NODELIST": "localhost",  # its first name is where the ranks meet
        "MASTER_PORT": free_port(),
    }
    srun = folder / "srun"
    srun.write_text('#!/bin/sh\necho "$@"\nenv\n')
    srun.chmod(0o755)
    environment = {name: str(value) for name, value in job.items()} | {"PATH": f"{folder}:{os.defpath}"}
    arguments, *lines = subprocess.check_output(
        ["sh", CLUSTER / script, "train.py"], env=environment, text=True, timeout=30
    ).splitlines()
    job |= dict(line.split("=", 1) for line in lines if line.startswith("SCALEGUARD"))
    everyone = [
        job
        | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank % per_node, "SLURM_NODEID": rank // per_node}
        | {"SLURMD_NODENAME": f"gpu0{rank // per_node + 7}"}
        for rank in range(nodes * per_node)
    ]
    return everyone, arguments.split()


@pytest.mark.timed
def test_a_pytorchjob_of_torchrun_pods_names_the_pod_and_its_node(tmp_path):
    variables, command = pods("pytorchjob-train.yaml")
    assert command[0] == "torchrun" and (ROOT / command[1]).is_file()
    on_machines(torchrun, variables, tmp_path, [(SLOW_JOB, 1)] * 2)
    assert_blames(only_report(tmp_path, writer="disk0/runs"), 1, "digits-worker-0 on gpu-node-7")


@pytest.mark.timed
def test_a_trainjob_names_the_pod_and_its_node(tmp_path):
    variables, command = trainjob_pods("trainjob-train.yaml")
    assert command[0] == "torchrun" and (ROOT / command[1]).is_file()
    on_machines(torchrun, variables, tmp_path, [(SLOW_JOB, 1)] * 2)
    assert_blames(only_report(tmp_path, writer="disk0/runs"), 1, "digits-node-0-1-x7k2p on gpu-node-7")


def test_a_trainjob_that_forgot_torchrun_is_told_so(tmp_path):
    variables, _ = trainjob_pods("trainjob-train.yaml")
    on_machines(ignite_alone, variables[:1], tmp_path)
    finding = only_report(tmp_path).findings[0]
    assert finding.rule == "launch-mismatch" and "PET_NNODES=2" in finding.message
    assert "torchrun" in finding.fix


def test_the_trainjob_probe_needs_no_torchrun(tmp_path):
    variables, command = trainjob_pods("trainjob-probe.yaml")
    _, outputs = on_machines(scaleguard, variables, tmp_path, command)
    assert "probe-node-0-0" in outputs[0] and "probe-node-0-1" in outputs[0]


def lightning_task(rank, slow_rank, devices, hostnames=None):
    from tests.launchers.slow_module import fit

    if hostnames:  # only ever inside a test host, which has a name of its own
        socket.sethostname(hostnames[rank])
    own_disk(".", rank)
    plugins = []
    if "PET_NNODES" in os.environ:
        from lightning.pytorch.plugins.environments import KubeflowEnvironment

        plugins.append(KubeflowEnvironment())
    fit(slow_rank, strategy="ddp", num_nodes=2, devices=devices, plugins=plugins)


@pytest.mark.timed
def test_a_pytorchjob_of_plain_python_pods_names_the_pod_by_its_hostname(hosts_available, tmp_path):
    with namespace_hosts(2) as hosts:
        variables, _ = pods("pytorchjob-train.yaml", master=hosts[0].address)
        names = [pod.pop("POD_NAME") for pod in variables]
        for pod in variables:
            del pod["NODE_NAME"]
            pod |= {"SCALEGUARD": 1, "SCALEGUARD_SINKS": "none"}
        on_machines(lightning_task, variables, tmp_path, 1, 1, names, hosts=hosts)
    assert_blames(only_report(tmp_path, writer="disk0/runs"), 1, "digits-worker-0")


@pytest.mark.timed
def test_a_slurm_job_names_the_node(tmp_path):
    variables, command = tasks("train.sbatch", tmp_path)
    assert command[-2:] == ["python", "train.py"]
    on_machines(lightning_task, [task | {"SCALEGUARD_SINKS": "none"} for task in variables], tmp_path, 2, 2)
    report = only_report(tmp_path, writer="disk0/scaleguard_logs")
    assert [rank.host for rank in report.ranks] == ["gpu07", "gpu07", "gpu08", "gpu08"]
    assert_blames(report, 2, "gpu08")


def test_a_slurm_job_that_forgot_srun_is_told_so(tmp_path):
    variables, _ = tasks("train.sbatch", tmp_path)
    on_machines(ignite_alone, variables[:1], tmp_path)
    finding = only_report(tmp_path).findings[0]
    assert finding.rule == "launch-mismatch" and "SLURM_NTASKS=4" in finding.message


def ignite_alone(_):
    from tests.launchers.slow_job import train_ignite

    train_ignite(0, ".", -1)


def scaleguard(_, command):
    from scaleguard.cli import main

    sys.argv = command
    with pytest.raises(SystemExit, match=r"^0?$"):
        main()


def test_the_slurm_probe_names_the_nodes(tmp_path):
    variables, command = tasks("probe.sbatch", tmp_path)
    _, outputs = on_machines(scaleguard, variables, tmp_path, command)
    [link] = json.loads((tmp_path / "probe-4242.json").read_text())["links"]
    assert link["ranks"] == [0, 1] and link["bits_per_s"] > 0
    assert "gpu07" in outputs[0] and "gpu08" in outputs[0]


def test_the_pytorchjob_probe_names_the_pods(tmp_path):
    variables, command = pods("pytorchjob-probe.yaml")
    assert command[:2] == ["torchrun", "-m"]
    script = tmp_path / "module.py"
    script.write_text(f"import runpy\nrunpy.run_module({command[2]!r}, run_name='__main__')\n")
    _, outputs = on_machines(torchrun, variables, tmp_path, [(script, *command[3:])] * 2)
    assert "probe-master-0" in outputs[0] and "probe-worker-0" in outputs[0]


@pytest.mark.parametrize("launcher", ["HOROVOD_HOSTNAME", "MPI_LOCALNRANKS"])
def test_names_that_a_launcher_copied_from_another_host_are_not_believed(launcher):
    copied = {"SLURMD_NODENAME": "login", "POD_NAME": "launcher", "NODE_NAME": "elsewhere"}
    assert host_and_node(copied | {launcher: "1"}) == (socket.gethostname(), None)

"""The sbatch examples, unchanged, on the real SLURM cluster that slurm.sh starts: `make slurm`."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.launchers.launching import ROOT, only_report
from tests.trial import saving
from tests.trial.saving import snapshot

CLUSTER = ROOT / "examples/cluster"
TRAIN = """
import sys
from tests.launchers.slow_module import fit

nodes, devices, slow_rank = map(int, sys.argv[1:])
fit(slow_rank, strategy="ddp", num_nodes=nodes, devices=devices)
"""
ALLOCATION = "#!/bin/sh\n#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=2\nexport SCALEGUARD=1\n"


def sbatch(folder, script, *arguments):
    """Submits `script` from `folder`, waits for its successful end, and returns what it printed."""
    (folder / "train.py").write_text(TRAIN)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    command = ["sbatch", "--wait", "--output=job.log", script, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=240)
    printed = "".join(log.read_text() for log in folder.glob("job.log"))
    assert done.returncode == 0, done.stderr + printed
    return printed


def mismatches(folder):
    return [finding for finding in only_report(folder).findings if finding.rule == "launch-mismatch"]


def test_the_training_example_names_the_slow_ranks_node(tmp_path):
    printed = sbatch(tmp_path, CLUSTER / "train.sbatch", "train.py", 2, 2, 2)
    report = only_report(tmp_path, writer="scaleguard_logs")
    assert [rank.host for rank in report.ranks] == ["gpu07", "gpu07", "gpu08", "gpu08"]
    assert (report.findings[0].rule, report.findings[0].ranks) == ("straggler", [2])
    assert "Rank 2 (gpu08)" in printed and not mismatches(tmp_path)


def test_scaleguard_run_reaches_the_tasks_of_srun(tmp_path):
    allocation = ALLOCATION.replace("export SCALEGUARD=1\n", "")
    (tmp_path / "job.sbatch").write_text(f"{allocation}scaleguard run -- srun python train.py 2 2 3\n")
    printed = sbatch(tmp_path, "job.sbatch")
    finding = only_report(tmp_path).findings[0]
    assert (finding.rule, finding.ranks) == ("straggler", [3]) and "trained nothing" not in printed


def test_the_probe_example_measures_the_link_between_the_nodes(tmp_path):
    sbatch(tmp_path, CLUSTER / "probe.sbatch")
    (result,) = (json.loads(path.read_text()) for path in tmp_path.glob("probe-*.json"))
    assert [host["name"] for host in result["hosts"]] == ["gpu07", "gpu08"]
    assert result["links"][0]["bits_per_s"] > 0


def test_a_step_with_fewer_tasks_than_its_allocation_is_no_mismatch(tmp_path):
    (tmp_path / "job.sbatch").write_text(f"{ALLOCATION}srun --nodes=1 --ntasks=2 python train.py 1 2 -1\n")
    sbatch(tmp_path, "job.sbatch")
    assert only_report(tmp_path).world_size == 2 and not mismatches(tmp_path)


def test_a_step_of_one_task_is_no_mismatch(tmp_path):
    alone = "from tests.launchers.slow_job import train_ignite; train_ignite(0, '.', -1)"
    (tmp_path / "job.sbatch").write_text(f'{ALLOCATION}srun --nodes=1 --ntasks=1 python -c "{alone}"\n')
    sbatch(tmp_path, "job.sbatch")
    assert not mismatches(tmp_path)


def test_a_job_without_srun_is_told_so(tmp_path):
    alone = "from tests.launchers.slow_job import train_ignite; train_ignite(0, '.', -1)"
    (tmp_path / "job.sbatch").write_text(f'{ALLOCATION}python -c "{alone}"\n')
    sbatch(tmp_path, "job.sbatch")
    (finding,) = mismatches(tmp_path)
    assert "asks for 4 processes" in finding.message and "srun" in finding.fix


def test_scale_undoes_what_the_tasks_of_srun_save(tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "final.pt").write_text("real")
    before = snapshot(work)
    trial = f"srun --ntasks={{ranks}} --chdir=work python {saving.__file__} with_tools trial"
    (tmp_path / "job.sbatch").write_text(f"{ALLOCATION}scaleguard scale --ranks 1 --steps 5 -- {trial}\n")
    assert "1 rank: done" in sbatch(tmp_path, "job.sbatch") and snapshot(work) == before

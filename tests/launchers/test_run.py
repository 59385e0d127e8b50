"""`scaleguard run`, as a command."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from scaleguard.autostart.environment import switched_on
from tests.launchers import unchanged
from tests.launchers.launching import assert_blames, command, only_report
from tests.support.ranks import free_port

RUN = sys.executable, "-m", "scaleguard", "run", "--"
NOTHING = "trained nothing"
SPAWNING = """
import sys, torch
from tests.launchers import unchanged

def main(rank):
    import os
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[1])
    unchanged.train("accelerate", slow=True)

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
"""
ENDLESS = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    for batch in torch.utils.data.DataLoader(torch.randn(8, 2), 2, num_workers=1):
        model(batch).sum().backward()
        optimizer.step()
"""


def run(*arguments, cwd, **variables):
    environment = os.environ | {"TMPDIR": str(cwd)} | variables
    return subprocess.run(
        [*RUN, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=60
    )


@pytest.mark.serial
def test_torchrun_with_an_unchanged_script(tmp_path):
    launcher = (
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    )
    output = command(*RUN[1:], sys.executable, *launcher, unchanged.__file__, "plain", "slow", cwd=tmp_path)
    assert_blames(only_report(tmp_path), 1)
    assert output.count("Critical: straggler on rank 1") == 1
    assert NOTHING not in output and "Training is not affected" not in output


@pytest.mark.serial
def test_accelerate_launch_with_an_unchanged_script(tmp_path):
    # Without `--multi_gpu` it would need MPI for two processes. The script itself stays on the CPU.
    launcher = "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"
    place = "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"
    script = unchanged.__file__, "accelerate", "slow"
    output = command(*RUN[1:], sys.executable, *launcher, *place, *script, cwd=tmp_path)
    assert_blames(only_report(tmp_path), 1)
    assert NOTHING not in output


@pytest.mark.serial
def test_spawned_children(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNING)
    root = Path(unchanged.__file__).parents[2]
    output = command(*RUN[1:], sys.executable, "train.py", free_port(), cwd=tmp_path, PYTHONPATH=root)
    report = only_report(tmp_path)
    assert_blames(report, 1)
    assert report.steps == unchanged.STEPS * unchanged.EPOCHS and NOTHING not in output


def test_an_endless_script_can_be_ended_after_some_steps(tmp_path):
    command("-c", ENDLESS, cwd=tmp_path, **switched_on({}, stop_after_steps=6), SCALEGUARD_SINKS="none")
    report = only_report(tmp_path)
    assert report.steps == 11 and not report.verdict.startswith("Ended")


def test_a_process_that_trains_nothing_is_left_alone(tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("OWN = 'the user has one too'")
    program = (
        "import sys, sitecustomize; print(sitecustomize.OWN, 'torch' in sys.modules, sys.argv); sys.exit(7)"
    )
    done = run(
        sys.executable,
        "-B",
        "-c",
        program,
        "--help",
        "a b",
        cwd=tmp_path,
        PYTHONPATH=str(site),
        PYTHONDONTWRITEBYTECODE="1",
    )
    assert (done.returncode, done.stdout) == (7, "the user has one too False ['-c', '--help', 'a b']\n")
    assert done.stderr.count("\n") == 1 and NOTHING in done.stderr
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["site", "sitecustomize.py"]


def test_a_command_that_is_no_python_program(tmp_path):
    done = run("sh", "-c", "yes | head -n 1; exit 3", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (3, "y\n", 1) and NOTHING in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_is_the_commands_own(number, tmp_path):
    program = "import os, time; print(os.getpid(), flush=True); time.sleep(60)"
    with subprocess.Popen(
        [*RUN, sys.executable, "-c", program],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        process.communicate(timeout=30)
    assert process.returncode == -number


@pytest.mark.parametrize(
    ("arguments", "variables", "status", "said"),
    [
        ((), {}, 2, "run needs a command"),
        (("train.py",), {}, 127, "Try: scaleguard run -- python train.py"),
        (("true",), {"SCALEGUARD_HANG_TIMEOUT": "soon"}, 2, "SCALEGUARD_HANG_TIMEOUT='soon'"),
        (("true",), {"SCALEGUARD": "0"}, 0, "SCALEGUARD=0 is set"),
    ],
)
def test_what_cannot_be_run_or_measured_gets_one_line(arguments, variables, status, said, tmp_path):
    done = run(*arguments, cwd=tmp_path, **variables)
    assert (done.returncode, done.stderr.count("\n")) == (status, 1) and said in done.stderr
    assert not list(tmp_path.iterdir())

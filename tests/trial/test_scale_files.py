"""After `scaleguard scale`, the user's files are as they were."""

import http.server
import os
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from tests.cli.test_scale import wait_for
from tests.launchers.launching import command, in_process
from tests.support.simulated import Job
from tests.trial import saving
from tests.trial.saving import checksum, snapshot

CONFINED = Path(__file__).with_name("confined.py")
SCALE = sys.executable, "-m", "scaleguard", "scale", "--steps", "5"
# This does its harm at once, and then goes on until it is ended.
DESTROYS = "echo trial > last.ckpt; rm -r old; echo trial > new.ckpt; echo {ranks} harmed; sleep 100"


def scale(folder, *words, confinement="container", ranks="1"):
    arguments = [sys.executable, CONFINED, confinement, *SCALE, "--ranks", ranks, "--", *map(str, words)]
    environ = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(arguments, cwd=folder, env=environ, capture_output=True, text=True, timeout=170)


def printed(folder):
    return [path.read_text() for path in sorted(folder.glob("scaleguard_logs/*/*.log"))]


@pytest.mark.parametrize(
    ("way", "confinement"),
    [
        ("with_tools", "container"),
        ("lightning", "container"),
        ("ignite", "container"),
        ("transformers", "container"),
        ("by_hand", "old-kernel"),
    ],
)
def test_a_job_that_saves_and_rotates_leaves_no_trace(way, confinement, tmp_path):
    in_process(saving.WAYS[way] if way != "with_tools" else saving.by_hand, tmp_path, "real")
    before = snapshot(tmp_path)
    done = scale(tmp_path, sys.executable, saving.__file__, way, "trial", "{ranks}", confinement=confinement)
    assert done.returncode == 0, done.stderr + "".join(printed(tmp_path))
    assert len(before) > 2 and snapshot(tmp_path) == before
    assert ("only Python's own writes" in " ".join(done.stdout.split())) == (confinement == "old-kernel")
    assert not list(tmp_path.glob("scaleguard_logs/*/journal*"))


@pytest.fixture
def project(tmp_path):
    (tmp_path / "old").mkdir()
    for name in ("last.ckpt", "old/first.ckpt"):
        (tmp_path / name).write_text("real")
    return tmp_path


def test_every_size_starts_from_the_same_files(project):
    before = checksum(project)
    look = f"import runpy; print(runpy.run_path({saving.__file__!r})['checksum']('.'))"
    script = f"{shlex.join([sys.executable, '-c', look])}; {DESTROYS.removesuffix('; sleep 100')}"
    scale(project, "sh", "-c", script, ranks="1,2")
    assert printed(project) == [f"{before}\n{size} harmed\n" for size in (1, 2)]


def harming(project):
    process = subprocess.Popen([*SCALE, "--ranks", "1", "--", "sh", "-c", DESTROYS], cwd=project)
    wait_for(lambda: "harmed" in "".join(printed(project)))
    return process, psutil.Process(process.pid).children(recursive=True)


@pytest.mark.parametrize(
    ("victim", "number"), [("scale", signal.SIGINT), ("scale", signal.SIGKILL), ("keeper", signal.SIGKILL)]
)
def test_the_files_come_back_when_one_of_our_processes_is_killed(victim, number, project):
    before = snapshot(project)
    process, (keeper, *others) = harming(project)
    try:
        assert snapshot(project) != before
        (process if victim == "scale" else keeper).send_signal(number)
        process.wait(30)
        wait_for(lambda: not list(project.glob("scaleguard_logs/*/journal*")))
        assert snapshot(project) == before
    finally:
        kill(process, *others)


def kill(*processes):
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            if psutil.pid_exists(process.pid):
                os.kill(process.pid, number)


def test_after_everything_was_killed_the_next_command_restores_what_nobody_has_changed_since(project):
    before = snapshot(project)
    process, others = harming(project)
    try:
        assert "killed" not in command("-m", "scaleguard", "run", "--", "true", cwd=project)
    finally:
        kill(process, *others)
    process.wait(30)
    (project / "last.ckpt").write_text("real, and later")
    os.utime(project / "last.ckpt", (0, (project / "last.ckpt").stat().st_mtime + 60))
    later = snapshot(project)["last.ckpt"]
    said = command("-m", "scaleguard", "run", "--", "true", cwd=project)
    assert snapshot(project) == before | {"last.ckpt": later}
    assert [path.read_text() for path in project.glob("scaleguard_logs/*/set-aside/**/new.ckpt")] == [
        "trial\n"
    ]
    assert Path(said.partition("Its content is in ")[2].splitlines()[0]).read_text() == "real"


def test_a_rank_that_a_daemon_starts_is_protected_too(project, tmp_path_factory):
    """As under srun, the rank is no descendant of the command, and only gets its variables."""
    before, desk = snapshot(project), tmp_path_factory.mktemp("daemon")
    for name in ("order", "done"):
        os.mkfifo(desk / name)
    job = shlex.join(
        [sys.executable, "-c", f"import os; os.system({DESTROYS.removesuffix('; sleep 100')!r})"]
    )
    daemon_does = f'eval "$(cat {desk}/order)"; {job} > {desk}/printed; echo > {desk}/done'
    with subprocess.Popen(["sh", "-c", daemon_does], cwd=project) as daemon:
        try:
            scale(project, "sh", "-c", f"export -p > {desk}/order; cat {desk}/done # {{ranks}}")
        finally:
            daemon.kill()
    assert "harmed" in (desk / "printed").read_text() and snapshot(project) == before


class Store(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.server.asked.append(self.command)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_PUT = do_POST = do_DELETE = answer


REMOTE = """
import boto3, fsspec, huggingface_hub, sys
from fsspec.implementations.memory import MemoryFileSystem

class Bucket(MemoryFileSystem):
    protocol = "bucket"

fsspec.register_implementation("bucket", Bucket)
Bucket._open(Bucket(), "bucket://last.ckpt", "wb").commit()
hub, keys = huggingface_hub.HfApi(sys.argv[1]), {"aws_access_key_id": "a", "aws_secret_access_key": "b"}
s3 = boto3.client("s3", "region", endpoint_url=sys.argv[1], **keys)
s3.get_object(Bucket="runs", Key="last.ckpt")
fsspec.open("bucket://last.ckpt").open()
for write in (
    lambda: s3.put_object(Bucket="runs", Key="last.ckpt", Body=b"trial"),
    lambda: s3.delete_object(Bucket="runs", Key="last.ckpt"),
    lambda: hub.upload_file(path_or_fileobj=b"", path_in_repo="a", repo_id="a/b"),
    lambda: Bucket().rm("last.ckpt"),
):
    try:
        write()
    except OSError as error:
        print("refused:", error)
fsspec.open("bucket://last.ckpt", "wb").open()
"""


def test_a_write_to_a_remote_store_is_forbidden_and_named(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), Store) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        done = scale(
            tmp_path, sys.executable, "-c", REMOTE, f"http://127.0.0.1:{server.server_port}", "{ranks}"
        )
        server.shutdown()
    assert server.asked == ["GET"] and printed(tmp_path)[0].count("refused: ") == 4
    assert done.returncode == 2 and "a write to bucket:// cannot be undone" in done.stderr


def test_the_users_trackers_are_offline_in_a_trial(tmp_path):
    scale(tmp_path, "sh", "-c", "echo {ranks} $WANDB_MODE $CLEARML_OFFLINE_MODE")
    assert printed(tmp_path) == ["1 offline 1\n"]


@pytest.mark.parametrize(
    "script",
    [
        "git init -q; git clean -fdxq; chmod -R g+w .; rm -rf scaleguard_logs",
        "echo trial > old/first.ckpt; mkdir new; touch new/a; chmod -R a-w old new",
        "orphan=$(sleep 0.2 > /dev/null & echo $!); while kill -0 $orphan; do sleep 0.1; done",
    ],
)
def test_a_wrapper_that_tidies_locks_or_waits_runs_to_its_end(script, project):
    before = snapshot(project)
    done = scale(project, "sh", "-ec", f"{script}; echo ended {{ranks}}")
    assert "trained nothing" in done.stderr and printed(project)[0].endswith("ended 1\n")
    assert snapshot(project) == before


def test_a_shell_is_not_started_where_its_changes_could_not_be_seen(project):
    before = snapshot(project)
    done = scale(project, "sh", "-c", DESTROYS, confinement="old-kernel")
    assert "cannot show what sh does to files" in done.stderr and snapshot(project) == before


def test_no_trial_starts_beside_the_real_job(tmp_path):
    (tmp_path / "train.py").write_text("import sys; print(flush=True); sys.stdin.read()")
    arguments, pipe = [sys.executable, CONFINED, "container", sys.executable, "train.py"], subprocess.PIPE
    with subprocess.Popen(arguments, cwd=tmp_path, stdin=pipe, stdout=pipe) as real:
        real.stdout.readline()
        done = scale(tmp_path, sys.executable, "train.py", "{ranks}")
    assert done.returncode == 2 and f"running here already, as process {real.pid}" in done.stderr
    Job(2).set(state="running", script="train.py").write(tmp_path / "scaleguard_logs")
    assert "as the run " in scale(tmp_path, sys.executable, "train.py", "{ranks}").stderr

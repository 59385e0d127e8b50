"""Whatever a process does to a tree of files under a keeper, it sees its own changes, and they are undone."""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from scaleguard.trial.inside import KEEPER
from scaleguard.trial.journal import MACHINE_FILE, Journal
from scaleguard.trial.undo import JOURNAL, owning, remove_unshared, undo
from tests.trial.saving import snapshot

pytestmark = pytest.mark.untimed

NAMES = [os.fsdecode(name) for name in (b"a", b"b \xff", b"a/a", b"a/b", b"c", b"c/a", b"a/a/a")]
CHANGES = [
    lambda one, other: one.write_text(str(other.name)[:1]),
    lambda one, other: one.open("a").close(),
    lambda one, other: os.truncate(one, 7),
    lambda one, other: one.mkdir(),
    lambda one, other: one.mkdir(),
    lambda one, other: one.unlink(),
    lambda one, other: shutil.rmtree(one),
    lambda one, other: one.rename(other),
    lambda one, other: os.link(one, other),
    lambda one, other: one.symlink_to(os.path.relpath(other, one.parent).lstrip("./")),
    lambda one, other: one.chmod(0o750),
    lambda one, other: os.utime(one, (5, 5)),
]
TREES = 150


def change(root, seed):
    chance = random.Random(seed)
    for tree in sorted(root.iterdir()):
        for _ in range(40):
            with contextlib.suppress(OSError):
                chance.choice(CHANGES)(*(tree / name for name in chance.choices(NAMES, k=2)))


def under_a_keeper(folder, *command):
    Journal(folder / JOURNAL).create()
    with (
        owning(folder) as owner,
        subprocess.Popen(
            [sys.executable, KEEPER, folder / JOURNAL, str(owner), *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[owner],
            cwd=Path(__file__).parents[2],
        ) as keeper,
    ):
        return keeper.stdout.read().decode()


@pytest.fixture(params=["the same file system", "another file system"])
def own_folder(request, tmp_path_factory):
    if request.param == "the same file system":
        yield tmp_path_factory.mktemp("own")
    else:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            yield Path(folder)


def test_random_changes_are_undone(own_folder, tmp_path):
    for number in range(TREES):
        (tmp_path / str(number)).mkdir()
    change(tmp_path, 0)
    before = snapshot(tmp_path)
    program = "import sys; from tests.trial.test_undo import *; root = Path(sys.argv[1]); change(root, 1)"
    changed = under_a_keeper(
        own_folder, sys.executable, "-c", f"{program}; print(len(snapshot(root)))", tmp_path
    )
    assert undo(own_folder) == [] and snapshot(tmp_path) == before
    change(tmp_path, 1)
    assert snapshot(tmp_path) != before and int(changed) == len(snapshot(tmp_path)) > TREES


def test_a_files_other_names_and_open_descriptors_are_left_alone(tmp_path, tmp_path_factory):
    (tmp_path / "last").write_text("real")
    os.link(tmp_path / "last", tmp_path / "best")
    inode = (tmp_path / "last").stat().st_ino
    script = f"cd {tmp_path}; echo ' trial' >> last; cat last best"
    assert under_a_keeper(tmp_path_factory.mktemp("own"), "sh", "-c", script) == "real trial\nreal"
    assert (tmp_path / "last").read_text() == "real" and (tmp_path / "last").stat().st_ino == inode


def test_a_job_that_clears_its_output_folder_cannot_delete_the_journal(tmp_path):
    (own := tmp_path / "scaleguard_logs" / "scale").mkdir(parents=True)
    (tmp_path / "last.ckpt").write_text("real")
    before = snapshot(tmp_path)
    under_a_keeper(own, "sh", "-c", f"cd {tmp_path}; rm last.ckpt; mv scaleguard_logs moved; rm -rf ./*")
    assert snapshot(tmp_path) == before


def test_a_file_that_cannot_be_kept_is_not_changed(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2 * shutil.disk_usage("/dev/shm").total)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as own:
        under_a_keeper(Path(own), "rm", tmp_path / "huge")
        [remark] = Journal(Path(own) / JOURNAL).remarks()
    assert (tmp_path / "huge").exists() and "huge could not be undone: there is no room" in remark


def test_on_another_machines_own_disk_files_can_be_made_but_older_ones_not_changed(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    old.write_text("real")
    os.utime(old, (5, 5))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
        (journal := Journal(Path(shared) / JOURNAL)).create()
        (journal.folder / MACHINE_FILE).write_text("another")
        for _ in range(2):
            journal.before_write(str(new))
            new.write_text("trial")
        with pytest.raises(OSError, match="on another machine"):
            journal.before_change(str(old))
        remove_unshared(journal.folder)
    assert list(tmp_path.iterdir()) == [old]


def test_a_users_folder_in_shared_memory_is_restored(tmp_path):
    with tempfile.TemporaryDirectory(prefix="torch_", dir="/dev/shm") as folder:
        Path(folder, "last").write_text("real")
        under_a_keeper(tmp_path, "rm", f"{folder}/last")
        assert Path(folder, "last").read_text() == "real"


def test_a_file_that_was_moved_into_place_after_an_abandoned_trial_stays(tmp_path, tmp_path_factory):
    (journal := Journal(tmp_path_factory.mktemp("own") / JOURNAL)).create()
    journal.before_write(str(tmp_path / "last"))
    (tmp_path / "last").write_text("real")
    os.utime(tmp_path / "last", (5, 5))
    assert undo(journal.folder.parent, not_after=10) == [] and (tmp_path / "last").read_text() == "real"

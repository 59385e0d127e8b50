"""Puts back what a journal has kept. An undo that was cut short can be run again."""

import contextlib
import fcntl
import filecmp
import json
import math
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import msgspec

from .journal import CONTENT_FILE, ENTRY_FILE, MACHINE_FILE, Entry, link_or_copy, this_machine

JOURNAL, UNDOING, SET_ASIDE = "journal", "journal-undoing", "set-aside"
# The process that is responsible for a journal locks this file, and touches it this often.
OWNER_FILE, TOUCH_S = "owner", 1.0
# A file that was changed this long after the last touch is not the trial's.
LATE_S = 5.0
# On another machine than the owner's, a journal counts as abandoned after this long without a touch.
ABANDONED_AFTER_S = 120.0
# This lists what could not be put back, for whoever finds the trial undone already.
FAILURES_FILE = "not-restored.json"


def undo(folder: Path, not_after: float = math.inf) -> list[str]:
    """Undo the trial whose journal is in `folder`. The result says what could not be put back.

    A path that was changed after `not_after` stays as it is. The journal is removed if all went well.
    """
    journal = folder / UNDOING
    # Once the journal is renamed, a process that is left on another machine can change nothing.
    with contextlib.suppress(FileNotFoundError):
        (folder / JOURNAL).rename(journal)
    homes = _homes(journal)
    entries, failures = sorted(homes, key=lambda entry: entry.path), dict[Entry, str]()
    later = {entry for entry in entries if _was_changed_after(entry, homes[entry] / CONTENT_FILE, not_after)}
    folders = {entry for entry in later if os.path.isdir(entry.path)}
    failures |= {entry: "it has been changed since the trial" for entry in later - folders if entry.mode}
    entries = [entry for entry in entries if entry not in later or entry in folders]
    steps: list[tuple[Callable[[Entry, Path], None], list[Entry]]] = [
        (_open_folder, entries),
        # Long after a trial, what is there may have been moved there by the user, so nothing is deleted.
        (partial(_set_aside, place=folder / SET_ASIDE), entries if not_after < math.inf else []),
        (_remove_new, entries[::-1]),
        (_put_back, entries),
        (_set_attributes, [entry for entry in entries[::-1] if entry not in later]),
    ]
    for step, order in steps:
        for entry in order:
            try:
                # The trial may have put a link in the place of a folder, which must not be followed.
                if entry not in failures and _is_real(os.path.dirname(entry.path)):
                    step(entry, homes[entry] / CONTENT_FILE)
                elif step is _put_back and entry.mode:
                    failures.setdefault(entry, "its folder could not be restored")
            except OSError as error:
                failures[entry] = error.strerror or str(error)
    if not failures:
        shutil.rmtree(journal, ignore_errors=True)
        listed = folder / FAILURES_FILE
        return list(json.loads(listed.read_bytes())) if listed.exists() else []
    kept = journal.rename(folder / f"not-restored-{time.time_ns()}")
    said = [
        f"{entry.path} could not be put back: {why}"
        + (f". Its content is in {kept / homes[entry].name / CONTENT_FILE}" * stat.S_ISREG(entry.mode))
        for entry, why in failures.items()
    ]
    with contextlib.suppress(OSError):
        (folder / FAILURES_FILE).write_text(json.dumps(said))
    return said


def remove_unshared(journal: Path) -> None:
    """Remove what the trial has made on this machine's own file systems."""
    homes = _homes(journal, "*.unshared")
    for entry in sorted(homes, key=lambda entry: entry.path, reverse=True):
        with contextlib.suppress(OSError):
            if _is_real(os.path.dirname(entry.path)):
                _remove_new(entry, homes[entry])


@contextlib.contextmanager
def owning(folder: Path) -> Iterator[int]:
    """Locks the owner file, to show that the journal is in use.

    A child given the descriptor shares the lock.
    """
    with (folder / OWNER_FILE).open("ab") as file:
        with contextlib.suppress(OSError):  # Without locks, only the file's regular touches show that.
            fcntl.flock(file, fcntl.LOCK_EX)
            (folder / OWNER_FILE).write_text(this_machine())
        yield file.fileno()


def undo_abandoned(output_dir: Path) -> Iterator[str]:
    """Undo the trials that were killed together with their keepers, and yield messages for the user."""
    studies = {path.parent.parent for path in output_dir.glob(f"*/{JOURNAL}*/{MACHINE_FILE}")}
    for folder in sorted(studies, reverse=True):
        with contextlib.suppress(OSError), (folder / OWNER_FILE).open("r+") as owner:
            touched_at, is_here = os.fstat(owner.fileno()).st_mtime, owner.read() == this_machine()
            if is_here:
                fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)  # It raises while the trial goes on.
            if is_here or time.time() - touched_at > ABANDONED_AFTER_S:
                failures = undo(folder, touched_at + LATE_S)
                yield f"the trial in {folder} was killed before it could clean up, so that was done now"
                if (folder / SET_ASIDE).exists():
                    yield f"the files that it seems to have written are in {folder / SET_ASIDE}"
                yield from failures


def _homes(journal: Path, pattern: str = "[!.]*") -> dict[Entry, Path]:
    """Each entry's folder. Those that begin with a dot are unfinished."""
    files = journal.glob(f"{pattern}/{ENTRY_FILE}")
    return {msgspec.convert(json.loads(path.read_bytes()), Entry): path.parent for path in files}


def _is_real(folder: str) -> bool:
    return os.path.isdir(folder) and os.path.realpath(folder) == folder


def _was_changed_after(entry: Entry, content: Path, moment: float) -> bool:
    """Whether the path changed after `moment`. It checks ctime too, since moving a file keeps its mtime."""
    with contextlib.suppress(OSError):
        status = os.lstat(entry.path)
        return max(status.st_mtime, status.st_ctime) > moment and not _is_the_kept_file(entry, content)
    return False


def _is_the_kept_file(entry: Entry, content: Path) -> bool:
    return content.exists() and os.path.samestat(content.stat(), os.lstat(entry.path))


def _open_folder(entry: Entry, content: Path) -> None:
    """Gives the owner full access to a folder, which the trial may have made read-only."""
    with contextlib.suppress(OSError):
        mode = os.lstat(entry.path).st_mode
        if stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(entry.path, stat.S_IMODE(mode) | stat.S_IRWXU)


def _set_aside(entry: Entry, content: Path, place: Path) -> None:
    if os.path.isfile(entry.path) and not (os.path.islink(entry.path) or _is_the_kept_file(entry, content)):
        target = place / entry.path.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(entry.path, target)


def _remove_new(entry: Entry, content: Path) -> None:
    """Remove what stands at the path, unless it is of the kind that stood there."""
    if not os.path.lexists(entry.path) or (
        entry.new_since and os.lstat(entry.path).st_mtime < entry.new_since
    ):
        return
    kind = stat.S_IFMT(os.lstat(entry.path).st_mode)
    if kind == stat.S_IFDIR and not stat.S_ISDIR(entry.mode):
        for child in Path(entry.path).iterdir():
            if child.is_socket() or child.is_fifo():
                child.unlink()
        if entry.mode or not os.listdir(entry.path):  # What is left in it is another program's.
            os.rmdir(entry.path)
    elif kind != stat.S_IFMT(entry.mode) or (
        kind == stat.S_IFLNK and os.readlink(entry.path) != entry.target
    ):
        os.unlink(entry.path)


def _put_back(entry: Entry, content: Path) -> None:
    path, exists = entry.path, os.path.lexists(entry.path)
    if stat.S_ISDIR(entry.mode) and not exists:
        os.mkdir(path)
    elif stat.S_ISLNK(entry.mode) and not exists:
        os.symlink(entry.target, path)
    elif stat.S_ISREG(entry.mode) and not (exists and content.samefile(path)):
        draft = content.with_name("draft")
        try:
            draft.unlink(missing_ok=True)
            os.link(content, draft)
            os.replace(draft, path)
        except OSError:  # It is on another file system, or in a folder that cannot be written.
            if exists and filecmp.cmp(content, path, shallow=False):
                return
            if exists and os.lstat(path).st_nlink > 1:
                os.unlink(path)
            shutil.copyfile(content, path)


def _set_attributes(entry: Entry, content: Path) -> None:
    if entry.mode:
        # Only the owner can set these, so the trial could not either.
        with contextlib.suppress(PermissionError):
            now = os.lstat(entry.path)
            if now.st_mtime_ns != entry.times_ns[1]:
                os.utime(entry.path, ns=entry.times_ns, follow_symlinks=False)
            if (now.st_uid, now.st_gid) != entry.owner:
                os.chown(entry.path, *entry.owner, follow_symlinks=False)
            if now.st_mode != entry.mode:
                os.chmod(entry.path, stat.S_IMODE(entry.mode))

"""Keeps what a path held before a trial first changes it.

The journal is a folder with one entry for each path. Processes on several machines may add to it at once,
and the first entry for a path stays. A file is kept as a hard link where possible, which takes no room, and
the trial then writes to a copy of its own.
"""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from ..kernel import kernel_id

ENTRY_FILE, CONTENT_FILE, MACHINE_FILE = "entry.json", "content", "machine"
# This file is beside the journal, and stays after the journal is removed.
REMARKS_FILE = "remarks.jsonl"
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC  # the flags with which `open` can change a file
# These hold nothing that outlasts the processes that use them.
KERNELS_OWN = ("/proc/", "/sys/")
SHARED_MEMORY = re.compile(r"/dev/shm/(torch(_\d+){2,}|nccl-\w{6}|cuda\.shm\.[^/]+|sem\.[^/]+|psm_[0-9a-f]+)")
UNREACHABLE = (errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)
MAX_REMARK_BYTES = 2**16


@dataclass(frozen=True)
class Entry:
    path: str
    mode: int = 0  # 0 where nothing was there
    times_ns: tuple[int, int] = (0, 0)
    owner: tuple[int, int] = (-1, -1)
    target: str = ""  # of a symbolic link
    # For a path that may be another file on each machine, this is when the trial began. An older file is not
    # the trial's.
    new_since: float = 0.0


class OurOwn(PermissionError):
    """The trial tries to remove or change ScaleGuard's own files.

    The call may be skipped as if it succeeded.
    """

    def __init__(self, path: str) -> None:
        super().__init__(errno.EPERM, "ScaleGuard needs this during a trial run", path)


class Journal:
    """Saves paths before they change.

    Each `before_` method takes paths from `resolved`, and raises OSError to forbid the change.
    """

    def __init__(self, folder: Path) -> None:
        """`folder` holds the journal. The trial's own records lie beside it, and are not undone."""
        self.folder = Path(os.path.realpath(folder))
        self._remarks = self.folder.with_name(REMARKS_FILE)

    def create(self) -> None:
        self._remarks.unlink(missing_ok=True)
        self.folder.mkdir(mode=0o700)
        (self.folder / MACHINE_FILE).write_text(this_machine())

    def before_write(self, path: str, truncates: bool = False) -> None:
        """The file is about to be made or changed in place. With `truncates`, its content is dropped."""
        if os.path.lexists(path) and not os.access(path, os.W_OK):  # The kernel will refuse it.
            return
        status = _status(path) if self._keep(path) else None
        if status and stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
            with self._or_refuse(path):
                _detach(path, truncates)

    def before_create(self, path: str) -> None:
        """A folder or link is about to be made, which fails if the name is taken."""
        if not os.path.lexists(path):
            self._keep(path)

    def before_remove(self, path: str) -> None:
        if self.folder.is_relative_to(path):
            raise OurOwn(path)
        self.before_change(path)

    def before_change(self, path: str) -> None:
        """The name is about to be removed, or its times, mode or owner set."""
        if status := _status(path):
            if Path(path).is_relative_to(self.folder.parent) and not self._is_the_trials(path, status):
                raise OurOwn(path)
            self._keep(path)

    def before_rename(self, source: str, target: str) -> None:
        if any(self.folder.is_relative_to(path) for path in (source, target)):
            raise self.refuse(f"it would move {source}, which holds ScaleGuard's own folder")
        for old, new in ((source, target), (target, source)):  # The two may be exchanged.
            for path in _tree(old):
                self._keep(path)
                self._keep(new + path[len(old) :])

    def refuse(self, why: str) -> OSError:
        """Note the reason for the user, and return the error for the trial."""
        self.remark(f"a write was forbidden, since {why}")
        return OSError(errno.EROFS, f"ScaleGuard forbids this in a trial run, since {why}")

    def remark(self, text: str) -> None:
        with contextlib.suppress(OSError), self._remarks.open("ab") as file:
            if file.tell() < MAX_REMARK_BYTES:
                file.write(json.dumps(text).encode() + b"\n")

    def remarks(self) -> list[str]:
        with contextlib.suppress(OSError, ValueError):
            return list(dict.fromkeys(map(json.loads, self._remarks.read_bytes().splitlines())))
        return []

    @cached_property
    def _began(self) -> float:
        return (self.folder / MACHINE_FILE).stat().st_mtime

    @cached_property
    def _is_elsewhere(self) -> bool:
        return (self.folder / MACHINE_FILE).read_text() != this_machine()

    def _keep(self, path: str) -> bool:
        """Saves what `path` holds, and returns whether the journal covers that path."""
        if Path(path).is_relative_to(self.folder):
            raise self.refuse(f"it would change ScaleGuard's own folder {self.folder}")
        if (
            path.startswith(KERNELS_OWN)
            or SHARED_MEMORY.fullmatch(path)
            or self.folder.parent in Path(path).parents
        ):
            return False
        with self._or_refuse(path):
            status = _status(path)
            if status and not _can_be_kept(status):
                return False
            if self._is_elsewhere and _device_of(path) != self.folder.stat().st_dev:
                self._keep_unshared(self._home(path).with_suffix(".unshared"), path, status)
                return True
            self._add(_entry(path, status))
            # A folder's time changes with what is in it, and trainers rotate checkpoints by that.
            if (folder := _status(parent := os.path.dirname(path))) and stat.S_ISDIR(folder.st_mode):
                self._add(_entry(parent, folder))
        return True

    def _is_the_trials(self, path: str, status: os.stat_result) -> bool:
        """Whether a path beside the journal belongs to a run folder that this trial writes."""
        is_a_run = stat.S_ISDIR(status.st_mode) and Path(path) != self.folder.parent
        is_in_a_run = is_a_run or self.folder.parent not in (Path(path), Path(path).parent)
        return is_in_a_run and not Path(path).is_relative_to(self.folder) and status.st_mtime >= self._began

    def _home(self, path: str) -> Path:
        return self.folder / hashlib.sha256(os.fsencode(path)).hexdigest()

    def _keep_unshared(self, home: Path, path: str, status: os.stat_result | None) -> None:
        """Notes a path on a file system that the first machine's keeper may not see.

        The trial may create such a file, but not change an older one.
        """
        if status and not (home.exists() and status.st_mtime >= self._began):
            raise OSError(0, "on another machine, only the file system of SCALEGUARD_OUTPUT_DIR is restored")
        self._add(Entry(path, new_since=self._began), home)

    def _add(self, entry: Entry, home: Path | None = None) -> None:
        """Saves `entry` with the file's content, unless the path has an entry already."""
        if (home := home or self._home(entry.path)).exists():
            return
        (draft := self.folder / _draft_name()).mkdir()
        try:
            if stat.S_ISREG(entry.mode):
                link_or_copy(entry.path, draft / CONTENT_FILE)
            (draft / ENTRY_FILE).write_text(json.dumps(asdict(entry)))
            draft.rename(home)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not home.exists():  # Otherwise another process has been quicker.
                raise

    @contextlib.contextmanager
    def _or_refuse(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.filename == path and error.errno in UNREACHABLE:  # The trial's own call would fail too.
                raise
            raise self.refuse(f"its change to {path} could not be undone: {error.strerror}") from None


def resolved(path: str, follow: bool) -> str:
    """The absolute `path` without symbolic links. Without `follow`, its last part may be one."""
    folder, name = os.path.split(path.rstrip("/") or "/")
    return (
        os.path.realpath(path)
        if follow or name in (".", "..")
        else os.path.join(os.path.realpath(folder), name)
    )


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _entry(path: str, status: os.stat_result | None) -> Entry:
    if status is None:
        return Entry(path)
    target = os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""
    times_ns = status.st_atime_ns, status.st_mtime_ns
    return Entry(path, status.st_mode, times_ns, (status.st_uid, status.st_gid), target)


def _can_be_kept(status: os.stat_result) -> bool:
    return stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


def _tree(top: str) -> Iterator[str]:
    if os.path.lexists(top):
        yield top
    if not os.path.islink(top):
        for folder, folders, files in os.walk(top):
            yield from (os.path.join(folder, name) for name in (*folders, *files))


def _device_of(path: str) -> int:
    return next(status.st_dev for folder in Path(path).parents if (status := _status(str(folder))))


def link_or_copy(path: str, kept: Path) -> None:
    with contextlib.suppress(OSError):
        if os.access(os.path.dirname(path), os.W_OK):  # `_detach` must be able to replace the file.
            return os.link(path, kept)
    _copy(path, str(kept))


def _detach(path: str, empty: bool) -> None:
    """Put a copy in the file's place, so that writing changes neither the kept file nor its other names."""
    draft = os.path.join(os.path.dirname(path), _draft_name())
    try:
        Path(draft).touch(0o600, exist_ok=False)
        (shutil.copystat if empty else _copy)(path, draft)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _draft_name() -> str:
    """A name for a temporary file.

    An audit hook cannot use `tempfile`, which holds a lock while it opens one.
    """
    return f".scaleguard-{os.urandom(8).hex()}"


def _copy(source: str, target: str) -> None:
    if os.path.getsize(source) > shutil.disk_usage(os.path.dirname(target)).free:
        raise OSError(errno.ENOSPC, f"there is no room for a copy in {os.path.dirname(target)}")
    shutil.copy2(source, target)


def this_machine() -> str:
    """An id that is equal in two processes that see the same files under the same paths."""
    root = os.stat("/")
    return f"{kernel_id() or os.uname().nodename} {root.st_dev} {root.st_ino}"

"""The file by which a run's processes show that they are alive, and note who has left.

Rank 0 holds a lock on it, which the kernel frees however the process ends. A run that ends in order removes
the file. One that stops recording without an ending empties it, which works on a full disk too.
"""

import contextlib
import fcntl
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..kernel import kernel_id
from ..records.base import Record
from ..records.launch import Ending
from .documents import require_plain_file

PRESENCE_FILE = "presence.jsonl"
MAX_BYTES = 2**20


class Arrival(Record, frozen=True):
    rank: int
    process: int
    space: str  # Process ids are comparable between ranks on which this is equal.
    lock: str = ""  # the file that rank 0 has locked, as its machine knows it


class _Line(Record, frozen=True):
    arrival: Arrival | None = None
    departure: Ending | None = None  # Its `how` is empty for a rank that finished.


@dataclass(frozen=True)
class Notes:
    arrivals: tuple[Arrival, ...] = ()
    departures: tuple[Ending, ...] = ()  # the first one of each rank, in order

    @property
    def endings(self) -> tuple[Ending, ...]:
        return tuple(one for one in self.departures if one.how)


_held: set["Presence"] = set()


class Presence:
    """The presence file, opened and locked by rank 0."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / PRESENCE_FILE
        self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)
        _held.add(self)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX)
            lock = _identity(self._file)
        except OSError:  # Some network file systems have no locks.
            lock = ""
        with contextlib.suppress(OSError):
            os.write(self._file, _encoded(_Line(arrival=arrival(0, lock))))

    @property
    def exists(self) -> bool:
        return self._path.exists()

    def close(self, has_ending: bool) -> None:
        """Releases the file.

        It is removed if run.json says how the run ended (`has_ending`), and else emptied.
        """
        if self in _held:
            with contextlib.suppress(OSError):
                self._path.unlink() if has_ending else os.ftruncate(self._file, 0)
            self.let_go()

    def let_go(self) -> None:
        _held.remove(self)
        os.close(self._file)


def arrival(rank: int, lock: str = "") -> Arrival:
    space = ""
    with contextlib.suppress(OSError):
        space = (kernel := kernel_id()) and f"{kernel}:{os.stat('/proc/self/ns/pid').st_ino}"
    return Arrival(rank=rank, process=os.getpid(), space=space, lock=lock)


def add_note(folder: Path, note: Arrival | Ending) -> None:
    """Appends `note` to the presence file. Does nothing if the run has ended, or the write fails."""
    line = _Line(arrival=note) if isinstance(note, Arrival) else _Line(departure=note)
    with contextlib.suppress(OSError):
        file = os.open(folder / PRESENCE_FILE, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(file, _encoded(line))
        finally:
            os.close(file)


def read_notes(folder: Path) -> Notes | None:
    """The presence file's notes, or None where there is no such file.

    A line that was cut short is skipped.
    """
    path, arrivals, departures, gone = folder / PRESENCE_FILE, [], [], set[int]()
    try:
        require_plain_file(path)
        with path.open("rb") as file:
            lines = file.read(MAX_BYTES).splitlines()
    except OSError:
        return None
    for text in lines:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            line = msgspec.json.decode(text, type=_Line)
            arrivals += [line.arrival] if line.arrival else []
            if line.departure and (ranks := sorted(set(line.departure.ranks) - gone)):
                departures.append(msgspec.structs.replace(line.departure, ranks=tuple(ranks)))
                gone.update(ranks)
    return Notes(tuple(arrivals), tuple(departures))


def is_held(folder: Path, notes: Notes) -> bool | None:
    """Whether rank 0 is alive. It is None where the lock cannot tell, as on another machine or in a copy."""
    try:
        with (folder / PRESENCE_FILE).open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            # A run that has just ended in order removed or emptied the file before it released the lock.
            is_left = (folder / PRESENCE_FILE).stat().st_size > 0
            is_that_file = any(
                one.lock and one.lock == _identity(file.fileno()) for one in notes.arrivals[:1]
            )
            return False if is_left and is_that_file else None
    except OSError:
        return None


def _identity(file: int) -> str:
    """The file's kernel id, device and inode as text. It is empty where the kernel has no id."""
    status, kernel = os.fstat(file), kernel_id()
    return kernel and f"{kernel}:{status.st_dev}:{status.st_ino}"


def _encoded(line: _Line) -> bytes:
    return msgspec.json.encode(line) + b"\n"


def _let_go_in_child() -> None:
    """Closes a forked child's copy of the file, since the child shares the lock and may outlive the run."""
    for presence in list(_held):
        presence.let_go()


os.register_at_fork(after_in_child=_let_go_in_child)

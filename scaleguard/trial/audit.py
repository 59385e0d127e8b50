"""Tells the journal of a Python process's own changes to files, where the kernel cannot hold system calls."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from .journal import WRITING, Journal, resolved

# By audit event: the index of its path, and of the descriptor that this is relative to.
CREATES = {"os.mkdir": (0, 2), "os.link": (1, 3), "os.symlink": (1, 2)}
REMOVES = {"os.remove": (0, 1), "os.rmdir": (0, 1)}
ATTRIBUTES = {"os.chmod": (0, 2), "os.chown": (0, 3), "os.utime": (0, 3)}
PATHS = CREATES | REMOVES | ATTRIBUTES
EVENTS = {"open", "os.truncate", "os.rename", "sqlite3.connect", "os.system", "subprocess.Popen", *PATHS}
# What these programs do to files would go unseen.
SHELLS = {"sh", "bash", "dash", "zsh"}
FILE_TOOLS = {*SHELLS, "make", "rm", "mv", "cp", "ln", "rsync", "tar", "find"}


def require_visible(command: Sequence[str], journal: Journal) -> None:
    """Raises OSError for a command that runs a shell, or a tool that changes files."""
    names = [os.path.basename(word) for word in command]
    unseen = [name for name in names if name in SHELLS or name.endswith(".sh")]
    if unseen := unseen + [name for name in names[:1] if name in FILE_TOOLS or _is_shell_script(command[0])]:
        raise journal.refuse(f"this kernel cannot show what {unseen[0]} does to files")


def _is_shell_script(program: str) -> bool:
    """Whether `program` is a shell script.

    The PATH is not searched, since Python's launchers may be scripts.
    """
    with contextlib.suppress(OSError), open(program, "rb") as file:
        first = os.fsdecode(file.readline(200))
        return first.startswith("#!") and not SHELLS.isdisjoint(map(os.path.basename, first.split()))
    return False


class Audit:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._inside = threading.local()  # The journal's own work raises events too.

    def install(self) -> None:
        sys.addaudithook(lambda event, given: self._tell(event, given) if event in EVENTS else None)

    def into_torch(self, torch: ModuleType) -> None:
        """Wraps `torch.save`'s and TorchScript's writers, whose native code raises no audit event."""
        writer = torch._C.PyTorchFileWriter
        writer.__init__ = self._writing(writer.__init__, 1)
        for scripted in (torch._C.ScriptModule, torch._C.ScriptFunction):
            scripted.save = self._writing(scripted.save, 1)

    def into_safetensors(self, native: ModuleType) -> None:
        vars(native)["serialize_file"] = self._writing(native.serialize_file, 1)

    def _writing(self, original: Callable[..., Any], at: int) -> Callable[..., Any]:
        def write(*args: Any, **kwargs: Any) -> Any:
            path = args[at] if len(args) > at else kwargs.get("filename")
            self._tell("open", (path, None, os.O_WRONLY))
            return original(*args, **kwargs)

        return write

    def _tell(self, event: str, given: tuple[Any, ...]) -> None:
        if vars(self._inside) or (event == "open" and not given[2] & WRITING):
            return
        self._inside.event = event
        try:
            if event == "os.rename":
                self._journal.before_rename(
                    _path(given[0], given[2], False), _path(given[1], given[3], False)
                )
            elif event in ("os.system", "subprocess.Popen"):
                require_visible(["sh" if event == "os.system" else os.fsdecode(given[0])], self._journal)
            elif event in PATHS:
                at, base_at = PATHS[event]
                before = self._journal.before_create if event in CREATES else self._journal.before_change
                if not isinstance(given[at], int):
                    before(_path(given[at], given[base_at], event in ATTRIBUTES))
            elif isinstance(given[0], str | bytes | os.PathLike):
                self._journal.before_write(_path(given[0], -1, True))
        finally:
            del self._inside.event


def _path(path: Any, base: int | None, follow: bool) -> str:
    folder = os.getcwd() if base is None or base < 0 else os.readlink(f"/proc/self/fd/{base}")
    return resolved(os.path.join(folder, os.fsdecode(path)), follow)

"""What `scale` and `tune` share: a folder and an environment for their trials, and their progress."""

import contextlib
import math
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ..autostart.environment import switched_on
from ..errors import ScaleGuardError
from ..live.options import read_options, switched
from ..live.unread import unread_variables
from ..records import wording
from ..storage.listing import runs_in
from ..storage.reader import RunFolder
from ..storage.writer import new_folder
from ..trial.others import process_running, scripts
from ..trial.undo import undo_abandoned

# A log gets a line of progress at most this often.
PROGRESS_S = 10.0
INTERRUPTED = 130
# So many of the newest runs are looked at for one that is still going.
MAX_LIVE_RUNS = 32
# A trial would otherwise resume or overwrite the real job's run in these trackers.
OFFLINE = {"wandb": ("WANDB_MODE", "offline"), "clearml": ("CLEARML_OFFLINE_MODE", "1")}


class Trials:
    """The setting of a command's trials. Raises ScaleGuardError where they cannot be run safely."""

    def __init__(self, name: str, command: tuple[str, ...], timeout: float | None) -> None:
        if switched() is False:
            raise ScaleGuardError("SCALEGUARD=0 is set, so nothing would be measured")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ScaleGuardError(f"--timeout must be a positive number of seconds, not {timeout}")
        self._name, self._options = name, read_options({"hang_timeout": timeout})
        self._opening, self._due = "", 0.0
        self.timeout_s = self._options.hang_timeout
        _refuse_beside_the_real_job(command, self._options.output_dir)
        for text in (*unread_variables(), *undo_abandoned(self._options.output_dir)):
            self.say(text)
        self.folder = _new_folder(self._options.output_dir, name)

    def environment(self, steps: int) -> dict[str, str]:
        sinks = self._options.sinks or ()
        quiet = {name: value for sink, (name, value) in OFFLINE.items() if sink not in sinks}
        return {"SCALEGUARD_SINKS": "none", **quiet, **switched_on(os.environ, steps)} | {
            "SCALEGUARD_OUTPUT_DIR": str(self.folder),
            "SCALEGUARD_HANG_TIMEOUT": str(self.timeout_s),
        }

    def begin(self, opening: str, is_short: bool = False) -> None:
        """Prefixes later messages with `opening`. A short trial logs progress only after PROGRESS_S."""
        self._opening, self._due = opening, time.monotonic() + PROGRESS_S * is_short

    def say(self, text: str, end: str = "\n") -> None:
        line = wording.printable(f"scaleguard {self._name}: {self._opening}{text}")
        with contextlib.suppress(OSError):  # The terminal may have been closed.
            if sys.stderr.isatty():  # A line that is written over must not wrap.
                line = "\r\x1b[K" + (line if end else line[: shutil.get_terminal_size().columns - 1])
            print(line, end=end, file=sys.stderr, flush=True)

    def progress(self, measured: int, steps: int) -> None:
        text = f"step {measured:,} of {steps:,}" if measured else "warming up"
        if sys.stderr.isatty():
            self.say(text, end="")
        elif measured and (now := time.monotonic()) >= self._due:
            self._due = now + PROGRESS_S
            self.say(text)


def require_program(program: str) -> None:
    if not shutil.which(program):
        hint = f". Try: python {program}" * program.endswith(".py")
        raise ScaleGuardError(
            f"cannot run {program!r}: there is no such program, or it is not executable{hint}"
        )


def _refuse_beside_the_real_job(command: tuple[str, ...], output_dir: Path) -> None:

    found = [f"process {process}"] if (process := process_running(command)) else []
    for path in runs_in(output_dir)[-MAX_LIVE_RUNS:] if output_dir.is_dir() else ():
        with contextlib.suppress(ScaleGuardError):
            meta = RunFolder(path).meta
            if meta.state == "running" and not meta.endings and meta.script in scripts(command):
                found.append(f"the run {path}")
    if found:
        raise ScaleGuardError(
            f"this script is running here already, as {found[0]}. Undoing a trial would also take back what "
            "that job saves meanwhile, so wait for it, or measure in a copy of the project"
        )


def _new_folder(output_dir: Path, name: str) -> Path:

    try:
        return new_folder(output_dir, time.strftime(f"{name}-%Y%m%d-%H%M%S"))
    except OSError as error:
        raise ScaleGuardError(
            f"cannot make a folder in {output_dir}: {error.strerror}. Set SCALEGUARD_OUTPUT_DIR to another"
        ) from None


@contextlib.contextmanager
def ended_like_ctrl_c() -> Iterator[None]:
    """Has SIGTERM and SIGHUP raise KeyboardInterrupt, unless they are ignored, as under nohup."""
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield

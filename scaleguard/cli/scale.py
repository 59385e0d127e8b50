"""`scaleguard scale`."""

import contextlib
import math
import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..errors import ScaleGuardError
from ..records import wording
from ..records.meta import MAX_WORLD_SIZE
from .compare import read_share, show

if TYPE_CHECKING:
    from ..scaling.study import FailedSize
    from ..storage.reader import RunFolder

PLACEHOLDER = "{ranks}"
EXAMPLE = "scaleguard scale --ranks 1,2,4 -- torchrun --nproc_per_node={ranks} train.py"
# A log gets a line of progress at most this often.
PROGRESS_S = 10.0
INTERRUPTED = 130
# So many of the newest runs are looked at for one that is still going.
MAX_LIVE_RUNS = 32
# A trial would otherwise resume or overwrite the real job's run in these trackers.
OFFLINE = {"wandb": ("WANDB_MODE", "offline"), "clearml": ("CLEARML_OFFLINE_MODE", "1")}


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--ranks", metavar="SIZES", required=True, help="The world sizes to run: 1,2,4.")
@click.option(
    "--steps",
    type=click.IntRange(1, 10**9),
    default=50,
    show_default=True,
    metavar="N",
    help="Steps to measure at each size, after warm-up.",
)
@click.option("--json", is_flag=True, help="Print the study as JSON.")
@click.option("--html", metavar="FILE", help="Write it as a web page too.")
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    help="Give up a size that stands still this long. By default 120.",
)
@click.option(
    "--min-efficiency", metavar="SHARE", help="Exit with 1 if a size's efficiency is below this: 80% or 0.8."
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def scale(
    ranks: str,
    steps: int,
    json: bool,
    html: str | None,
    timeout: float | None,
    min_efficiency: str | None,
    command: tuple[str, ...],
) -> None:
    """Run COMMAND at several sizes, and measure how it scales.

    \b
        scaleguard scale --ranks 1,2,4 -- torchrun --nproc_per_node={ranks} train.py

    The script needs no change, and is ended after --steps steps. What it does to files is undone.
    The exit status is 1 if a size fails.
    """
    from ..autostart.environment import switched_on
    from ..live.options import read_options, switched
    from ..live.unread import unread_variables
    from ..present.study_table import print_study
    from ..scaling.study import make_study
    from ..trial.undo import undo_abandoned
    from .outputs import output_path

    sizes, floor = _sizes(ranks), read_share("--min-efficiency", min_efficiency)
    _check(command)
    if switched() is False:
        raise ScaleGuardError("SCALEGUARD=0 is set, so nothing would be measured")
    if timeout is not None and not 0 < timeout < math.inf:
        raise ScaleGuardError(f"--timeout must be a positive number of seconds, not {timeout}")
    options, page = read_options({"hang_timeout": timeout}), output_path(html) if html else None
    _refuse_beside_the_real_job(command, options.output_dir)
    for text in (*unread_variables(), *undo_abandoned(options.output_dir)):
        print(wording.printable(f"scaleguard scale: {text}"), file=sys.stderr)
    folder = _new_folder(options.output_dir)
    quiet = {name: value for sink, (name, value) in OFFLINE.items() if sink not in (options.sinks or ())}
    environ = {"SCALEGUARD_SINKS": "none", **quiet, **switched_on(os.environ, steps)} | {
        "SCALEGUARD_OUTPUT_DIR": str(folder),
        "SCALEGUARD_HANG_TIMEOUT": str(options.hang_timeout),
    }
    results = _Results(len(sizes), steps, folder, options.hang_timeout)
    interrupted = False
    try:
        with _ended_like_ctrl_c():
            for size in sizes:
                results.add(size, [word.replace(PLACEHOLDER, str(size)) for word in command], environ)
    except KeyboardInterrupt:
        interrupted = True
        results.say("interrupted; the command's processes have been ended")
        results.notes.append("The study was interrupted before it had run every size.")
    if results.runs:
        study = make_study(results.runs, results.failed, str(folder), results.notes, floor)
        show(study, print_study, json, page)
        sys.exit(INTERRUPTED if interrupted else int(bool(study.failures)))
    if interrupted:
        sys.exit(INTERRUPTED)
    raise ScaleGuardError("\n".join(["no size was measured.", *(size.sentence for size in results.failed)]))


class _Results:
    """Runs the sizes, and tells standard error how far they have come."""

    def __init__(self, sizes: int, steps: int, folder: Path, timeout_s: float) -> None:
        self.runs: list[RunFolder] = []
        self.failed: list[FailedSize] = []
        self.notes: list[str] = []
        self._sizes, self._steps, self._folder, self._timeout_s = sizes, steps, folder, timeout_s
        self._opening, self._due = "", 0.0

    def add(self, size: int, command: list[str], environ: dict[str, str]) -> None:
        from ..scaling.study import FailedSize
        from .trial import Trial

        ranks = wording.count(size, "rank")
        self._opening = f"[{len(self.runs) + len(self.failed) + 1}/{self._sizes}] {ranks}: "
        self._due = 0.0
        self.say("starting")
        trial = Trial(size, self._steps, self._folder, self._timeout_s)
        outcome = trial.run(command, environ, self._progress)
        if outcome.run is None:
            self.failed.append(FailedSize(ranks=size, reason=outcome.remark, log=str(trial.log)))
            self.say(f"failed: {outcome.remark}")
            return
        self.runs.append(outcome.run)
        self.notes += [f"On {ranks}, {outcome.remark}."] * bool(outcome.remark)
        self.say("done")

    def say(self, text: str, end: str = "\n") -> None:
        clear = "\r\x1b[K" * sys.stderr.isatty()
        with contextlib.suppress(OSError):  # The terminal may have been closed.
            line = wording.printable(f"scaleguard scale: {self._opening}{text}")
            print(clear + line, end=end, file=sys.stderr, flush=True)

    def _progress(self, measured: int) -> None:
        text = f"step {measured:,} of {self._steps:,}" if measured else "warming up"
        if sys.stderr.isatty():
            self.say(text, end="")
        elif measured and (now := time.monotonic()) >= self._due:
            self._due = now + PROGRESS_S
            self.say(text)


def _sizes(text: str) -> list[int]:
    words = re.findall(r"[^,\s]+", text)
    if not words or not all(re.fullmatch("[0-9]{1,9}", w) and 0 < int(w) <= MAX_WORLD_SIZE for w in words):
        raise ScaleGuardError(
            f"--ranks takes numbers from 1 to {MAX_WORLD_SIZE:,}, as in 1,2,4, not {text!r}"
        )
    return list(dict.fromkeys(map(int, words)))


def _check(command: tuple[str, ...]) -> None:
    if not command:
        raise ScaleGuardError(f"scale needs a command, as in: {EXAMPLE}")
    if not any(PLACEHOLDER in word for word in command):
        raise ScaleGuardError(
            f"the command has no {PLACEHOLDER}, so every size would be the same run. Put it where the number "
            f"of ranks goes, as in: {EXAMPLE}"
        )
    if PLACEHOLDER not in command[0] and not shutil.which(command[0]):
        raise ScaleGuardError(f"cannot run {command[0]!r}: there is no such program, or it is not executable")


def _refuse_beside_the_real_job(command: tuple[str, ...], output_dir: Path) -> None:
    from ..storage.reader import RunFolder, runs_in
    from ..trial.others import process_running, scripts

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


def _new_folder(output_dir: Path) -> Path:
    from ..storage.writer import new_folder

    try:
        return new_folder(output_dir, time.strftime("scale-%Y%m%d-%H%M%S"))
    except OSError as error:
        raise ScaleGuardError(
            f"cannot make a folder in {output_dir}: {error.strerror}. Set SCALEGUARD_OUTPUT_DIR to another"
        ) from None


@contextlib.contextmanager
def _ended_like_ctrl_c() -> Iterator[None]:
    """Has SIGTERM and SIGHUP raise KeyboardInterrupt, unless they are ignored, as under nohup."""
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield

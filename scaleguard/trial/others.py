"""Finds the real job, if it runs beside a trial. Undoing the trial would undo that job's checkpoints too."""

import contextlib
import os
from collections.abc import Sequence

import psutil


def process_running(command: Sequence[str]) -> int | None:
    """The id of another Python process that runs one of the command's scripts in this folder."""
    own, here = psutil.Process(), os.getcwd()
    ours = {own.pid, *(parent.pid for parent in own.parents())}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid in ours or process.cwd() != here:
                continue
            words = process.cmdline()
            if (
                words
                and os.path.basename(words[0]).startswith("python")
                and scripts(words) & scripts(command)
            ):
                return process.pid
    return None


def scripts(command: Sequence[str]) -> set[str]:
    return {os.path.basename(word) for word in command if word.endswith(".py")}

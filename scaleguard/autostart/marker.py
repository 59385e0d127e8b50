"""Detects whether a command has trained, by a marker folder that the first process to train removes."""

import os
import sys
from pathlib import Path

from ..paths import GIT_IGNORE

# These hold the folder's path, and the id of the command's first process.
MARKER, FIRST_PROCESS = "SCALEGUARD_UNTRAINED", "SCALEGUARD_FIRST_PROCESS"
PREFIX = ".scaleguard-untrained-"
NOTHING_TRAINED = (
    "scaleguard run: the command trained nothing that ScaleGuard could see, so nothing was measured."
)


def remove_marker() -> bool:
    """Removes the marker folder, and returns whether it was this call that removed it."""
    path = os.environ.get(MARKER, "")
    if not os.path.basename(path).startswith(PREFIX):
        return False
    try:
        Path(path, GIT_IGNORE).unlink(missing_ok=True)
        os.rmdir(path)
    except OSError:
        return False
    return True


def say_if_nothing_trained() -> None:
    if remove_marker():
        print(NOTHING_TRAINED, file=sys.stderr, flush=True)

"""Lists the runs in a folder in the order of their start, whatever their folders are called."""

import contextlib
import os
import re
from datetime import datetime, timezone
from itertools import takewhile
from pathlib import Path

from msgspec import Struct

from ..errors import ScaleGuardError
from .documents import read_document
from .writer import META_FILE

# ScaleGuard names a run's folder by its start in UTC: the date, the time, and mostly the milliseconds.
RUN_NAME = re.compile(r"(\d{8}-\d{6})(?:$|-(\d{3})?)")


class _Start(Struct):
    started: str = ""
    began_at: float = 0.0


def start_of(started: str, began_at: float = 0.0) -> float:
    """Seconds since 1970 from the two fields of a run's metadata, or 0 where they do not say."""
    try:
        return began_at or datetime.fromisoformat(started.replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        return 0.0


def name_order(name: str) -> str:
    """Sorts runs that began at the same time. Numbers are padded, so that run 10 comes after run 2."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)


def newest_first(parent: Path) -> list[Path]:
    """Everything directly under `parent`. What is not a run comes last."""
    return sorted(parent.iterdir(), key=lambda path: (started_at(path), name_order(path.name)), reverse=True)


def runs_in(parent: Path) -> list[Path]:
    """The run folders directly under `parent`, oldest first."""
    try:
        return [path for path in newest_first(parent) if os.path.exists(path / META_FILE)][::-1]
    except OSError as error:
        raise ScaleGuardError(f"cannot read {parent}: {error.strerror}") from None


def newer_without_meta(parent: Path, newest: Path | None) -> Path | None:
    """The folder of a run that began after `newest`, but that has no metadata."""
    for path in takewhile(lambda path: path != newest, newest_first(parent)):
        if RUN_NAME.match(path.name) and path.is_dir() and not (path / META_FILE).exists():
            return path
    return None


def started_at(folder: Path) -> float:
    """When a run began, in seconds since 1970, or 0 where that cannot be read.

    Only a renamed folder has its metadata read, so that a job among thousands of runs starts quickly.
    """
    if stamp := RUN_NAME.match(folder.name):
        with contextlib.suppress(ValueError):
            second = datetime.strptime(stamp[1], "%Y%m%d-%H%M%S").replace(tzinfo=timezone.utc)
            return second.timestamp() + int(stamp[2] or 0) / 1000
    with contextlib.suppress(ScaleGuardError):
        start = read_document(folder / META_FILE, _Start)
        return start_of(start.started, start.began_at)
    return 0.0

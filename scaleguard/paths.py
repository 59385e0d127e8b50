"""Turns a path as a user typed it into a local one, and keeps our folders out of the user's repository."""

import contextlib
import os
import re
from pathlib import Path

from .errors import ScaleGuardError

GIT_IGNORE = ".gitignore"
# `Path("s3://bucket")` keeps only one slash. A single letter before the colon is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/+")


def as_url(path: str | os.PathLike[str]) -> str | None:
    """The URL that `path` stands for, such as s3://bucket/logs, or None where it is local."""
    text = os.fspath(path)
    found = _URL.match(text)
    return f"{found[1]}://{text[found.end() :]}" if found and found[1] != "file" else None


def local_path(path: str | os.PathLike[str]) -> Path:
    """`path` with `~` expanded. A URL raises ScaleGuardError, so that it never becomes a local folder."""
    if url := as_url(path):
        raise ScaleGuardError(
            f"{url} is a URL, and ScaleGuard reads and writes only local files here: use a local or mounted "
            "path, and copy to or from the store yourself"
        )
    return Path(os.path.expanduser(re.sub(r"^file:(//)?(?=/|~)", "", os.fspath(path))))


def hide_from_git(folder: Path) -> None:
    """Have Git ignore a folder of ours and all in it, since a job may insist on a clean tree."""
    with contextlib.suppress(OSError):  # A full disk is reported later, when the records are written.
        (folder / GIT_IGNORE).write_text("*\n")

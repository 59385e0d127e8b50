"""Where a command's RUN comes from."""

import os
from pathlib import Path

from ..integrations.clearml import fetch
from ..storage.reader import RunFolder
from ..storage.writer import META_FILE


def open_run(text: str) -> RunFolder:
    """A run folder or a folder of runs; or ClearML's task id, offline session or records artifact."""
    return RunFolder(_from_clearml(text) or text)


def _from_clearml(text: str) -> Path | None:
    path = Path(os.path.expanduser(text))
    if fetch.TASK_ID.fullmatch(text) and not os.path.exists(path):
        return fetch.from_task(text)
    if os.path.isfile(path / fetch.SESSION_FILE) and not os.path.exists(path / META_FILE):
        return fetch.from_session(path)
    if path.suffix == ".zip" and os.path.isfile(path):
        return fetch.from_archive(path, path.stem)
    return None

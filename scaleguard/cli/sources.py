"""Resolves a command's RUN argument to a run folder."""

import os
from pathlib import Path

from ..errors import ScaleGuardError

# mypy knows this package only by its folder, integrations/.
from ..integrations.clearml import fetch  # type: ignore[import-not-found,unused-ignore]
from ..paths import local_path
from ..records.meta import DEFAULT_OUTPUT_DIR
from ..storage.listing import runs_in
from ..storage.reader import RunFolder
from ..storage.writer import META_FILE


class UnpackedRun(RunFolder):
    """A run from ClearML. Its folder is gone when the command ends."""

    def __init__(self, path: Path, may_go_on: bool = True) -> None:
        self.copied_every_s = fetch.LONGEST_UPLOAD_PAUSE_S if may_go_on else None
        super().__init__(path)


def open_run(text: str) -> RunFolder:
    """A run folder or a folder of runs; or ClearML's task id, offline session or records artifact."""
    path = local_path(text)
    if fetch.TASK_ID.fullmatch(text) and not os.path.exists(path):
        return UnpackedRun(*fetch.from_task(text))
    if os.path.isfile(path / fetch.SESSION_FILE) and not os.path.exists(path / META_FILE):
        return UnpackedRun(fetch.from_session(path))
    if path.suffix == ".zip" and os.path.isfile(path):
        return UnpackedRun(fetch.from_archive(path, path.stem))
    return RunFolder(local_run(text))


def local_run(text: str) -> Path:
    """The path of a run or of a folder of runs. Findings and comparisons call a run by its folder's name."""
    path = local_path(text)
    if not os.path.exists(path):
        if os.path.exists(DEFAULT_OUTPUT_DIR / path / META_FILE):
            return DEFAULT_OUTPUT_DIR / path
        if path == Path(DEFAULT_OUTPUT_DIR):
            raise ScaleGuardError(f"{path} does not exist here: name a run folder, or the job's output_dir")
    return path


def open_runs(text: str) -> RunFolder | Path:
    """Like `open_run`, but returns the path of a folder of runs instead of opening its newest."""
    path = local_path(text)
    is_parent = os.path.isdir(path) and not os.path.exists(path / META_FILE) and runs_in(path)
    return path if is_parent else open_run(text)

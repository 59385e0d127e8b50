"""Where a command's RUN comes from."""

import os
from pathlib import Path

from ..errors import ScaleGuardError

# mypy knows this package only by its folder, integrations/.
from ..integrations.clearml import fetch  # type: ignore[import-not-found,unused-ignore]
from ..paths import local_path
from ..records.meta import DEFAULT_OUTPUT_DIR
from ..storage.reader import RunFolder
from ..storage.writer import META_FILE


class UnpackedRun(RunFolder):
    """A run from ClearML. Its folder is gone when the command ends."""


def open_run(text: str) -> RunFolder:
    """A run folder or a folder of runs; or ClearML's task id, offline session or records artifact."""
    path = local_path(text)
    if fetch.TASK_ID.fullmatch(text) and not os.path.exists(path):
        return UnpackedRun(fetch.from_task(text))
    if os.path.isfile(path / fetch.SESSION_FILE) and not os.path.exists(path / META_FILE):
        return UnpackedRun(fetch.from_session(path))
    if path.suffix == ".zip" and os.path.isfile(path):
        return UnpackedRun(fetch.from_archive(path, path.stem))
    if not os.path.exists(path):
        # Findings and comparisons call a run by its folder's name.
        if os.path.exists(DEFAULT_OUTPUT_DIR / path / META_FILE):
            return RunFolder(DEFAULT_OUTPUT_DIR / path)
        if path == Path(DEFAULT_OUTPUT_DIR):
            raise ScaleGuardError(f"{path} does not exist here: name a run folder, or the job's output_dir")
    return RunFolder(text)


def open_runs(text: str) -> RunFolder | Path:
    """Like `open_run`, but a folder of runs stays one."""
    run, path = open_run(text), local_path(text)
    return path if run.path.parent == path else run

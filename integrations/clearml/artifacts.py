"""Uploads the report and the run's records to a task.

A replaced artifact's file stays on the server unless the new one has its name. So each artifact has one file
name, and a task never holds more than three files of ours.
"""

import contextlib
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import msgspec

from scaleguard import Update

RECORDS, REPORT, PAGE = "scaleguard-records", "scaleguard-report", "scaleguard-report-html"

# By task and artifact, the file that ClearML was last given. ClearML deletes it once it is sent.
_staged: dict[tuple[str, str], Path] = {}
# The folders of this many runs are searched for files that still wait.
LATEST_RUNS = 16


def upload_records(task: Any, update: Update) -> int:
    """Uploads the run's records as a zip, and returns the number of bytes."""

    def write(file: IO[bytes]) -> None:
        # The archive is not compressed, since the records already are.
        with zipfile.ZipFile(file, "w", strict_timestamps=False) as packed:
            for path in update.record_files():
                with contextlib.suppress(FileNotFoundError):  # A live run has just merged it into another.
                    packed.write(path, path.name)

    if update.report.run_dir is None:
        return 0
    return _upload(task, update, RECORDS, ".zip", write, f"scaleguard report {task.id}")


def upload_report(task: Any, update: Update) -> int:
    verdict = update.report.verdict
    sent = _upload(
        task, update, REPORT, ".json", lambda file: file.write(msgspec.json.encode(update.report)), verdict
    )
    return sent + _upload(
        task, update, PAGE, ".html", lambda file: update.write_page(file, figures=update.final), verdict
    )


def _upload(
    task: Any, update: Update, name: str, suffix: str, write: Callable[[IO[bytes]], object], preview: str
) -> int:
    earlier = _staged.get((task.id, name))
    waiting = [earlier] if earlier and earlier.exists() else []
    if waiting and not update.final:
        return 0
    run_dir = Path(update.report.run_dir or tempfile.mkdtemp(prefix="scaleguard-"))
    within = Path(f".upload-{Path(task.id).name}", f"{name}{suffix}")
    if update.final and update.report.run_dir:  # Another process may have run just before, in the same task.
        latest = sorted(run_dir.parent.iterdir())[-LATEST_RUNS:]
        waiting = list({*waiting, *filter(os.path.exists, (folder / within for folder in latest))})
    path = run_dir / within
    path.parent.mkdir(exist_ok=True)
    if path in waiting:
        path = Path(tempfile.mkdtemp(dir=path.parent)) / path.name
    with path.open("wb") as file:
        write(file)
    for other in waiting:
        # ClearML may send the files at the same time, and then any may be the one that stays.
        os.replace(shutil.copyfile(path, f"{other}.tmp"), other)
    size, _staged[task.id, name] = path.stat().st_size, path
    task.upload_artifact(name, path, delete_after_upload=True, preview=preview)
    return size

"""Uploads the report and the run's records to a task."""

import contextlib
import zipfile
from pathlib import Path
from typing import Any

import msgspec

from scaleguard import Update

RECORDS, REPORT, PAGE = "scaleguard-records", "scaleguard-report", "scaleguard-report-html"


def upload_records(task: Any, update: Update) -> None:
    if (archive := _staged(update, "records", ".zip")) is None:
        return
    # Not compressed: the records already are.
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as packed:
        for path in update.record_files():
            with contextlib.suppress(FileNotFoundError):  # a live run has just merged it into another
                packed.write(path, path.name)
    task.upload_artifact(RECORDS, archive, delete_after_upload=True, preview=f"scaleguard report {task.id}")


def upload_report(task: Any, update: Update) -> None:
    task.upload_artifact(
        REPORT,
        update.report,
        serialization_function=msgspec.json.encode,
        extension_name=f".{_edition(update)}.json",
        delete_after_upload=True,
        preview=update.report.verdict,
    )
    if page := _staged(update, "report", ".html"):
        with page.open("wb") as file:
            update.write_page(file)
        task.upload_artifact(PAGE, page, delete_after_upload=True, preview=update.report.verdict)


def _edition(update: Update) -> str:
    """Part of a file's name on the server, where uploads during a run then replace each other.

    ClearML uploads in no fixed order, so a run's last files, and the next run's, need other names.
    """
    name = Path(update.report.run_dir).name if update.report.run_dir else "run"
    return name if update.final else f"{name}-so-far"


def _staged(update: Update, stem: str, suffix: str) -> Path | None:
    """Where a file waits until ClearML has sent and deleted it. None while the one before still waits."""
    if update.report.run_dir is None:
        return None
    path = Path(update.report.run_dir) / f"scaleguard-{stem}.{_edition(update)}{suffix}"
    return path if update.final or not path.exists() else None

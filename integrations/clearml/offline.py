"""Keeps what a child rank set on an offline task.

Offline, each process writes its own copy of the task over the session's task.json, and the parent writes
last. So a child leaves a note in the session, and the parent applies that as it exits.
"""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

SESSION_FILE = "task.json"
# ClearML leaves "pid:task id" of the process that made the task to its children.
MASTER_VARIABLE = "CLEARML_PROC_MASTER_ID"
ARTIFACT_PREFIX = "scaleguard-"


def leave_note(task: Any, removed_tags: set[str]) -> None:
    """In a child process, saves a copy of the stored offline task for the parent to merge."""
    parent = os.environ.get(MASTER_VARIABLE, "").partition(":")[0]
    if task.is_offline() and parent.isdecimal():
        session = Path(task.get_offline_mode_folder())
        note = session / _note_name(int(parent))
        if int(parent) == os.getpid():
            note.unlink(missing_ok=True)  # The parent's own run is the later one.
        else:
            stored = json.loads((session / SESSION_FILE).read_bytes())
            note.write_text(json.dumps({"task": stored, "removed_tags": sorted(removed_tags)}))


def apply_notes() -> None:
    """Merges the children's notes into the offline task at exit, before or after ClearML's own handler."""
    if (clearml := sys.modules.get("clearml")) is None:
        return
    for note in clearml.config.get_offline_dir().glob(f"*/{_note_name(os.getpid())}"):
        session = Path(note.parent)
        with contextlib.suppress(OSError, ValueError):  # A process that was killed may have left half a file.
            _merge(json.loads(note.read_bytes()), session / SESSION_FILE)
            note.unlink()
            if Path(f"{session}.zip").exists():
                shutil.make_archive(str(session), "zip", session)
            elif task := clearml.Task.current_task():
                task.reload()


def _merge(note: dict[str, Any], path: Path) -> None:
    task, childs = json.loads(path.read_bytes()), note["task"]
    kept = [tag for tag in task.get("tags") or () if tag not in note["removed_tags"]]
    task["tags"] = list(dict.fromkeys([*kept, *(childs.get("tags") or ())]))
    ours = [one for one in _artifacts(childs) if one["key"].startswith(ARTIFACT_PREFIX)]
    artifacts = {one["key"]: one for one in (*_artifacts(childs), *_artifacts(task), *ours)}
    task["execution"] = (task.get("execution") or {}) | {"artifacts": list(artifacts.values())}
    path.write_text(json.dumps(task))


def _artifacts(task: dict[str, Any]) -> list[dict[str, Any]]:
    return (task.get("execution") or {}).get("artifacts") or []


def _note_name(parent_pid: int) -> str:
    return f"scaleguard-for-{parent_pid}.json"

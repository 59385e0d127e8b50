"""Gets a run's records back from a ClearML task or an offline session."""

import atexit
import contextlib
import fnmatch
import importlib.util
import json
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from scaleguard.background import within
from scaleguard.errors import ScaleGuardError
from scaleguard.storage.documents import MAX_JSON_BYTES
from scaleguard.storage.writer import META_FILE, RECORD_FILES

from .artifacts import RECORDS

TASK_ID = re.compile(r"(offline-)?[0-9a-f]{32}")
SESSION_FILE = "task.json"
# ClearML itself would go on trying for hours.
SERVER_TIMEOUT_S = 20.0
# Sixty times the default cap of a run folder.
MAX_RECORDS_BYTES = 16 * 2**30
_BAD_ZIP = (OSError, EOFError, RuntimeError, NotImplementedError, zipfile.BadZipFile, zlib.error)


def from_task(task_id: str, timeout_s: float = SERVER_TIMEOUT_S) -> Path:
    """Download the run of a task into a folder that lasts as long as this process."""
    if importlib.util.find_spec("clearml") is None:
        raise ScaleGuardError(
            f"{task_id} looks like a ClearML task id, which needs ClearML: pip install clearml"
        )
    # ClearML prints its progress, and standard output may be carrying JSON.
    with contextlib.redirect_stdout(sys.stderr):
        if task_id.startswith("offline-"):
            from clearml.config import get_offline_dir

            if not (session := Path(get_offline_dir(task_id))).is_dir():
                raise ScaleGuardError(f"ClearML's offline session {task_id} is not in {session.parent}")
            return from_session(session)
        try:
            if (artifact := _artifacts(task_id, timeout_s).get(RECORDS)) is None:
                raise ScaleGuardError(_no_records(f"ClearML task {task_id}"))
            # A live run replaces the file under the same address, so ClearML's cache may be behind.
            archive = artifact.get_local_copy(extract_archive=False, raise_on_error=True, force_download=True)
        except TimeoutError:
            raise ScaleGuardError(f"the ClearML server did not answer within {timeout_s:g} s") from None
        except ScaleGuardError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split()) or type(error).__name__
            raise ScaleGuardError(f"cannot get ClearML task {task_id}: {cause}") from None
    return from_archive(Path(archive), task_id)


def from_session(session: Path) -> Path:
    """Unpack the run of an offline session's folder, wherever that has been copied to."""
    try:
        files = [str(path) for path in session.glob(f"data/**/{RECORDS}/*")]
        archive = _latest_records((session / SESSION_FILE).read_bytes(), files, session)
    except OSError as error:
        raise ScaleGuardError(f"cannot read {session}: {error.strerror}") from None
    return from_archive(Path(archive), session.resolve().name)


def from_archive(archive: Path, name: str) -> Path:
    """Unpack the records artifact, or the zip that ClearML makes of an offline session."""
    try:
        with zipfile.ZipFile(archive) as packed:
            if SESSION_FILE not in packed.namelist():
                return _unpack(archive, name, str(archive))
            with packed.open(SESSION_FILE) as file:
                inner = _latest_records(file.read(MAX_JSON_BYTES), packed.namelist(), archive)
            with packed.open(inner) as records:
                return _unpack(records, name, str(archive))
    except _BAD_ZIP as error:
        raise ScaleGuardError(f"cannot unpack {archive}: {error}") from None


def _latest_records(task_json: bytes, files: list[str], session: Path) -> str:
    """Which of `files` the task's artifact stands for. Its address is that of the machine it ran on."""
    try:
        artifacts = json.loads(task_json).get("execution", {}).get("artifacts") or []
        uris = [artifact["uri"] for artifact in artifacts if artifact["key"] == RECORDS]
        names = {Path(spelling).name for uri in uris for spelling in (uri, unquote(uri))}
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ScaleGuardError(f"{SESSION_FILE} in {session} is not a ClearML task: {error}") from None
    uploaded = [file for file in files if Path(file).match(f"{RECORDS}/*.zip")]
    if not uploaded:
        raise ScaleGuardError(_no_records(f"the ClearML offline session {session}"))
    # Offline, the parent process overwrites the list of artifacts that a child made. Then the name decides:
    # it begins with the time, and a run's last upload sorts after its earlier ones.
    return max(uploaded, key=lambda file: (Path(file).name in names, Path(file).name))


def _unpack(archive: Path | IO[bytes], name: str, source: str) -> Path:
    with zipfile.ZipFile(archive) as packed:
        members = [
            info
            for info in packed.infolist()
            if not re.search(r"[/\\]", info.filename)
            and any(fnmatch.fnmatch(info.filename, own) for own in RECORD_FILES)
        ]
        if META_FILE not in (info.filename for info in members):
            raise ScaleGuardError(f"{source} holds no ScaleGuard run: there is no {META_FILE} at its top")
        if (size := sum(info.file_size for info in members)) > MAX_RECORDS_BYTES:
            raise ScaleGuardError(f"{source} unpacks to {size} bytes; the limit is {MAX_RECORDS_BYTES}")
        scratch = tempfile.mkdtemp(prefix="scaleguard-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        folder = Path(scratch) / (name.strip(".") or "run")
        packed.extractall(folder, members)
    return folder


def _artifacts(task_id: str, timeout_s: float) -> Any:
    from clearml import Task

    return within(timeout_s, lambda: Task.get_task(task_id=task_id).artifacts)


def _no_records(source: str) -> str:
    return f"{source} has no artifact named {RECORDS}: it ran without ScaleGuard, or has not uploaded it yet"

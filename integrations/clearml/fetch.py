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
from scaleguard.records import wording
from scaleguard.storage.documents import MAX_JSON_BYTES
from scaleguard.storage.writer import META_FILE, RECORD_FILES

from .artifacts import RECORDS
from .offline import SESSION_FILE

TASK_ID = re.compile(r"(offline-)?[0-9a-f]{32}")
# ClearML itself would go on trying for hours.
SERVER_TIMEOUT_S = 20.0
# A live run uploads its records every hour, and less often once they are large.
LONGEST_UPLOAD_PAUSE_S = 86_400.0
ENDED_BADLY = ("failed", "stopped")
# Sixty times the default cap of a run folder.
MAX_RECORDS_BYTES = 16 * 2**30
MAX_NAME_BYTES, SHORT_ID_LENGTH = 200, 6
_BAD_ZIP = (OSError, EOFError, RuntimeError, NotImplementedError, zipfile.BadZipFile, zlib.error)


def from_task(task_id: str, timeout_s: float = SERVER_TIMEOUT_S) -> tuple[Path, bool]:
    """Download a task's run into a folder that lasts as long as this process, and say if it may go on."""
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
            return from_session(session), True
        try:
            task = _task(task_id, timeout_s)
            if (artifact := task.artifacts.get(RECORDS)) is None:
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
    return from_archive(Path(archive), task.name, task_id), task.data.status not in ENDED_BADLY


def from_session(session: Path) -> Path:
    """Unpack the run of an offline session's folder, wherever that has been copied to."""
    try:
        files = [str(path) for path in session.glob(f"data/**/{RECORDS}/*")]
        archive, name = _latest_records((session / SESSION_FILE).read_bytes(), files, session)
    except OSError as error:
        raise ScaleGuardError(f"cannot read {session}: {error.strerror}") from None
    return from_archive(Path(archive), name, session.resolve().name)


def from_archive(archive: Path, name: str, task_id: str = "") -> Path:
    """Unpack the records artifact, or the zip that ClearML makes of an offline session.

    The folder is called `name`, or after the session's task. Commands call a run by its folder.
    """
    try:
        with zipfile.ZipFile(archive) as packed:
            if SESSION_FILE not in packed.namelist():
                return _unpack(archive, _folder_name(name, task_id), str(archive))
            with packed.open(SESSION_FILE) as file:
                inner, task_name = _latest_records(file.read(MAX_JSON_BYTES), packed.namelist(), archive)
            with packed.open(inner) as records:
                return _unpack(records, _folder_name(task_name, name), str(archive))
    except _BAD_ZIP as error:
        raise ScaleGuardError(f"cannot unpack {archive}: {error}") from None


def _latest_records(task_json: bytes, files: list[str], session: Path) -> tuple[str, str]:
    """The file among `files` that is the task's records artifact, and the task's name.

    Files are matched by name, since the artifact's address is a path on the machine that ran the task.
    """
    try:
        task = json.loads(task_json)
        artifacts = task.get("execution", {}).get("artifacts") or []
        uris = [artifact["uri"] for artifact in artifacts if artifact["key"] == RECORDS]
        names = {Path(spelling).name for uri in uris for spelling in (uri, unquote(uri))}
    except (ValueError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ScaleGuardError(f"{SESSION_FILE} in {session} is not a ClearML task: {error}") from None
    uploaded = [file for file in files if Path(file).match(f"{RECORDS}/*.zip")]
    if not uploaded:
        raise ScaleGuardError(_no_records(f"the ClearML offline session {session}"))
    # A session of the first release has several, and may not list them. Their names then sort by time.
    latest = max(uploaded, key=lambda file: (Path(file).name in names, Path(file).name))
    return latest, str(task.get("name") or "")


def _folder_name(name: str, task_id: str) -> Path:
    """The path "<start of the id>/<name>". `compare` may show the id where two tasks have the same name."""

    def part(text: str) -> str:
        plain = wording.printable(text).replace("/", "\u2215").replace("\n", " ")
        return plain.encode()[:MAX_NAME_BYTES].decode(errors="ignore").strip(". ")

    return Path(
        part(task_id.removeprefix("offline-")[:SHORT_ID_LENGTH]), part(name) or part(task_id) or "run"
    )


def _unpack(archive: Path | IO[bytes], name: Path, source: str) -> Path:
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
        folder = Path(scratch) / name
        packed.extractall(folder, members)
    return folder


def _task(task_id: str, timeout_s: float) -> Any:
    from clearml import Task

    return within(timeout_s, lambda: Task.get_task(task_id=task_id))


def _no_records(source: str) -> str:
    return f"{source} has no artifact named {RECORDS}: it ran without ScaleGuard, or has not uploaded it yet"

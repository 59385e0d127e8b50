"""The runs that the tab can show: run folders under --logdir, and those that event files point to."""

import contextlib
import itertools
import os
import posixpath
import threading
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from tensorboard.data.provider import RunTagFilter

from scaleguard.diagnose.stored import diagnose_folder
from scaleguard.errors import ScaleGuardError
from scaleguard.present.view import View, run_view
from scaleguard.records.launch import DIED, SILENT, UNRECORDED
from scaleguard.records.report import RESULT_FORMAT
from scaleguard.storage.documents import read_document
from scaleguard.storage.fate import Fate, fate_of, last_heard
from scaleguard.storage.listing import name_order, start_of
from scaleguard.storage.reader import RunFolder
from scaleguard.storage.segments import segment_paths
from scaleguard.storage.writer import META_FILE, REPORT_FILE

from .entries import ORIGIN_TAG, PULSE_TAG, VIEW_TAG, Moment, Origin, Pulse
from .tab import PLUGIN_NAME

# --logdir may be a project with a data set in it. Folders are searched level by level, up to this many.
MAX_SEARCHED_FOLDERS = 20_000
# Work is done again only after this many times its duration, so a huge live run cannot take a whole core.
REST_FACTOR = 4
MAX_KEPT_VIEWS = 8
STATES = {DIED: "died", SILENT: "silent", UNRECORDED: "unrecorded"}
# This is twenty times the view of the largest run.
MAX_VIEW_BYTES = 8 * 2**20

Asker = tuple[Any, str]  # TensorBoard's request context and experiment


@dataclass(frozen=True)
class Entry:
    """A run's folder where that is at hand, or else the TensorBoard run that holds copies of its view."""

    order: tuple[float, str]  # its start, and then its folder's name
    given_name: str = ""
    folder: Path | None = None
    logged_as: str = ""
    started: str | None = None


class _Stored(msgspec.Struct):
    """The part of a run's metadata that lists it, and says whether it is live."""

    name: str = ""
    started: str = ""
    began_at: float = 0.0
    state: str = "running"
    heard_at: Moment = 0.0


@dataclass(frozen=True)
class _Kept:
    view: View
    files: object
    rest_until: float


class RunList:
    def __init__(self, roots: dict[Path, str], data_provider: Any) -> None:
        self._roots, self._provider = roots, data_provider
        self._found: dict[Path, str] = {}
        self._search_after = 0.0
        self._kept: dict[Path, _Kept] = {}
        self._metadata: dict[Path, tuple[object, _Stored]] = {}  # with the state of the file it was read from
        self._diagnosing = threading.Lock()

    def folders(self) -> dict[Path, str]:
        """The run folders under the roots, with their names."""
        if (began := time.monotonic()) >= self._search_after:
            self._found = {
                folder.resolve(): posixpath.join(
                    prefix, (folder.relative_to(root).as_posix() if folder != root else root.name)
                )
                for root, prefix in self._roots.items()
                for folder in _run_folders(root)
            }
            self._search_after = _rest_until(began)
        return self._found

    def runs(self, asker: Asker) -> dict[str, Entry]:
        """By name, newest first. A run that is found both ways is listed once."""
        folders = self.folders()
        entries = {name: self._entry(folder) for folder, name in folders.items()}
        for run, content in self._latest(asker, ORIGIN_TAG).items():
            try:
                origin = msgspec.json.decode(content, type=Origin)
            except msgspec.DecodeError:
                continue
            if (folder := self._locate(run, origin)) not in folders:
                entries[posixpath.join(run[:-1], origin.name) if posixpath.basename(run) == "." else run] = (
                    Entry(
                        (start_of(origin.started), name_order(origin.name)),
                        origin.given_name,
                        folder,
                        run,
                        origin.started,
                    )
                )
        return dict(sorted(entries.items(), key=lambda item: item[1].order, reverse=True))

    def view(self, entry: Entry, asker: Asker) -> View:
        if entry.folder and (view := self._diagnosed(entry.folder, entry.started)):
            return view
        content = self._latest(asker, VIEW_TAG, entry.logged_as).get(entry.logged_as)
        if content is None:
            raise ScaleGuardError("This run's folder is not here. Serve the folder that holds its run.json.")
        return read_view(content)

    def pulse(self, entry: Entry, asker: Asker) -> Pulse | None:
        """The run's last sign of life. It is read anew each time, whereas a large run's view may be old."""
        with contextlib.suppress(ScaleGuardError, OSError):
            if entry.folder:
                stored = self._stored(entry.folder)
                if entry.started in (None, stored.started):
                    heard_at, fate = _fate(entry.folder, stored)
                    hows = {ending.how for ending in fate.endings}
                    state = next((STATES[how] for how in STATES if how in hows), fate.state)
                    return Pulse(state=state, heard_at=heard_at)
        with contextlib.suppress(KeyError, msgspec.DecodeError):
            return msgspec.json.decode(
                self._latest(asker, PULSE_TAG, entry.logged_as)[entry.logged_as], type=Pulse
            )
        return None

    def _entry(self, folder: Path) -> Entry:
        try:
            stored = self._stored(folder)
        except (ScaleGuardError, OSError):
            return Entry((0.0, name_order(folder.name)), folder=folder)
        return Entry(
            (start_of(stored.started, stored.began_at), name_order(folder.name)), stored.name, folder
        )

    def _stored(self, folder: Path) -> _Stored:
        """The run's metadata. The tab polls every few seconds, so the file is read only after a change."""
        stat = (folder / META_FILE).stat()
        state, known = (stat.st_ino, stat.st_mtime_ns, stat.st_size), self._metadata.get(folder)
        if known is None or known[0] != state:
            known = self._metadata[folder] = state, read_document(folder / META_FILE, _Stored)
        return known[1]

    def _files(self, folder: Path) -> object:
        """A value that changes whenever the run's files or its state do."""
        try:
            stats = [path.stat() for path in (folder / META_FILE, *segment_paths(folder))]
            _, fate = _fate(folder, self._stored(folder))
        except (OSError, ScaleGuardError):
            return object()
        return fate, [(stat.st_mtime_ns, stat.st_size) for stat in stats]

    def _diagnosed(self, folder: Path, started: str | None) -> View | None:
        """The cached or fresh view of the run in `folder`, or None if its start time is not `started`."""
        with self._diagnosing:
            began, kept, files = time.monotonic(), self._kept.pop(folder, None), self._files(folder)
            # A hang grows longer without any file changing.
            is_stale = kept is not None and (kept.files != files or (kept.view.hung and kept.view.live))
            if kept is None or (is_stale and began >= kept.rest_until):
                stored = RunFolder(folder)
                if started not in (None, stored.meta.started):
                    return None
                kept = _Kept(run_view(*diagnose_folder(stored)), files, _rest_until(began))
            self._kept[folder] = kept
            if len(self._kept) > MAX_KEPT_VIEWS:
                del self._kept[next(iter(self._kept))]
            return kept.view

    def _locate(self, run: str, origin: Origin) -> Path | None:
        beside = [root / run.removeprefix(f"{prefix}/") for root, prefix in self._roots.items()]
        for named, base in itertools.product(origin.folders, beside or [Path()]):
            if _is_run(folder := base / named):
                return folder.resolve()
        return None

    def _latest(self, asker: Asker, tag: str, run: str | None = None) -> dict[str, bytes]:
        if self._provider is None:
            return {}
        wanted = RunTagFilter(runs=None if run is None else [run], tags=[tag])
        found = self._provider.read_tensors(
            asker[0], experiment_id=asker[1], plugin_name=PLUGIN_NAME, downsample=1, run_tag_filter=wanted
        )
        return {name: tags[tag][-1].numpy.item() for name, tags in found.items() if tags.get(tag)}


def read_view(content: bytes) -> View:
    try:
        text = zlib.decompressobj().decompress(content, MAX_VIEW_BYTES)
        if (version := msgspec.json.decode(text)["format"]) > RESULT_FORMAT:
            raise ScaleGuardError(f"This run was logged in format {version}: upgrade ScaleGuard to see it.")
        return msgspec.json.decode(text, type=View)
    except (zlib.error, msgspec.DecodeError, KeyError, TypeError) as error:
        raise ScaleGuardError(f"The view in this run's event file is damaged: {error}") from None


def _rest_until(began: float) -> float:
    now = time.monotonic()
    return now + REST_FACTOR * (now - began)


def _is_run(folder: Path) -> bool:
    """Whether `folder` holds a ScaleGuard run. A run.json is not enough, since other tools write one too."""
    return os.path.isfile(folder / META_FILE) and (
        os.path.isfile(folder / REPORT_FILE) or bool(segment_paths(folder))
    )


def _run_folders(root: Path) -> Iterator[Path]:
    queue, seen = [root], {root}
    for folder in itertools.islice(queue, MAX_SEARCHED_FOLDERS):
        if _is_run(folder):
            yield folder
            continue
        try:
            with os.scandir(folder) as listing:
                for entry in itertools.islice(listing, MAX_SEARCHED_FOLDERS):
                    if entry.is_dir() and not entry.name.startswith("."):
                        path = Path(entry.path)
                        # People gather runs with links, and a link may lead back up.
                        if (real := path.resolve() if entry.is_symlink() else path) not in seen:
                            seen.add(real)
                            queue.append(path)
        except OSError:
            continue


def _fate(folder: Path, stored: _Stored) -> tuple[float, Fate]:
    """When the run last published, and its actual state and endings."""
    heard_at = last_heard(folder, stored.heard_at)
    return heard_at, fate_of(folder, Fate(stored.state), heard_at)

"""Reads a run folder back, in bounded memory."""

import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError

import numpy as np
from msgspec import Struct, structs

from ..analyse.series import Series
from ..errors import ScaleGuardError
from ..paths import local_path
from ..records.lineage import Lineage
from ..records.meta import DEFAULT_OUTPUT_DIR, RunMeta
from ..records.steps import CORE_COLUMNS, DEVICE_COLUMNS, SYNC, Block, Column, merged, row_type
from . import format_1, format_2, frames
from .documents import MAX_JSON_BYTES, read_document, require_plain_file
from .fate import Fate, fate_of, last_heard
from .listing import newer_without_meta, runs_in, started_at
from .segments import damaged, read_frames, segment_paths, segments_from
from .writer import HANG_FILES, LINEAGE_FILE, META_FILE, RECORD_FILES, REPORT_FILE, SERIES_FILE, STEP_FILES

# A live run writes many small blocks. Reading joins them up to this many rank-steps, which is much faster.
MERGED_CELLS = 8192


class _Counted(Struct):
    steps: int


def is_record(path: Path) -> bool:
    """Whether a run keeps its records at `path`, or a reader would take a new file there for one."""
    if not any(path.match(pattern) for pattern in RECORD_FILES):
        return False
    return path.match(HANG_FILES) or any(any(path.parent.glob(name)) for name in (META_FILE, STEP_FILES))


class RunFolder:
    """A stored run. `path` may also be a file in the run, or its parent, which gives the newest run."""

    copied_every_s: float | None = 0.0  # as in `fate_of`

    def __init__(self, path: str | os.PathLike[str], *, passing_over: Path | None = None) -> None:
        self.notices: list[str] = []  # what the reader chose or skipped, for the user
        self.path = self._locate(local_path(path), passing_over)
        self.meta = self._read_meta()
        if problem := _unusable(self.meta.columns):
            raise ScaleGuardError(f"{self.path / META_FILE} is damaged: {problem}")
        duplicates = self.meta.duplicates
        named = [
            *self.meta.ranks,
            *self.meta.counters,
            *self.meta.absent,
            *self.meta.lost_steps,
            *duplicates.repeated_by_workers,
        ]
        for rank in named + [rank for group in duplicates.groups for rank in group]:
            if not 0 <= rank < self.meta.world_size:
                raise ScaleGuardError(
                    f"{self.path / META_FILE} is damaged: it names rank {rank} in a world of "
                    f"{self.meta.world_size}"
                )

    def blocks(self, since: int = 0) -> Iterator[Block]:
        """The run's steps, in order. With `since`, only the records from that step on are read."""
        held: list[Block] = []
        cells = 0
        for block in self._stored_blocks(since):
            follows = not held or (
                block.first_step == held[-1].first_step + len(held[-1].rows)
                and block.weight == held[-1].weight
            )
            if not follows or cells >= MERGED_CELLS:
                yield merged(held)
                held, cells = [], 0
            held.append(block)
            cells += block.rows.size
        if held:
            yield merged(held)

    def series(self) -> Series:
        """The samplers' readings. If their file cannot be read, the result is empty and a notice is added."""
        path = self.path / SERIES_FILE
        try:
            if require_plain_file(path) > MAX_JSON_BYTES:
                raise ValueError(f"it has more than {MAX_JSON_BYTES} bytes")
            # Mapping the file checks the size that its header claims before any memory is taken.
            readings = np.array(np.lib.format.open_memmap(path, "r"))
            row = readings.dtype
            numbers = row.names and all(row[name] == np.float64 for name in row.names)
            if not numbers or readings.shape[1:] != (self.meta.world_size,):
                raise ValueError(f"it does not hold numbers for the {self.meta.world_size} ranks")
            return Series(readings)
        except FileNotFoundError:
            return Series()
        except (OSError, ValueError, EOFError, SyntaxError, TokenError) as error:
            self._notice(f"The samplers' readings in {SERIES_FILE} were left out: {error}.")
            return Series()

    def lineage(self) -> Lineage:
        """The run's lineage. It is empty in formats 1 and 2, or with a notice if its file is unreadable."""
        try:
            return read_document(self.path / LINEAGE_FILE, Lineage)
        except ScaleGuardError as error:
            if os.path.lexists(self.path / LINEAGE_FILE):
                self._notice(f"{error}.")
            return Lineage()

    def reported_steps(self) -> int:
        """How many steps `report.json` counted: the records hold no fewer, unless some were lost."""
        try:
            return read_document(self.path / REPORT_FILE, _Counted).steps
        except ScaleGuardError:
            return 0  # The report can be recomputed from the records, so losing it is no error.

    def _read_meta(self) -> RunMeta:
        meta = read_document(self.path / META_FILE, RunMeta)
        if meta.format <= 2:
            meta = format_2.upgrade_meta(meta, read_document(self.path / META_FILE, format_2.Inferred))
        heard_at = last_heard(self.path, meta.heard_at)
        fate = fate_of(self.path, Fate(meta.state, meta.endings), heard_at, self.copied_every_s)
        self.is_alive = fate.is_alive
        meta = structs.replace(meta, state=fate.state, endings=fate.endings)
        if meta.is_live and (last := meta.open_stall):
            # A run writes at once when a hang ends, so this one has gone on since the file was written.
            last = structs.replace(last, lasted_s=last.lasted_s + max(time.time() - heard_at, 0))
            meta = structs.replace(meta, stalls=(*meta.stalls[:-1], last))
        return meta

    def _stored_blocks(self, since: int) -> Iterator[Block]:
        try:
            paths = segments_from(segment_paths(self.path), since)
        except OSError as error:
            raise ScaleGuardError(f"cannot read {self.path}: {error.strerror}") from None
        reached, thinned, skipped = since, False, 0
        for path in paths:

            def torn(offset: int, name: str = path.name) -> None:
                self._notice(f"The last record of {name}, from byte {offset}, is cut short and was skipped.")

            try:
                for offset, header, payload in read_frames(path, torn if path == paths[-1] else None):
                    if header.first_step < reached:
                        continue
                    skipped += header.first_step - reached
                    reached = header.first_step + header.stands_for
                    thinned |= header.stands_for > header.steps
                    try:
                        block = self._decode(header, payload)
                    except ValueError as error:
                        raise damaged(path, offset, error) from None
                    yield block
            except FileNotFoundError:
                continue  # a live run has just merged it into the file before
            except OSError as error:
                raise ScaleGuardError(f"cannot read {path}: {error.strerror}") from None
        if skipped:
            self._notice(f"There are no records of {skipped:,} of the first {reached:,} steps.")
        if thinned:
            self._notice(
                "Old steps were thinned to keep the folder under its cap; their figures are estimates."
            )

    def _decode(self, header: frames.Header, payload: bytes) -> Block:
        version = self.meta.format
        row = row_type(format_1.COLUMNS if version == 1 else self.meta.columns)
        block = frames.decode(
            header, payload, self.meta.world_size, row, SYNC if version > 2 else format_2.SYNC_ROW
        )
        if version == 1:
            block = replace(block, rows=format_1.upgrade(block.rows, block.first_step))
        return block if version > 2 else replace(block, syncs=format_2.upgrade(block.syncs))

    def _notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def _locate(self, path: Path, passing_over: Path | None) -> Path:
        try:
            if not path.exists():
                raise ScaleGuardError(f"{path} does not exist")
            if not path.is_dir():
                if not (path.parent / META_FILE).exists():
                    raise ScaleGuardError(f"{path} is a file, not a run folder")
                return path.parent
            if (path / META_FILE).exists():
                return path
            runs = [run for run in runs_in(path) if not (passing_over and run.name == passing_over.name)]
            if not passing_over and (newer := newer_without_meta(path, runs[-1] if runs else None)):
                raise ScaleGuardError(
                    f"the newest run, {newer}, has no {META_FILE}: its disk was full, it was killed as it "
                    "began, or it is only just starting"
                    + (f". For the run before it, name {runs[-1]}" if runs else "")
                )
            if runs:
                if len(runs) > 1:
                    self._notice(f"{path} holds {len(runs)} runs; this is the newest, {runs[-1].name}.")
                    if not started_at(runs[0]):
                        self._notice(
                            f"The start of {runs[0].name} cannot be read, so it counts as the oldest."
                        )
                return runs[-1]
            if (path / REPORT_FILE).exists() or segment_paths(path):
                raise ScaleGuardError(
                    f"{path / META_FILE} is missing, and the records cannot be read without it"
                )
        except OSError as error:
            raise ScaleGuardError(f"cannot read {path}: {error.strerror}") from None
        raise ScaleGuardError(
            f"{path} holds no ScaleGuard run: there is no {META_FILE} in it or its subfolders. Runs are in "
            f"the job's output_dir, by default {DEFAULT_OUTPUT_DIR}"
        )


def _unusable(columns: tuple[Column, ...]) -> str | None:
    """Why rows of these columns cannot be analysed, if they cannot."""
    if len({column.name for column in columns}) < len(columns):
        return "it names a column twice"
    names = {column.name for column in columns}
    wanted = [*CORE_COLUMNS, *(DEVICE_COLUMNS if names & {one.name for one in DEVICE_COLUMNS} else ())]
    return next(
        (f"its column {one.name} is missing or of another shape" for one in wanted if one not in columns),
        None,
    )

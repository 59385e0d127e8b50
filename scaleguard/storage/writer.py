"""Writes a run folder as the run goes."""

import itertools
from pathlib import Path

import numpy as np

from ..analyse.series import Series
from ..paths import hide_from_git
from ..records.lineage import Lineage
from ..records.meta import RunMeta
from ..records.report import Report
from ..records.steps import Block
from . import frames
from .documents import compact_json, json_by_rank, replace_file, replacing, to_json
from .segments import SegmentWriter

META_FILE, REPORT_FILE, SERIES_FILE = "run.json", "report.json", "series.npy"
LINEAGE_FILE = "lineage.json"
STEP_FILES, HANG_FILES = "steps-*.bin", "hang-rank-*.json"
RECORD_FILES = (META_FILE, REPORT_FILE, SERIES_FILE, LINEAGE_FILE, STEP_FILES, HANG_FILES)
# Indenting the files of a larger job would hold the GIL for too long, and nobody reads those by eye.
MAX_INDENTED_RANKS = 64


def new_folder(output_dir: Path, name: str) -> Path:
    """Make a folder that did not exist before."""
    output_dir.mkdir(parents=True, exist_ok=True)
    for attempt in itertools.count(1):
        folder = output_dir / (name if attempt == 1 else f"{name}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        hide_from_git(folder)
        return folder
    raise AssertionError("unreachable")


class RunWriter:
    def __init__(self, folder: Path, cap_bytes: int) -> None:
        self.folder = folder
        self._segments = SegmentWriter(folder, cap_bytes)

    def append(self, block: Block) -> None:
        self._segments.append(frames.encode(block))

    def write_meta(self, meta: RunMeta) -> None:
        self._write(META_FILE, meta)

    def write_lineage(self, lineage: Lineage) -> None:
        replace_file(self.folder / LINEAGE_FILE, compact_json(lineage) + b"\n")

    def write_series(self, series: Series) -> None:
        if len(series):
            with replacing(self.folder / SERIES_FILE) as file:
                np.save(file, series.readings, allow_pickle=False)

    def write_report(self, report: Report) -> None:
        self._write(REPORT_FILE, report)

    def _write(self, name: str, document: RunMeta | Report) -> None:
        encode = to_json if document.world_size <= MAX_INDENTED_RANKS else json_by_rank
        replace_file(self.folder / name, encode(document))

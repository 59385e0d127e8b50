"""The files of step records: appending to them, reading them, and thinning the old ones past a cap."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from ..errors import ScaleGuardError
from . import frames
from .documents import replace_file, require_plain_file

# The cap is shared by about this many files, so that thinning one is quick.
SEGMENTS = 32
# Compressed data does not end in this many zeros.
ZEROED_BYTES = 8
_NAME = re.compile(r"steps-([0-9]+)\.bin")


def segment_paths(folder: Path) -> list[Path]:
    """Lists the step files in order, without copies that a file manager or a sync service has left."""
    numbered = [(int(found[1]), path) for path in folder.iterdir() if (found := _NAME.fullmatch(path.name))]
    return [path for _, path in sorted(numbered)]


def segments_from(paths: list[Path], step: int) -> list[Path]:
    """Leaves out the files that end before `step`, as the first record of a later one shows."""
    for at in range(len(paths) - 1, 0, -1) if step else ():
        with contextlib.suppress(FileNotFoundError):  # A live run has just merged it into the file before.
            if any(
                header.first_step <= step
                for _, header, _ in islice(read_frames(paths[at], lambda _: None), 1)
            ):
                return paths[at:]
    return paths


def read_frames(path: Path, torn: Callable[[int], None] | None) -> Iterator[tuple[int, frames.Header, bytes]]:
    """Yield each record's offset, header and payload.

    A last record that a kill or a crash cut short goes to `torn`; without that it is damage like any other.
    """
    require_plain_file(path)
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        while (offset := file.tell()) < size:
            raw = file.read(frames.HEADER_BYTES)
            try:
                if len(raw) == frames.HEADER_BYTES and any(raw):
                    header = frames.read_header(raw)
                    payload = file.read(header.payload_bytes)
                    if frames.is_intact(raw, payload):
                        yield offset, header, payload
                        continue
                    zeroed = payload.endswith(bytes(ZEROED_BYTES)) and _only_zeros_left(file)
                    if (len(payload) == header.payload_bytes and not zeroed) or _holds_a_record(payload):
                        raise ValueError("a record fails its checksum")
                elif not _only_zeros_left(file):
                    raise ValueError("no record starts here")
                if torn is None:
                    raise ValueError("a record is cut short")
            except ValueError as error:
                raise damaged(path, offset, error) from None
            torn(offset)
            return


def damaged(path: Path, offset: int, cause: Exception) -> ScaleGuardError:
    return ScaleGuardError(f"{path} is damaged at byte {offset}: {cause}")


def _only_zeros_left(file: BinaryIO) -> bool:
    """Recognises the zeros that a power cut can leave at the end of a file."""
    rest = file.read(frames.MAX_FRAME_BYTES)
    return rest.count(0) == len(rest) and not file.read(1)


def _holds_a_record(data: bytes) -> bool:
    """Tells a record with a damaged length, which whole records follow, from one that was cut short."""
    start = -1
    while 0 <= (start := data.find(frames.MAGIC, start + 1)) <= len(data) - frames.HEADER_BYTES:
        body = start + frames.HEADER_BYTES
        length = int.from_bytes(data[start + 2 : start + 6], "little")
        if body + length <= len(data) and frames.is_intact(data[start:body], data[body : body + length]):
            return True
    return False


class SegmentWriter:
    def __init__(self, folder: Path, cap_bytes: int) -> None:
        self._folder = folder
        self._cap_bytes = cap_bytes
        self._sizes: dict[Path, int] = {}
        self._count = 0

    def append(self, record: bytes) -> None:
        path = next(reversed(self._sizes), None)
        if path is None or self._sizes[path] >= self._cap_bytes // SEGMENTS:
            self._thin()
            self._count += 1
            path = self._folder / f"steps-{self._count:06d}.bin"
        size = self._sizes.setdefault(path, 0)
        with path.open("ab") as file:
            if file.tell() > size:  # A full disk cut the last record short, so it is removed first.
                file.truncate(size)
            size = min(size, file.tell())  # The file may have been deleted meanwhile.
            file.write(record)
        self._sizes[path] = size + len(record)

    def _thin(self) -> None:
        """Make room for one more file by merging old neighbours into one of half their records."""
        self._sizes = {path: size for path, size in self._sizes.items() if path.exists()}
        while sum(self._sizes.values()) > self._cap_bytes * (1 - 2 / SEGMENTS) and len(self._sizes) > 2:
            old = list(self._sizes)[: max(2, len(self._sizes) * 3 // 4)]
            # A file's number counts the files before it, so the pair that spans fewest is the least thinned.
            numbers = [int(path.stem[6:]) for path in self._sizes]
            index = min(range(len(old) - 1), key=lambda at: numbers[at + 2] - numbers[at])
            first, second = old[index : index + 2]
            records = [record for path in (first, second) for record in read_frames(path, None)]
            kept = []
            for at in range(0, len(records), 2):
                _, header, payload = records[at]
                stands_for = sum(other.stands_for for _, other, _ in records[at : at + 2])
                kept.append(frames.frame(replace(header, stands_for=stands_for), payload))
            # A kill between these two leaves steps twice; the reader skips those it has passed.
            replace_file(first, b"".join(kept))
            second.unlink()
            self._sizes[first] = sum(map(len, kept))
            del self._sizes[second]

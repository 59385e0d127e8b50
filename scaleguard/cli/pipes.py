"""Lets a command finish when the reader of its output has gone, as in `scaleguard report | head`.

The command still writes its files, and its exit status is that of its own checks.
"""

import io
import os
import stat
import sys
from typing import Any


class _Pipe(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def ignore_closed_pipes() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        is_original = stream is not None and stream is getattr(sys, f"__{name}__")
        if is_original and stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode):
            pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(pipe, stream.encoding, stream.errors, line_buffering=True))

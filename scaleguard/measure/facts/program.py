"""The program that trains: its name, its command, and when it was started."""

import os
import re
import sys
import threading
import time
import zlib
from collections.abc import Sequence
from functools import cache

from ...records.lineage import Lineage
from ...records.wording import printable
from ..stacks.frames import frames_of
from ..stacks.startup import process_age_s, runs_a_script

RESUMING = re.compile(r"(-+[\w.-]*|[\w.+-]*(?=.*=))(resum|restor|ckpt[-_]path)[\w.-]*(=.*)?", re.IGNORECASE)
# The arguments may hold a secret. A checksum this short matches too many texts to reveal it.
COMMAND_BITS = 16


def script_name() -> str:
    folder, name = os.path.split(sys.argv[0] if sys.argv else "")
    return printable(os.path.basename(folder) if name == "__main__.py" else name)


def command_checksum(arguments: Sequence[str]) -> int:
    """A checksum of the arguments, which is the same with and without one such as `--resume last.pt`."""
    kept, takes_value = [], False
    for argument in map(str, arguments):
        resumes = RESUMING.fullmatch(argument)
        if not resumes and not (takes_value and not argument.startswith("-") and "=" not in argument):
            kept.append(argument)
        takes_value = bool(resumes and not resumes[3])
    return zlib.crc32(repr(kept).encode()) % (1 << COMMAND_BITS)


def process_lineage(is_first_run: bool, thread: int | None = None) -> Lineage:
    """How this process was started. `thread` is the program's thread, if that is not the calling one."""
    launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else 0
    started = _started(os.getpid())
    is_launch = is_first_run and runs_a_script(frames_of(thread or threading.get_ident()))
    return Lineage(
        command=command_checksum(sys.argv[1:]),
        process_started=started,
        launched=((launcher and _started(launcher)) or started) if is_launch else None,
    )


@cache
def _started(process: int) -> float | None:
    age_s = process_age_s(process)
    return None if age_s is None else round(time.time() - age_s, 3)

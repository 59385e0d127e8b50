"""Ends a hung process, under `on_hang="exit"`."""

import contextlib
import multiprocessing
import os
import sys
from typing import NoReturn

from ..background import within
from ..records.packet import AGENTS_RENDEZVOUS, Stall
from ..records.report import HANG
from .faults import LOG
from .options import Options

# This is EX_TEMPFAIL, which asks for another try. No signal and no Python error gives it.
EXIT_STATUS = 75
LAST_WORDS_S = 1.0


def ends_the_job(stall: Stall, options: Options) -> bool:
    """Whether `stall` should end the process, as `on_hang="exit"` asks.

    A wait that is only close to its own timeout does not: it may still finish, and otherwise that timeout
    ends it.
    """
    statuses = [group.status for group in stall.groups]
    has_a_timeout = any(status.is_overdue or status.stage == AGENTS_RENDEZVOUS for status in statuses)
    return options.on_hang == "exit" and HANG not in options.ignore and not has_a_timeout


def exit_process() -> NoReturn:
    """Ends the process at once. No exit handler runs, since the training thread cannot be made to return."""
    try:
        # The stuck thread may hold the lock of a stream or of a log handler.
        with contextlib.suppress(Exception):
            within(LAST_WORDS_S, _last_words)
        for child in multiprocessing.active_children():
            if child.daemon:  # Python would end these at its exit. A stuck loader worker is one.
                child.kill()
    finally:
        os._exit(EXIT_STATUS)


def _last_words() -> None:
    LOG.warning("ScaleGuard ends this hung process with status %d, as `on_hang` asks.", EXIT_STATUS)
    for stream in (sys.stderr, sys.stdout):
        stream.flush()

"""Reads a run again and again for `scaleguard top`, and shows its frames."""

import contextlib
import shutil
import sys
import time
from pathlib import Path

from ..analyse.run import Run
from ..diagnose.stored import Follower, diagnose_folder
from ..errors import ScaleGuardError
from ..present.console import Console
from ..present.screen import Screen
from ..present.top import frame
from ..records.report import Report
from ..records.wording import printable
from ..storage.reader import RunFolder

# The pause after a reading is at least PAUSE_S, and at least PAUSE_FACTOR times as long as the reading took,
# since the job may share the machine.
PAUSE_S, PAUSE_FACTOR = 1.0, 10


class Followed:
    """The run at a path, or whichever is the newest under it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._follower: tuple[object, Follower] | None = None
        self.may_go_on = True
        self.run, self.report = self._diagnosed()

    def read(self) -> None:
        self.run, self.report = self._diagnosed()

    def _diagnosed(self) -> tuple[Run, Report]:
        folder = RunFolder(self._path)
        identity = folder.path, folder.meta.started
        if self._follower is None or self._follower[0] != identity:
            self._follower = identity, Follower(folder.meta)
        may_restart = folder.meta.state == "failed" and folder.path.parent == self._path
        self.may_go_on = folder.meta.state == "running" or may_restart
        return diagnose_folder(folder, self._follower[1])


def follow(path: Path) -> None:
    """Shows the run until it ends or the user leaves, and then prints the last frame so that it stays."""
    followed, width = Followed(path), None
    if sys.stdout.isatty():
        if followed.may_go_on:
            with contextlib.suppress(KeyboardInterrupt), Screen() as screen:
                _show_until_the_end(followed, screen)
        width = shutil.get_terminal_size().columns
    Console(sys.stdout).write("\n".join(frame(followed.run, followed.report, time.time(), width)))


def _show_until_the_end(followed: Followed, screen: Screen) -> None:
    footer, due = "", time.monotonic() + PAUSE_S
    while followed.may_go_on:
        width, height = shutil.get_terminal_size()
        lines = frame(followed.run, followed.report, time.time(), width, height - 1)
        waits = "Waiting for another attempt. " * (followed.run.meta.state == "failed")
        screen.draw(lines, footer or f"{waits}Press q to leave.", height)
        if screen.wants_to_leave(PAUSE_S):
            return
        if (began := time.monotonic()) >= due:
            try:
                followed.read()
                footer = ""
            except ScaleGuardError as error:  # A new attempt's folder is empty for a moment.
                footer = printable(f"Not up to date: {error}").replace("\n", " ")
            due = began + PAUSE_FACTOR * (time.monotonic() - began)

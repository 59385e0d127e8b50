"""Draws on the terminal's alternate screen, reads keys without Enter, and restores the terminal on exit."""

import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Sequence

from .console import Console

# These switch to the alternate screen, hide the cursor and turn wrapping off, and then undo that.
ENTER, LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
CLEAR_LINE = "\x1b[2K"


class Screen:
    def __enter__(self) -> "Screen":
        self._keys = sys.stdin.fileno() if sys.stdin and sys.stdin.isatty() else None
        with contextlib.ExitStack() as undo:
            for number, handler in ((signal.SIGTERM, _exit), (signal.SIGTSTP, signal.SIG_IGN)):
                undo.callback(signal.signal, number, signal.signal(number, handler))
            if self._keys is not None:
                undo.callback(termios.tcsetattr, self._keys, termios.TCSAFLUSH, termios.tcgetattr(self._keys))
                tty.setcbreak(self._keys, termios.TCSANOW)
            undo.callback(_control, LEAVE)
            _control(ENTER)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def draw(self, lines: Sequence[str], footer: str, height: int) -> None:
        """Each line is written over the old one, so nothing flickers."""
        console = Console(sys.stdout)
        for row, line in enumerate([*[*lines, *[""] * height][: height - 1], footer], 1):
            sys.stdout.write(f"\x1b[{row};1H{CLEAR_LINE}")
            console.write(line, ends_line=False)

    def wants_to_leave(self, wait_s: float) -> bool:
        if self._keys is None:
            time.sleep(wait_s)
        elif select.select([self._keys], [], [], wait_s)[0]:
            typed = os.read(self._keys, 64)
            return not typed or b"q" in typed.lower()
        return False


def _control(codes: str) -> None:
    print(codes, end="", flush=True)


def _exit(number: int, _: object) -> None:
    sys.exit(128 + number)

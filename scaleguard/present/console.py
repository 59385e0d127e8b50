"""Prints paragraphs and tables to a terminal or a log. Users' names are never taken for markup."""

import os
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import click

from ..records.wording import printable

STYLES: dict[str, dict[str, Any]] = {
    "bold": {"bold": True},
    "healthy": {"fg": "green", "bold": True},
    "info": {"fg": "cyan"},
    "warning": {"fg": "yellow"},
    "critical": {"fg": "red", "bold": True},
}
# The log of a batch job has no width of its own, and 80 columns would cut the tables.
LOG_WIDTH = 120
# A column of names is wrapped to fit, but to no fewer characters than this.
NARROWEST_NAMES = 10


@dataclass
class TextTable:
    """A table whose first columns hold names and whose other columns hold figures."""

    title: str
    names: Sequence[str]
    figures: Sequence[str] = ()
    rows: list[list[str]] = field(default_factory=list)
    marked: set[tuple[int, int]] = field(default_factory=set)  # the row and column of each culprit's cell

    def add_row(self, *cells: str) -> None:
        self.rows.append(list(map(printable, cells)))

    def lines(self, width: int) -> list[str]:
        """The table in at most `width` columns, as far as wrapping its names achieves that."""
        limit = max((len(cell) for row in self.rows for cell in row[: len(self.names)]), default=0)
        while max(map(len, map(click.unstyle, lines := self._lines(limit)))) > width:
            if limit <= NARROWEST_NAMES:
                break
            limit = max(min(limit * 4 // 5, width), NARROWEST_NAMES)
        return lines

    def _lines(self, name_width: int) -> list[str]:
        def shown(cell: str, row: int, column: int) -> str:
            if column < len(self.names) and len(cell) > name_width:
                return textwrap.fill(cell, name_width)
            return click.style(cell, **STYLES["critical"]) if (row, column) in self.marked else cell

        headings = [printable(heading) for heading in (*self.names, *self.figures)]
        rows = [
            [shown(cell, at, column) for column, cell in enumerate(row)] for at, row in enumerate(self.rows)
        ]
        from tabulate import tabulate  # Imported late, since it takes 1.5 MB that training does not need.

        # The headings go in as a row, because tabulate would pad each by two more columns.
        lines = tabulate(
            [headings, *rows],
            tablefmt="plain",
            disable_numparse=True,
            colalign=["left"] * len(self.names) + ["right"] * len(self.figures),
        ).splitlines()
        lines.insert(
            1 + max(h.count("\n") for h in headings), "-" * max(len(click.unstyle(x)) for x in lines)
        )
        return lines


class Console:
    def __init__(self, file: IO[str], terminal_width: int | None = None) -> None:
        """A `terminal_width` makes any file count as a terminal of that width."""
        self._file = file
        self._terminal_width = terminal_width or (shutil.get_terminal_size().columns if file.isatty() else 0)
        self.width = self._terminal_width or LOG_WIDTH

    def say(self, text: str = "", style: str = "", indent: int = 0) -> None:
        """Print a paragraph. A terminal gets it wrapped, and a log as one line that can be searched for."""
        margin = " " * indent
        for paragraph in printable(text).split("\n"):
            line = margin + paragraph
            if self._terminal_width:
                line = textwrap.fill(
                    line, self.width, subsequent_indent=margin, break_long_words=False, break_on_hyphens=False
                )
            self.write(click.style(line, **STYLES[style]) if style else line)

    def table(self, table: TextTable) -> None:
        """Print a table below an empty line and its title."""
        self.say(f"\n{table.title}")
        self.write("\n".join(table.lines(self.width)))

    def fits(self, table: TextTable) -> bool:
        return all(len(click.unstyle(line)) <= self.width for line in table.lines(self.width))

    def write(self, text: str, ends_line: bool = True) -> None:
        """Print formatted lines. The caller must have passed any user-supplied names through `printable`."""
        # A non-ASCII host name must not crash the command where the output is not UTF-8.
        encoding = getattr(self._file, "encoding", None) or "utf-8"
        text = text.encode(encoding, "backslashreplace").decode(encoding)
        click.echo(text, self._file, ends_line, color=False if os.environ.get("NO_COLOR") else None)

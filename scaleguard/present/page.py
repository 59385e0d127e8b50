"""A view as HTML: one file that opens offline, or the body of the TensorBoard tab."""

import html
import importlib.util
import math
import shutil
from pathlib import Path
from typing import IO

import msgspec

from ..errors import ScaleGuardError
from ..records import wording
from ..records.stacks import OWN_MARK
from .cards import Card
from .figures.style import PHASE_COLOURS, Figure
from .tables import Table
from .view import View

SCRIPT, STYLES = (Path(__file__).with_name(name) for name in ("page.js", "page.css"))
# Nothing may be fetched, whatever a run's names or plotly's options hold.
POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
LIVE = ' · <b class="live">live</b> when this page was made'
# More findings than this above the first figure would push it off the screen.
CARDS_ABOVE_FIGURES = 2
# The style sheet's classes for tables, each with its largest number of columns.
TABLE_WIDTHS = {"narrow": 2, "wide": 6, "widest": math.inf}


def write_page(view: View, file: IO[bytes]) -> None:
    """Writes `view` as one HTML file. plotly's 5 MB is copied in pieces, since this also runs in training."""
    head = (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<link rel="icon" href="data:,">\n<title>ScaleGuard: {_text(view.name)}</title>\n'
        f"<style>\n{STYLES.read_text('utf-8')}</style>\n</head>\n<body>\n"
        f'<main>\n<p class="name">ScaleGuard · {_text(view.name)}{LIVE * view.live}</p>\n'
        f"{body(view)}\n</main>\n"
    )
    file.write(head.encode())
    if view.figures:
        file.write(b"<script>")
        with plotly_script().open("rb") as plotly:
            shutil.copyfileobj(plotly, file)
        file.write(b"</script>\n")
    file.write(b'<script type="module">\n' + SCRIPT.read_bytes())
    file.write(b"showPage();\n</script>\n</body>\n</html>\n")


def plotly_script() -> Path:
    """The plotly.js that the plotly package carries, found without importing it."""
    spec = importlib.util.find_spec("plotly")
    path = Path(spec.origin).parent / "package_data" / "plotly.min.js" if spec and spec.origin else None
    if path is None or not path.is_file():
        raise ScaleGuardError("figures need plotly's plotly.min.js, which is missing: pip install plotly")
    return path


def body(view: View) -> str:
    """Gives HTML in which everything but the figures shows without scripts, as in a mail preview."""
    headlines = "".join(f"<li><b>{_text(value)}</b> {_text(what)}</li>" for value, what in view.headlines)
    cards = [_card(card, index, view) for index, card in enumerate(view.cards)]
    top = [cards.pop(0)] if view.hung and cards else []
    figures = [_figure(figure) for figure in view.figures]
    if view.findings_first:
        middle = [*cards[:CARDS_ABOVE_FIGURES], *figures[:1], *cards[CARDS_ABOVE_FIGURES:], *figures[1:]]
    else:
        middle = figures + cards
    parts = [
        f'<h1 class="{_text(view.tone)}">{_prose(view.verdict, view)}</h1>',
        *top,
        f'<ul class="headlines">{headlines}</ul>',
        *(f'<p class="caveat warning">{_prose(caveat, view)}</p>' for caveat in view.caveats),
        *middle,
        *map(_table, view.tables),
        *(f'<p class="note">{_prose(note, view)}</p>' for note in view.notes),
    ]
    return "\n".join(parts)


def _text(text: str) -> str:
    return html.escape(wording.printable(text))


def _prose(text: str, view: View) -> str:
    return view.prose(text, _text, lambda code: f"<code>{_text(code)}</code>")


def _card(card: Card, index: int, view: View) -> str:
    code = "".join(
        f"<li><code>{_text(folder + slash)}<b>{_text(line)}</b></code> {_text(what)}</li>"
        for place, what in card.code
        for folder, slash, line in [place.rpartition("/")]
    )
    code = code and f'<ul class="code">{code}</ul>'
    message = f"<p>{_prose(card.text, view)}</p>"
    evidence = "".join(f"<span><i>{_text(name)}:</i> {_text(value)}</span> " for name, value in card.evidence)
    is_hang = view.hung and not index
    stacks = "".join(
        f'<details data-key="{_text(whose)}"{" open" * (is_hang and not at)}>'
        f"<summary>Stack of {_text(whose)}, innermost last</summary><pre>{_frames(frames)}</pre></details>"
        for at, (whose, frames) in enumerate(card.stacks)
    )
    return (
        f'<article class="{_text(card.severity)}" data-key="{_text(card.key)}">'
        f"<h2{' class=repeated' * (is_hang and card.headline in view.verdict)}>"
        f'<span class="severity">{_text(card.severity)}</span> '
        f"{_text(card.headline)}</h2>"
        + (code + message if is_hang else message + code)
        + (f"<p><b>Fix:</b> {_prose(card.fix, view)}</p>" if card.fix else "")
        + (f'<p class="evidence">{evidence}</p>' if evidence else "")
        + f"{stacks}</article>"
    )


def _frames(stack: str) -> str:
    """The user's own frames are bold and marked, and the libraries' are muted."""
    return "".join(
        f"<span{' class=own' * frame.startswith(OWN_MARK)}>{_text(frame.removeprefix(OWN_MARK))}\n</span>"
        for frame in stack.split("\n")
    )


def _figure(figure: Figure) -> str:
    plot = html.escape(msgspec.json.encode({"data": figure.data, "layout": figure.layout}).decode())
    return (
        f'<section data-key="{_text(figure.key)}">'
        f'<h2>{_text(figure.title)}</h2><p class="caption">{_text(figure.caption)}</p>'
        '<noscript><p class="caption">Open this file in a browser to see the figure.</p></noscript>'
        f'<div class="plot" id="{_text(figure.key)}" role="figure" aria-label="{_text(figure.title)}" '
        f'data-plot="{plot}"></div></section>'
    )


def _table(table: Table) -> str:
    """A table as HTML. Each cell carries its column's name, since a narrow screen shows rows as blocks."""
    first_number = len(table.header) if table.numbers_from is None else table.numbers_from
    kinds = [" class=number" * (column >= first_number) for column in range(len(table.header))]
    header = "".join(
        f"<th{kind}>{_swatch(name)}{_text(name)}</th>" for name, kind in zip(table.header, kinds, strict=True)
    )
    rows = "".join(
        f"<tr{' class=culprit' * (index in table.marked)}>"
        + "".join(
            f'<td{kind} data-column="{_text(name)}">{_text(cell)}</td>'
            for cell, name, kind in zip(row, table.header, kinds, strict=False)
        )
        + "</tr>"
        for index, row in enumerate(table.rows)
    )
    width = next(name for name, most in TABLE_WIDTHS.items() if len(table.header) <= most)
    return (
        f'<section data-key="table-{_text(table.key)}">'
        f'<h2>{_text(table.title)}</h2><div class="table">'
        f'<table id="table-{_text(table.key)}" class="{width}">'
        f"<thead><tr>{header}</tr></thead><tbody>{rows}</tbody></table></div></section>"
    )


def _swatch(name: str) -> str:
    return f'<i class="swatch" style="background:{PHASE_COLOURS[name]}"></i>' if name in PHASE_COLOURS else ""

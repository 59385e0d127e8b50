"""A view as HTML: one file that opens offline, or the body of the TensorBoard tab."""

import html
import importlib.util
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from ..errors import ScaleGuardError
from ..records import wording
from .figures.style import Figure
from .tables import Table
from .view import Card, View

SCRIPT, STYLES = (Path(__file__).with_name(name) for name in ("page.js", "page.css"))
# Nothing may be fetched, whatever a run's names or plotly's options hold.
POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
# More findings than this above the first figure would push it off the screen.
CARDS_ABOVE_FIGURES = 2


def write_page(view: View, file: IO[bytes]) -> None:
    """Copies plotly's 5 MB in pieces, since this also runs inside training."""
    head = (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<link rel="icon" href="data:,">\n<title>ScaleGuard: {_text(view.name)}</title>\n'
        f"<style>\n{STYLES.read_text('utf-8')}</style>\n</head>\n<body>\n"
        f'<main>\n<p class="name">ScaleGuard · {_text(view.name)}</p>\n{body(view)}\n</main>\n<script>'
    )
    file.write(head.encode())
    with plotly_script().open("rb") as plotly:
        shutil.copyfileobj(plotly, file)
    file.write(b'</script>\n<script type="module">\n' + SCRIPT.read_bytes())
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
    cards = [_card(card, index) for index, card in enumerate(view.cards)]
    figures = [_figure(figure) for figure in view.figures]
    if view.findings_first:
        middle = [*cards[:CARDS_ABOVE_FIGURES], *figures[:1], *cards[CARDS_ABOVE_FIGURES:], *figures[1:]]
    else:
        middle = figures + cards
    parts = [
        f'<h1 class="{_text(view.tone)}">{_text(view.verdict)}</h1>',
        f'<ul class="headlines">{headlines}</ul>',
        *(f'<p class="caveat warning">{_text(caveat)}</p>' for caveat in view.caveats),
        *middle,
        *map(_table, view.tables),
        *(f'<p class="note">{_text(note)}</p>' for note in view.notes),
    ]
    return "\n".join(parts)


def _text(text: str) -> str:
    return html.escape(wording.printable(text))


def _card(card: Card, index: int) -> str:
    evidence = "".join(f"<span><i>{_text(name)}</i> {_text(value)}</span> " for name, value in card.evidence)
    stacks = "".join(
        f'<details id="stack-{index}-{at}"><summary>Stack of {_text(whose)}, innermost last</summary>'
        f"<pre>{_text(frames)}</pre></details>"
        for at, (whose, frames) in enumerate(card.stacks)
    )
    return (
        f'<article class="{_text(card.severity)}"><h2><span class="severity">{_text(card.severity)}</span> '
        f"{_text(card.headline)}</h2><p>{_text(card.message)}</p>"
        + (f"<p><b>Fix:</b> {_text(card.fix)}</p>" if card.fix else "")
        + (f'<p class="evidence">{evidence}</p>' if evidence else "")
        + f"{stacks}</article>"
    )


def _figure(figure: Figure) -> str:
    plot = html.escape(msgspec.json.encode({"data": figure.data, "layout": figure.layout}).decode())
    return (
        f'<section><h2>{_text(figure.title)}</h2><p class="caption">{_text(figure.caption)}</p>'
        f'<div class="plot" id="{_text(figure.key)}" role="figure" aria-label="{_text(figure.title)}" '
        f'data-plot="{plot}"></div></section>'
    )


def _table(table: Table) -> str:
    def cells(tag: str, row: list[str]) -> Iterator[str]:
        for column, cell in enumerate(row):
            number = table.numbers_from is not None and column >= table.numbers_from
            yield f"<{tag}{' class=number' * number}>{_text(cell)}</{tag}>"

    rows = "".join(
        f"<tr{' class=culprit' * (index in table.marked)}>{''.join(cells('td', row))}</tr>"
        for index, row in enumerate(table.rows)
    )
    return (
        f'<section><h2>{_text(table.title)}</h2><div class="table"><table id="table-{_text(table.key)}">'
        f"<thead><tr>{''.join(cells('th', table.header))}</tr></thead>"
        f"<tbody>{rows}</tbody></table></div></section>"
    )

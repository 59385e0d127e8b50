"""A view as ClearML's Plots.

The web app sorts plots by title, and gives all of a task's plots the greatest height that any asks for, so
none asks. Its comparison page draws each bar or line trace of a figure by itself, with the same trace of the
other tasks, under the first task's layout. Such a layout must therefore hold nothing that is true of one run.
"""

import html
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from scaleguard import Update

Plotly = dict[str, Any]

# A plot's place here is the number in its title, which must stay the same throughout a task.
# A task may be continued with a later version, so new plots go at the end.
ORDER = (
    "verdict",
    "findings",
    "stacks",
    "phases",
    "connections",
    "functions",
    "lateness",
    "progress",
    "memory",
    "wall-time",
    "scaling",
    "links",
    "ranks",
    "lines",
    "hosts",
    "settings",
    "mesh",
    "roles",
)
TITLES = {key: f"ScaleGuard {number:02d} {key}" for number, key in enumerate(ORDER, 1)}
MARGIN = {"l": 20, "r": 30, "t": 80, "b": 20}
# These are in characters. A table wraps its text only at spaces.
MAX_COLUMN_LENGTH, MAX_WORD_LENGTH = 60, 48
_LONG_PATH = re.compile(rf"\S*(/\S{{{MAX_WORD_LENGTH // 2},{MAX_WORD_LENGTH}}})(?!\S)")
# These keys of an axis describe the ticks or the extent of one run.
_OF_ONE_RUN = ("tickmode", "tickvals", "ticktext", "range", "type", "dtick")


def plots(update: Update) -> Iterator[tuple[str, Plotly]]:
    """Each plot's key and figure. The title in its layout is its series."""
    view = update.view

    def prose(text: str) -> str:
        return view.prose(text, str, lambda code: f"“{code}”")

    rows = [["figures", view.figures_line]]
    for card in view.cards[:1]:
        rows += [["line", f"{place} {what}"] for place, what in card.code[:1]]
        rows += [["cause", prose(card.text)], ["fix", prose(card.fix)]]
    rows += [["run", view.name + ", live at the last update" * view.live]]
    rows += [["note", prose(note)] for note in view.notes]
    yield "verdict", table("Verdict", ["verdict", prose(view.verdict)], rows)
    rows = []
    for card in view.cards:
        rows += [[card.severity.upper(), card.headline], ["", prose(card.text)]]
        rows += [["line", f"{place} {what}"] for place, what in card.code]
        rows += [["fix", prose(card.fix)], ["evidence", "; ".join(map(": ".join, card.evidence))]]
    if rows:
        yield "findings", table("Findings", ["", "worst first"], [row for row in rows if row[1]])
    stacks = [stack for card in view.cards if card.severity != "info" for stack in card.stacks]
    if rows := [[whose, frame] for whose, frames in stacks for frame in reversed(frames.splitlines())]:
        yield "stacks", table("Stacks", ["of", "innermost first"], rows)
    for figure in view.figures:
        yield figure.key, _figure(figure)
    for one in view.tables:
        rows = [[f"▶ {row[0]}", *row[1:]] if at in one.marked else row for at, row in enumerate(one.rows)]
        yield one.key, table(one.title, one.header, rows)


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> Plotly:
    """A plotly table. The column widths are set here, since plotly does not size columns to their text."""
    columns = [[_short_paths(cell) for cell in column] for column in zip(header, *rows, strict=True)]
    trace = {
        "type": "table",
        "columnwidth": [min(max(map(len, column)), MAX_COLUMN_LENGTH) + 6 for column in columns],
        "header": {"values": [_literal(column[0]) for column in columns], "align": "left"},
        "cells": {"values": [list(map(_literal, column[1:])) for column in columns], "align": "left"},
    }
    return {"data": [trace], "layout": {"title": title}}


def _literal(text: str) -> str:
    """Escapes `text` so that plotly, which reads some HTML and LaTeX, shows it as typed."""
    return html.escape(text, quote=False).replace("$", "&#36;")


def _short_paths(text: str) -> str:
    return _LONG_PATH.sub(lambda path: f"…{path[1]}" if len(path[0]) > MAX_WORD_LENGTH else path[0], text)


def _figure(figure: Any) -> Plotly:
    data = figure.data
    layout = {name: value for name, value in figure.layout.items() if name not in ("height", "shapes")}
    layout |= {"title": figure.title, "margin": MARGIN}
    if data[0]["type"] == "bar":
        labels = _distinct(layout["yaxis"]["ticktext"])
        data = [trace | {"y": [labels[place] for place in trace["y"]]} for trace in data]
        layout["yaxis"] = _for_any_run(layout["yaxis"]) | {
            "type": "category",
            "autorange": "reversed",
            "dtick": 1,
        }
    elif figure.key == "scaling":
        # With a second x axis the comparison keeps the figure whole. Its legend shows each task's first
        # trace.
        # The web app makes the axes linear, which leaves the forecast's small sizes no room for labels.
        data = [
            trace | {"mode": "lines+markers"} if trace["name"] == "forecast" else trace
            for trace in data[::-1]
        ]
        layout |= {name: _for_any_run(layout[name]) for name in ("xaxis", "yaxis")}
        layout["xaxis2"] = {"overlaying": "x", "visible": False}
        layout["title"] += " (dotted), and the forecast (dashed)"
    return {"data": data, "layout": layout}


def _for_any_run(axis: Plotly) -> Plotly:
    return {name: value for name, value in axis.items() if name not in _OF_ONE_RUN}


def _distinct(labels: Sequence[str]) -> list[str]:
    """Makes labels unique with zero-width spaces, since equal labels would share a row."""
    seen: Counter[str] = Counter()
    distinct = []
    for label in labels:
        distinct.append(label + "\u200b" * seen[label])
        seen[label] += 1
    return distinct

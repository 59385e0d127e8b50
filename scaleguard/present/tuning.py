"""The result of `tune`, for the terminal and as a page."""

import numpy as np

from ..records import wording
from ..records.tuning import Edit, Tried, Tuning
from .cards import card
from .console import Console, TextTable
from .figures import style
from .figures.style import Figure
from .tables import Table
from .terminal import print_cards
from .view import View

FIGURES = ["speed-up", "95% interval", "pairs", "kept"]
TRIED, EDITS = "Tried, each on top of the winners above it", "To change in your code"
NUMBERS = "changes the numbers"
PROMISING = "These look promising, but change the numbers. To try one, name it in --also"
KEPT_COLOUR, LOST_COLOUR = style.PHASE_COLOURS["data"], style.PHASE_COLOURS["wait"]


def print_tuning(console: Console, tuning: Tuning) -> None:
    console.say(f"ScaleGuard: {tuning.verdict}", "healthy" if tuning.settings else "bold")
    console.say(_method(tuning))
    if tuning.trials:
        table = TextTable(TRIED, ["change"], FIGURES)
        for trial in tuning.trials:
            table.add_row(_name(trial), *_figures(trial))
        console.table(table)
        for trial in tuning.trials:
            console.say(f"{trial.change}: {trial.reason}")
    for title, edits in ((EDITS, tuning.edits), (PROMISING, tuning.promising)):
        if edits:
            console.say(f"\n{title}:", "bold")
        for edit in edits:
            opening = edit.place if edits is tuning.edits else edit.change.partition("=")[0]
            console.say(f"{opening}: {edit.text}" if opening else edit.text, indent=2)
            if note := _note(edit, is_kept=edits is tuning.edits):
                console.say(note, indent=4)
    if tuning.findings:
        console.say(f"\n{'Still wrong' if tuning.trials else 'What is wrong'}:", "bold")
        print_cards(console, map(card, tuning.findings))
    console.say()
    for note in (*tuning.notes, f"The runs and their logs are in {tuning.folder}."):
        console.say(note)


def tuning_view(tuning: Tuning) -> View:
    trials = Table(
        key="trials",
        title=TRIED,
        header=["change", "tried for", "result", *FIGURES],
        rows=[[_name(one), one.why, one.reason, *_figures(one)] for one in tuning.trials],
        numbers_from=3,
    )
    edits = [
        Table(
            key=key,
            title=title,
            header=["setting", "where", "what to write", "note"],
            rows=[[one.change, one.place, one.text, _note(one, key == "edits")] for one in listed],
        )
        for key, title, listed in (("edits", EDITS, tuning.edits), ("promising", PROMISING, tuning.promising))
    ]
    measured = [trial for trial in tuning.trials if trial.speedup]
    return View(
        name="Tuning",
        verdict=tuning.verdict,
        tone="healthy" if tuning.confirmed else "neutral",
        headlines=[
            (f"{tuning.speedup:.2f}", "speed-up"),
            (f"{tuning.speedup_low:.2f} to {tuning.speedup_high:.2f}", "95% interval"),
        ][: 2 * bool(tuning.settings)],
        cards=[card(finding) for finding in tuning.findings],
        findings_first=not measured,
        figures=[_gains(measured)] if measured else [],
        tables=[table for table in (edits[0], trials, edits[1]) if table.rows],
        notes=[_method(tuning), *tuning.notes],
    )


def _name(trial: Tried) -> str:
    return trial.change + f" ({NUMBERS})" * trial.changes_numbers


def _figures(trial: Tried) -> list[str]:
    kept = "yes" if trial.kept else "no"
    if trial.speedup is None:
        return ["-", "-", str(trial.pairs), kept]
    return [
        f"{trial.speedup:.2f}",
        f"{trial.speedup_low:.2f} to {trial.speedup_high:.2f}",
        str(trial.pairs),
        kept,
    ]


def _note(edit: Edit, is_kept: bool) -> str:
    return (f"This {NUMBERS}. " * (edit.changes_numbers and is_kept) + edit.note).strip()


def _method(tuning: Tuning) -> str:
    text = (
        f"{wording.count(tuning.runs, 'run')} of {wording.count(tuning.steps, 'step')} on "
        f"{wording.count(tuning.world_size, 'rank')} took {wording.milliseconds(1000 * tuning.seconds)}. "
        f"The unchanged step takes {wording.milliseconds(tuning.step_ms)}."
    )
    return (
        text
        + f" The speed-up is that of {wording.count(tuning.pairs, 'pair')} of fresh runs." * tuning.confirmed
    )


def _gains(trials: list[Tried]) -> Figure:
    speedups = [trial.speedup or 0 for trial in trials]
    points = {
        "type": "scatter",
        "mode": "markers",
        "x": style.rounded(np.array(speedups)),
        "y": list(range(len(trials))),
        "marker": {"size": 12, "color": [KEPT_COLOUR if trial.kept else LOST_COLOUR for trial in trials]},
        "error_x": {
            "array": [
                (one.speedup_high or 0) - speedup for one, speedup in zip(trials, speedups, strict=True)
            ],
            "arrayminus": [
                speedup - (one.speedup_low or 0) for one, speedup in zip(trials, speedups, strict=True)
            ],
            "color": LOST_COLOUR,
        },
        "showlegend": False,
        "hovertemplate": "%{x:.2f}<extra></extra>",
    }
    unchanged = {
        "type": "line",
        "x0": 1,
        "x1": 1,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "line": {"color": LOST_COLOUR, "dash": "dot"},
    }
    labels = [style.literal(trial.change + " (kept)" * trial.kept) for trial in trials]
    return Figure(
        key="gains",
        title="What each change gains",
        caption="The lines are 95% intervals. A change is kept only if its whole interval lies above 1.",
        data=[points],
        layout=style.layout(
            style.rows_height(len(trials)),
            xaxis=style.axis("speed-up"),
            yaxis=style.label_axis(labels),
            shapes=[unchanged],
        ),
    )

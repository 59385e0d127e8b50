"""A job's goodput, for the terminal and as a page."""

import shlex
from pathlib import Path

from ..records import wording
from ..records.goodput import CAUSES, USEFUL, AttemptReport, Goodput
from ..records.wording import duration
from .cards import Card
from .console import Console, TextTable
from .figures.attempts import attempts_figure
from .tables import Table
from .view import View

TIME, ATTEMPTS = "Where the wall time went", "Attempts"
ATTEMPT_FIGURES = ["steps", "repeated", "time"]
# A terminal lists this many of the latest attempts. The page and the JSON have all.
MAX_LISTED_ATTEMPTS = 20


def goodput_sentence(job: Goodput) -> str:
    span = f"{duration(job.wall_s)} in {wording.count(len(job.attempts), 'attempt')}"
    if job.goodput is None:
        return f"Goodput is unknown, over {span}."
    cause = max(CAUSES, key=lambda cause: job.lost_s[cause] or 0)
    largest = f" The largest loss is {CAUSES[cause]}, with {_share(job.lost_s[cause], job)}."
    return f"Goodput is {_figure(job)}, over {span}.{largest}"


def print_goodput(console: Console, job: Goodput) -> None:
    console.say(f"ScaleGuard: {goodput_sentence(job)}", "bold")
    console.table(TextTable(TIME, ["part"], ["time", "share"], _time_rows(job)))
    listed = list(enumerate(job.attempts, 1))[-MAX_LISTED_ATTEMPTS:]
    title = ATTEMPTS if len(listed) == len(job.attempts) else f"The last {len(listed)} attempts"
    table = TextTable(title, ["", "run", "state"], ATTEMPT_FIGURES)
    for number, attempt in listed:
        table.add_row(str(number), Path(attempt.run_dir).name, attempt.state, *_attempt_figures(attempt))
    console.table(table)
    for number, attempt in listed:
        if attempt.ending:
            console.say(f"Attempt {number}: {attempt.ending}")
    for card in _advice(job):
        console.say(f"\n{card.message}")
        console.say(f"Fix: {card.fix}", indent=2)
    for at, note in enumerate(job.notes):
        console.say("\n" * (not at) + note)


def goodput_view(job: Goodput) -> View:
    attempts = Table(
        key="attempts",
        title=ATTEMPTS,
        header=["attempt", "run", "began (UTC)", "state", *ATTEMPT_FIGURES],
        rows=[
            [
                *(str(number), Path(one.run_dir).name, one.started[:19].replace("T", " ")),
                f"{one.state.capitalize()}. {one.ending.replace('`on_hang`', 'on_hang')}",
                *_attempt_figures(one),
            ]
            for number, one in enumerate(job.attempts, 1)
        ],
        numbers_from=4,
    )
    time = Table(
        key="time", title=TIME, header=["part", "time", "share"], rows=_time_rows(job), numbers_from=1
    )
    return View(
        name=f"Goodput of {job.name}" if job.name else "Goodput",
        verdict=goodput_sentence(job),
        tone="neutral",
        headlines=[
            (_figure(job), "goodput"),
            (duration(job.wall_s), "of wall time"),
            (f"{len(job.attempts):,}", "attempt" if len(job.attempts) == 1 else "attempts"),
            ("unknown" if job.repeated_steps is None else f"{job.repeated_steps:,}", "repeated steps"),
        ],
        cards=_advice(job),
        findings_first=False,
        figures=[attempts_figure(job)],
        tables=[time, attempts],
        notes=job.notes,
        typed=[name for name in job.suspect_hosts if "`" in name],
    )


def _figure(job: Goodput) -> str:
    if job.goodput is None:
        return "unknown"
    return "at most " * (job.repeated_steps is None) + wording.percent(job.goodput)


def _share(seconds: float | None, job: Goodput) -> str:
    return wording.percent(seconds / job.wall_s) if seconds is not None and job.wall_s else "-"


def _time_rows(job: Goodput) -> list[list[str]]:
    parts = {f"{USEFUL} steps": job.useful_s} | {words: job.lost_s[cause] for cause, words in CAUSES.items()}
    return [[name, "unknown" if s is None else duration(s), _share(s, job)] for name, s in parts.items()]


def _attempt_figures(attempt: AttemptReport) -> list[str]:
    first, repeated = attempt.first_step, attempt.repeated_steps
    steps = f"{attempt.steps:,}" if first is None else f"{first:,} to {attempt.last_step:,}"
    return [steps, "unknown" if repeated is None else f"{repeated:,}", duration(attempt.wall_s)]


def _advice(job: Goodput) -> list[Card]:
    cards = []
    if hosts := job.suspect_hosts:
        cards.append(
            Card(
                severity="warning",
                headline=f"{wording.count(len(hosts), 'host')} at fault more than once",
                message=" ".join(_faults_of(host, job) for host in hosts[: wording.MAX_LISTED]),
                fix=f"Leave {wording.agree(hosts, 'it', 'them')} out: sbatch "
                + shlex.quote(f"--exclude={','.join(hosts)}"),
                evidence=[],
            )
        )
    if advice := job.checkpoints:
        steps = advice.best_interval_steps
        every = duration(advice.best_interval_s) + (f", or {wording.count(steps, 'step')}" if steps else "")
        cards.append(
            Card(
                severity="info",
                headline="The checkpoint interval",
                message=f"A checkpoint takes {wording.milliseconds(1000 * advice.save_s)}, and comes every "
                f"{duration(advice.interval_s)}. Training was cut short every "
                f"{duration(advice.between_failures_s)} on average.",
                fix=f"At that rate, a checkpoint every {every}, would lose least (Young and Daly).",
                evidence=[],
            )
        )
    return cards


def _faults_of(host: str, job: Goodput) -> str:
    faults = [f"{at} ({one.faults[host]})" for at, one in enumerate(job.attempts, 1) if host in one.faults]
    return f"{host} was at fault in attempts {wording.listed(faults)}."

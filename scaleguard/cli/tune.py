"""`scaleguard tune`."""

import math
import re
import shlex
import sys
from pathlib import Path

import click

from ..errors import ScaleGuardError

EXAMPLE = "scaleguard tune -- torchrun --nproc_per_node=4 train.py"
RESULT_FILE = "tuning.json"
UNITS_S = {"h": 3600, "m": 60, "s": 1}
_PART = r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s)"


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--steps",
    type=click.IntRange(2, 10**9),
    metavar="N",
    help="Steps to measure in each run, after warm-up. By default, enough for a few seconds.",
)
@click.option(
    "--budget", default="10m", show_default=True, metavar="TIME", help="Stop after this: 90s, 10m or 1h."
)
@click.option(
    "--also",
    multiple=True,
    metavar="NAMES",
    help="Try these changes to the numbers too, such as fused_optimizer, or all that look promising: all.",
)
@click.option("--save", metavar="FILE", help="Keep the winners in a file, for `scaleguard run --apply`.")
@click.option("--json", is_flag=True, help="Print the result as JSON.")
@click.option("--html", metavar="FILE", help="Write it as a web page too.")
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    help="Give up a run that stands still this long. By default 120.",
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def tune(
    steps: int | None,
    budget: str,
    also: tuple[str, ...],
    save: str | None,
    json: bool,
    html: str | None,
    timeout: float | None,
    command: tuple[str, ...],
) -> None:
    """Try the fixes that the diagnosis of COMMAND suggests, and prove what each gains.

    \b
        scaleguard tune --save tuned.toml -- torchrun --nproc_per_node=4 train.py
        scaleguard run --apply tuned.toml -- torchrun --nproc_per_node=4 train.py

    The script needs no change. Each run of it is ended early, and what it does to files is undone.
    """
    from msgspec.structs import replace

    from ..present.tuning import print_tuning, tuning_view
    from ..records.wording import sentence
    from ..storage.documents import to_json
    from ..tune.measured import OutOfTime, RunFailed
    from ..tune.result import result_of
    from ..tune.search import Search
    from ..tune.settings_file import file_text
    from .outputs import open_output, output_path, show
    from .trials import INTERRUPTED, Trials, ended_like_ctrl_c, require_program
    from .tune_runs import Runs

    if not command:
        raise ScaleGuardError(f"tune needs a command, as in: {EXAMPLE}")
    require_program(command[0])
    budget_s, asked = _seconds(budget), _changes_asked_for(also)
    page = output_path(html, command) if html else None
    saved = output_path(save, [*command, *filter(None, [html])]) if save else None
    if saved and saved.is_file():
        _require_settings(saved)
    trials = Trials("tune", command, timeout)
    runs = Runs(command, trials, budget_s)
    search, interrupted = Search(runs, steps, asked), False
    try:
        with ended_like_ctrl_c():
            search.run()
    except KeyboardInterrupt:
        interrupted = True
        trials.say("interrupted; the command's processes have been ended")
        if not search.runs:
            sys.exit(INTERRUPTED)
    except RunFailed as failure:
        raise ScaleGuardError(f"the unchanged command could not be measured: {failure}") from None
    except OutOfTime:
        raise ScaleGuardError(f"--budget {budget} ended during the first run: give it more time") from None
    result = result_of(search, asked, interrupted, runs.seconds_spent(), str(trials.folder))
    notes = [*result.notes, *(f"{sentence(remark)}." for remark in runs.remarks[:1])]
    # A search without winners is no reason to replace what an earlier one has saved.
    is_saved = saved is not None and bool(result.settings or not saved.exists())
    if saved:
        notes.append(
            f"Saved. To use it: scaleguard run --apply {shlex.quote(str(saved))} -- COMMAND"
            if is_saved
            else f"There is nothing to save, so {saved} stays as it was."
        )
    result = replace(result, notes=notes)
    try:
        show(result, print_tuning, tuning_view, json, page)
    finally:
        with open_output(trials.folder / RESULT_FILE) as file:
            file.write(to_json(result))
        if saved and is_saved:
            with open_output(saved) as file:
                file.write(file_text(result).encode(errors="replace"))
    sys.exit(INTERRUPTED if interrupted else 0)


def _require_settings(path: Path) -> None:
    from ..tune.settings_file import read_settings

    try:
        read_settings(path)
    except ScaleGuardError:
        raise ScaleGuardError(f"{path} exists and is no file of settings: choose another name") from None


def _seconds(text: str) -> float:
    if not re.fullmatch(rf"(?:{_PART})+\s*", text.lower()):
        raise ScaleGuardError(f"--budget takes a time with its unit, such as 90s, 10m or 1h, not {text!r}")
    seconds = sum(float(number) * UNITS_S[unit[0]] for number, unit in re.findall(_PART, text.lower()))
    if not 0 < seconds < math.inf:
        raise ScaleGuardError(f"--budget must be more than nothing, not {text!r}")
    return seconds


def _changes_asked_for(texts: tuple[str, ...]) -> list[str]:
    from ..tune.agenda import ALL
    from ..tune.change import all_changes

    known = [name for name, change in all_changes().items() if change.changes_numbers]
    names = re.findall(r"[^,\s]+", " ".join(texts).lower().replace("-", "_"))
    for name in names:
        if name not in (*known, ALL):
            why = (
                "is tried anyway where the diagnosis calls for it" if name in all_changes() else "is unknown"
            )
            raise ScaleGuardError(f"--also {name} {why}. It takes {', '.join(known)} or {ALL}")
    return list(dict.fromkeys(names))

"""`scaleguard scale`."""

import re
import sys
from typing import TYPE_CHECKING

import click

from ..errors import ScaleGuardError
from ..records import wording
from ..records.meta import MAX_WORLD_SIZE
from .compare import read_share

if TYPE_CHECKING:
    from ..scaling.study import FailedSize
    from ..storage.reader import RunFolder
    from .trials import Trials

PLACEHOLDER = "{ranks}"
EXAMPLE = "scaleguard scale --ranks 1,2,4 -- torchrun --nproc_per_node={ranks} train.py"


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--ranks", metavar="SIZES", required=True, help="The world sizes to run: 1,2,4.")
@click.option(
    "--steps",
    type=click.IntRange(1, 10**9),
    default=50,
    show_default=True,
    metavar="N",
    help="Steps to measure at each size, after warm-up.",
)
@click.option("--json", is_flag=True, help="Print the study as JSON.")
@click.option("--html", metavar="FILE", help="Write it as a web page too.")
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    help="Give up a size that stands still this long. By default 120.",
)
@click.option(
    "--min-efficiency", metavar="SHARE", help="Exit with 1 if a size's efficiency is below this: 80% or 0.8."
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def scale(
    ranks: str,
    steps: int,
    json: bool,
    html: str | None,
    timeout: float | None,
    min_efficiency: str | None,
    command: tuple[str, ...],
) -> None:
    """Run COMMAND at several sizes, and measure how it scales.

    \b
        scaleguard scale --ranks 1,2,4 -- torchrun --nproc_per_node={ranks} train.py

    The script needs no change, and is ended after --steps steps. What it does to files is undone.
    The exit status is 1 if a size fails.
    """
    from ..present.comparison_view import comparison_view
    from ..present.study_table import print_study
    from ..scaling.study import make_study
    from .outputs import output_path, show
    from .trials import INTERRUPTED, Trials, ended_like_ctrl_c

    sizes, floor = _sizes(ranks), read_share("--min-efficiency", min_efficiency)
    _check(command)
    page = output_path(html) if html else None
    trials = Trials("scale", command, timeout)
    results = _Results(len(sizes), steps, trials)
    interrupted = False
    try:
        with ended_like_ctrl_c():
            for size in sizes:
                results.add(size, [word.replace(PLACEHOLDER, str(size)) for word in command])
    except KeyboardInterrupt:
        interrupted = True
        trials.say("interrupted; the command's processes have been ended")
        results.notes.append("The study was interrupted before it had run every size.")
    if results.runs:
        study = make_study(results.runs, results.failed, str(trials.folder), results.notes, floor)
        show(study, print_study, comparison_view, json, page)
        sys.exit(INTERRUPTED if interrupted else int(bool(study.failures)))
    if interrupted:
        sys.exit(INTERRUPTED)
    raise ScaleGuardError("\n".join(["no size was measured.", *(size.sentence for size in results.failed)]))


class _Results:
    """Runs the sizes, and tells standard error how far they have come."""

    def __init__(self, sizes: int, steps: int, trials: "Trials") -> None:
        self.runs: list[RunFolder] = []
        self.failed: list[FailedSize] = []
        self.notes: list[str] = []
        self._sizes, self._steps, self._trials = sizes, steps, trials

    def add(self, size: int, command: list[str]) -> None:
        from ..scaling.study import FailedSize
        from .trial import Trial

        ranks, trials, steps = wording.count(size, "rank"), self._trials, self._steps
        trials.begin(f"[{len(self.runs) + len(self.failed) + 1}/{self._sizes}] {ranks}: ")
        trials.say("starting")
        trial = Trial(trials.folder / f"{size}-ranks.log", steps, trials.timeout_s, ranks=size)
        outcome = trial.run(command, trials.environment(steps), lambda done: trials.progress(done, steps))
        if outcome.run is None:
            self.failed.append(FailedSize(ranks=size, reason=outcome.remark, log=str(trial.log)))
            trials.say(f"failed: {outcome.remark}")
            return
        self.runs.append(outcome.run)
        self.notes += [f"On {ranks}, {outcome.remark}."] * bool(outcome.remark)
        trials.say("done")


def _sizes(text: str) -> list[int]:
    words = re.findall(r"[^,\s]+", text)
    if not words or not all(re.fullmatch("[0-9]{1,9}", w) and 0 < int(w) <= MAX_WORLD_SIZE for w in words):
        raise ScaleGuardError(
            f"--ranks takes numbers from 1 to {MAX_WORLD_SIZE:,}, as in 1,2,4, not {text!r}"
        )
    return list(dict.fromkeys(map(int, words)))


def _check(command: tuple[str, ...]) -> None:
    from .trials import require_program

    if not command:
        raise ScaleGuardError(f"scale needs a command, as in: {EXAMPLE}")
    if not any(PLACEHOLDER in word for word in command):
        raise ScaleGuardError(
            f"the command has no {PLACEHOLDER}, so every size would be the same run. Put it where the number "
            f"of ranks goes, as in: {EXAMPLE}"
        )
    if PLACEHOLDER not in command[0]:
        require_program(command[0])

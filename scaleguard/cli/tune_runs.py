"""Makes the runs that `tune` asks for, within its budget, and tells standard error how far it has come."""

import shutil
import time
from collections.abc import Callable, Sequence

from ..autostart.environment import APPLY, CHECKED, NOTES
from ..diagnose.rules.timing.slower_than_before import SlowerThanBefore
from ..diagnose.stored import diagnose_folder
from ..records import wording
from ..records.tuning import Settings, settings_text
from ..storage.reader import RunFolder
from ..tune.change import Seen
from ..tune.measured import Measured, OutOfTime, RunFailed, TooSlow
from ..tune.notes import Notes, read_notes
from ..tune.pairs import steps_of
from ..tune.settings_file import Saved
from .trial import Trial
from .trials import Trials

# This rule would compare each trial with the ones before it.
IGNORED = SlowerThanBefore.name


class Runs:
    def __init__(self, command: Sequence[str], trials: Trials, budget_s: float) -> None:
        self.remarks: list[str] = []
        self._command, self._trials = command, trials
        self._began, self._budget_s = time.monotonic(), budget_s
        self._started, self._seconds = 0, list[float]()

    def seconds_left(self) -> float:
        return self._budget_s - self.seconds_spent()

    def seconds_spent(self) -> float:
        return time.monotonic() - self._began

    def first_run(self, steps: int, training_s: float) -> Measured:
        first: list[tuple[float, int]] = []  # when steps were first reported, and how many

        def look(measured: int) -> None:
            now = time.monotonic()
            if measured and not first:
                first.append((now, measured))
            if first and measured > first[0][1] and now - first[0][0] > training_s / 2:
                step_s = (now - first[0][0]) / (measured - first[0][1])
                if (steps - measured) * step_s > training_s:
                    raise TooSlow(step_s)

        return self._run({}, steps, False, "the unchanged command", look)

    def run(
        self, settings: Settings, steps: int, checked: bool, label: str, runs_left: int, limit_s: float
    ) -> Measured:
        began, recent = time.monotonic(), self._seconds[-4:]

        def look(_: int) -> None:
            if time.monotonic() - began > limit_s:
                raise RunFailed(f"it hung or crawled, and was ended after {limit_s:.0f} s")

        left_s = min(runs_left * sum(recent) / len(recent), self.seconds_left())
        return self._run(settings, steps, checked, f"{label} (about {_duration(left_s)} left)", look)

    def _run(
        self, settings: Settings, steps: int, checked: bool, label: str, look: Callable[[int], None]
    ) -> Measured:
        trials, began = self._trials, time.monotonic()
        self._started += 1
        trials.begin(f"[{self._started}] {label}: ", is_short=bool(self._seconds))
        trial = Trial(trials.folder / f"{self._started}.log", steps, trials.timeout_s)
        notes_folder = trials.folder / f".notes-{self._started}"
        environ = {"PYTHONHASHSEED": "0", **trials.environment(steps), **({CHECKED: "1"} if checked else {})}
        environ |= {
            APPLY: Saved(settings).to_json(),
            NOTES: str(notes_folder.absolute()),
            "SCALEGUARD_NAME": settings_text(settings) or "unchanged",
            "SCALEGUARD_IGNORE": ",".join(filter(None, [environ.get("SCALEGUARD_IGNORE"), IGNORED])),
        }

        def progress(measured: int) -> None:
            if self.seconds_left() <= 0:
                raise OutOfTime
            look(measured)
            if measured < steps:
                trials.progress(measured, steps)

        notes_folder.mkdir(mode=0o700)
        try:
            outcome = trial.run(self._command, environ, progress)
            if outcome.run is None:
                raise RunFailed(f"{outcome.remark.rstrip('.')} (see {trial.log})")
            if (notes := read_notes(notes_folder, outcome.run.meta.world_size)) is None:
                raise RunFailed(
                    f"not every rank could write to {trials.folder}, which all machines must share "
                    f"(see {trial.log})"
                )
        except RunFailed as failure:
            trials.say(f"failed: {failure}")
            raise
        finally:
            shutil.rmtree(notes_folder, ignore_errors=True)
        self.remarks += filter(None, [outcome.remark])
        measured = _measured(outcome.run, notes, settings, steps, checked, began)
        self._seconds.append(measured.seconds)
        trials.say(f"{wording.milliseconds(float(measured.steps.ms.mean()))} a step")
        return measured


def _measured(
    folder: RunFolder, notes: Notes, settings: Settings, steps: int, checked: bool, began: float
) -> Measured:
    seen = Seen(*diagnose_folder(folder), notes)
    run = seen.run
    ahead = (run.facts().loader.workers or 0) * seen.first.prefetch_factor
    timed = steps_of(folder.blocks(), run.meta.warmup_steps, seen.epoch_steps, ahead)
    is_whole_job = run.steps < run.meta.warmup_steps + steps
    return Measured(settings, seen, timed, time.monotonic() - began, checked, is_whole_job)


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds >= 100 else f"{max(seconds, 0):.0f} s"

"""Works out at which step a fault began, and at which it ended."""

import numpy as np
from msgspec.structs import replace

from ..analyse.rounds import Rounds, excess
from ..analyse.run import Run
from ..records.phases import COMPUTE, OWN, PHASES
from ..records.report import Finding
from ..records.steps import Array
from .evidence import mask
from .grading import THRESHOLDS
from .rule import MIN_ROUNDS, timed

# A fault that comes and goes has pauses. It is absent only where it pauses this many times as long as ever.
LONGER_THAN_PAUSES = 3.0


def dated(run: Run, finding: Finding) -> Finding:
    """A finding about the whole run, with its steps."""
    since, until = span(run, finding, run.rounds) if timed(run) else (1, None)
    when = f" It lasted from about step {since:,} to {until:,}." if until else began(since)
    return replace(finding, since_step=since, until_step=until, message=finding.message + when)


def began(since: int) -> str:
    return f" It began at about step {since:,}." if since > 1 else ""


def span(run: Run, finding: Finding, priced: Rounds, lasts: bool = False) -> tuple[int, int | None]:
    """The fault's first and last step, counted from 1. It began at 1 if it was there when warm-up ended.

    `priced` are the rounds that its cost refers to. `lasts` says that it is known to be going on.
    """
    in_priced = _symptom_ms(run, finding, priced)
    level_ms = float(priced.per_step(in_priced))
    lost_ms = min((finding.cost or 0) * priced.step_ms, level_ms)
    halfway_ms = level_ms - lost_ms / 2
    first_step, steps, weight, ms = history(run, finding)
    # Each round counts for the fault or against it. The stretch with the highest sum is the fault's span.
    summed = np.r_[0, np.cumsum(weight * (np.minimum(ms, in_priced.max()) - halfway_ms * steps))]
    stop = len(ms) if lasts else int((summed - np.minimum.accumulate(summed)).argmax())
    start = int(summed[:stop].argmin()) if stop else 0
    if start >= stop or halfway_ms <= 0:
        return 1, None
    inside = summed[start : stop + 1]
    pause = LONGER_THAN_PAUSES * float((np.maximum.accumulate(inside) - inside).max())
    # What has happened only once, such as the start of an epoch, has shown no pause to compare with.
    if finding.severity != "info" and (np.diff(inside) > 0).sum() < 2:
        return 1, None

    def is_absent(part: slice) -> bool:
        """A few long stalls make the rest of a steady fault look small, though it still costs much there."""
        left_ms = float(weight[part] @ ms[part] / (weight[part] @ steps[part])) - (level_ms - lost_ms)
        return lasts or left_ms < THRESHOLDS["warning"] * (priced.step_ms - lost_ms + left_ms)

    late = start >= MIN_ROUNDS and -summed[start] > pause and is_absent(slice(start))
    over = len(ms) - stop >= MIN_ROUNDS and summed[stop] - summed[-1] > pause and is_absent(slice(stop, None))
    since, until = int(first_step[start]) + 1, int(first_step[stop - 1] + steps[stop - 1])
    return since if late else 1, until if over else None


def history(run: Run, finding: Finding) -> tuple[Array, Array, Array, Array]:
    """The first step, the steps, the weight and the symptom of each round, most finely for recent ones."""
    recent = run.recent_rounds if run.recent_rounds is not None and len(run.recent_rounds) else run.rounds
    old = int(np.searchsorted(run.rounds.first_step, recent.first_step[0]))
    first_step, steps, weight, ms = (
        np.r_[earlier[:old], later]
        for earlier, later in zip(
            *((r.first_step, r.steps, r.weight, _symptom_ms(run, finding, r)) for r in (run.rounds, recent)),
            strict=True,
        )
    )
    return first_step, steps, weight, ms


def _symptom_ms(run: Run, finding: Finding, rounds: Rounds) -> Array:
    """By round, the time that follows the fault most closely."""
    if finding.rule == "uneven-load":
        return np.maximum(rounds.late, excess(rounds.own)).max(axis=1)  # type: ignore[no-any-return]
    # A GPU may stand idle in a later phase than the one that its host is slow in.
    phase = finding.evidence.get("idle_in", finding.phase)
    phases = [PHASES.index(phase)] if phase in PHASES else OWN
    if phases[0] in COMPUTE and not finding.evidence.get("one_phase"):
        phases = COMPUTE
    values, chosen = rounds.of(phases), mask(run, finding.ranks)
    if chosen.all() or not chosen.any():
        return values.max(axis=1)  # type: ignore[no-any-return]
    return values[:, chosen].mean(axis=1) - values[:, ~chosen].mean(axis=1)  # type: ignore[no-any-return]

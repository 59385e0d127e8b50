"""Reports a job that is slower than its earlier runs, which cannot be seen from inside one run."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ....analyse.run import Run
from ....records import wording
from ....records.meta import EarlierRun
from ....records.phases import CHECKPOINT, COMM, PHASES, VALIDATION, WAIT
from ....records.steps import Array
from ...baseline import other_work
from ...chance import is_computing, queueing_ms, slower_cores_ms
from ...model.claims import Label, Loss, Symptom, main_ranks
from ...model.past import MIN_RATIO, WORK
from ...rule import Rule, culprits, timed, where

# So many of the newest runs set the usual pace. A lasting change becomes the usual after half of them.
RECENT_RUNS = 8
MIN_STEPS = 10
# Two runs of one job differ by less than so many median deviations of the earlier runs, and than this time.
MIN_DEVIATIONS, MIN_GAP_MS = 4.0, 3.0


@dataclass(frozen=True)
class _Usual:
    run: EarlierRun  # the median one
    count: int
    least_ms: float  # A step under this is no slower than they were.
    sound_hosts: set[str]
    is_named: bool
    is_same_script: bool


class SlowerThanBefore(Rule):
    name = "slower-than-before"
    names_a_cause = False
    detects = (
        "Steps take at least a quarter longer than in earlier runs of the same job under `output_dir`, or "
        "in the `baseline` that you name. It says by how much, in which phase, which hosts are new and "
        "which settings changed. The same job has the same model, trainer, world size, batch and "
        "accumulation. Validation and checkpoints are left out."
    )
    matters = "A job that is slow from its first step, on every rank, looks normal from inside."
    fix = (
        "Check the new hosts and the changed settings; `scaleguard compare` shows the two runs side by side."
    )
    false_alarms = (
        "A change to the code or the data that makes a step dearer and keeps the model's size. Use another "
        "`output_dir` for it; after five more runs it is the usual pace anyway."
    )

    def check(self, run: Run) -> Iterator[Symptom]:
        baseline = run.meta.baseline
        if not baseline or not timed(run) or run.totals.job_steps < MIN_STEPS or not run.recorded.all():
            return
        alike = [
            earlier for earlier in baseline.runs if not other_work(run, earlier) and _training_ms(earlier) > 0
        ]
        same_script = [earlier for earlier in alike if baseline.named or earlier.script == run.meta.script]
        recent = (same_script or alike)[:RECENT_RUNS]
        if not recent:
            return
        usual = sorted(recent, key=_training_ms)[(len(recent) - 1) // 2]
        before_ms, rounds = _training_ms(usual), run.rounds
        deviation_ms = statistics.median_low(abs(_training_ms(earlier) - before_ms) for earlier in recent)
        least_ms = before_ms + max((MIN_RATIO - 1) * before_ms, MIN_DEVIATIONS * deviation_ms, MIN_GAP_MS)
        if _now_ms(run) < least_ms:
            return
        # Hosts on which the job has run as slowly before are no evidence that those hosts are sound.
        known = {host for earlier in recent if _training_ms(earlier) < least_ms for host in earlier.hosts}
        grown_ms = np.zeros_like(run.phases_ms)
        grown_ms[:, WORK] = np.maximum(run.phases_ms - _phases_ms(usual), 0)[:, WORK]
        yield Symptom(
            lost_ms=rounds.training_ms - before_ms * rounds.steps,
            grown_ms=grown_ms,
            label=partial(
                _label, _Usual(usual, len(recent), least_ms, known, baseline.named, bool(same_script))
            ),
        )


def _label(usual: _Usual, loss: Loss) -> Label:
    run, earlier, now_ms, before_ms = loss.run, usual.run, _now_ms(loss.run), _training_ms(usual.run)
    phase, ranks = _where_it_went(run, earlier, now_ms - before_ms)
    new_hosts = sorted({facts.node or facts.host for facts in run.meta.ranks.values()} - usual.sound_hosts)
    source = f"{'the baseline ' * usual.is_named}{earlier.name}"
    if usual.count > 1:
        source += f", the median of {usual.count} earlier runs"
    hosts = f"New {wording.agree(new_hosts, 'host', 'hosts')}: {wording.listed(new_hosts)}."
    first = (
        "Check the new hosts (`scaleguard probe`)"
        if new_hosts
        else "Look for a change to the code, the data or the machines' load"
    )
    chance_ms = queueing_ms(run)
    if is_computing(run, range(run.world_size)):
        chance_ms += slower_cores_ms(loss, _phases_ms(earlier), run.phases_ms.mean(axis=0), has_changed=False)
    is_beyond_doubt = (
        usual.is_same_script
        and before_ms + loss.price.steady * run.rounds.step_ms - chance_ms >= usual.least_ms
    )
    return Label(
        ranks=culprits(run, ranks),
        phase=PHASES[phase],
        message=f"A step takes {wording.milliseconds(now_ms)}, {now_ms / before_ms:.1f} times the "
        f"{wording.milliseconds(before_ms)} of {source}. The time went into "
        f"{PHASES[phase]}{where(run, ranks)}: "
        f"{wording.milliseconds(float(run.phases_ms[ranks, phase].mean()))}, up from "
        f"{wording.milliseconds(float(_phases_ms(earlier)[phase]))}.",
        details=[
            hosts if new_hosts else "The hosts are the same.",
            f"Changed since: {'; '.join(earlier.changes)}." * bool(earlier.changes),
            "That run was of another script, so it may have been another job." * (not usual.is_same_script),
        ],
        chance_ms=chance_ms if is_beyond_doubt else loss.step_ms,
        evidence={
            "baseline": earlier.name,
            "earlier_runs": usual.count,
            "before_ms": before_ms,
            "now_ms": now_ms,
            "ratio": now_ms / before_ms,
            "new_hosts": new_hosts,
            "changes": earlier.changes,
        },
        fix=f"{first}{', and the changed settings' * bool(earlier.changes)}. `scaleguard compare` shows this "
        f"run beside {earlier.name}.",
    )


def _now_ms(run: Run) -> float:
    return (run.step_ms or 0) - float(run.phases_ms[:, [VALIDATION, CHECKPOINT]].max(axis=0).sum())


def _phases_ms(earlier: EarlierRun) -> Array:
    return np.array([earlier.phases_ms.get(phase, 0) for phase in PHASES])


def _training_ms(earlier: EarlierRun) -> float:
    """A step without validation and checkpoints, whose share depends on how far a run has come."""
    aside_ms = sum(earlier.peak_ms.get(PHASES[phase], 0) for phase in (VALIDATION, CHECKPOINT))
    return sum(earlier.phases_ms.values()) - aside_ms


def _where_it_went(run: Run, usual: EarlierRun, gap_ms: float) -> tuple[int, list[int]]:
    everyone = list(range(run.world_size))
    grown = run.phases_ms.max(axis=0) - [usual.peak_ms.get(phase, 0) for phase in PHASES]
    phase = max(WORK, key=grown.__getitem__)
    # Ranks that take turns being late add little to any one's mean, and much to everyone's wait.
    if grown[phase] < gap_ms / 3 < run.phases_ms[:, WAIT].min() - usual.phases_ms.get("wait", 0):
        return WAIT, everyone
    by_rank = run.phases_ms[:, phase] - usual.phases_ms.get(PHASES[phase], 0)
    return phase, everyone if phase == COMM or by_rank.max() <= 0 else main_ranks(by_rank)

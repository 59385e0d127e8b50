"""The job is slower than its earlier runs, which cannot be seen from inside one run."""

import statistics
from collections.abc import Iterator

import numpy as np

from ...analyse.run import Run
from ...records import wording
from ...records.meta import EarlierRun
from ...records.phases import CHECKPOINT, COMM, OWN, PHASES, VALIDATION, WAIT
from ..baseline import other_work
from ..evidence import fills_a_window, is_computing, main_ranks, pace_explains, slower_cores
from ..rule import FLOOR_MS, Cause, Rule, Stage, culprits, hiccups, timed, where

# So many of the newest runs set the usual pace. A lasting change becomes the usual after half of them.
RECENT_RUNS = 8
MIN_STEPS = 10
# Two runs of one job on a shared machine differ by less than this, and by less than so many median
# deviations of the earlier runs among themselves.
MIN_RATIO, MIN_DEVIATIONS = 1.25, 4.0
MIN_GAP_MS = 3 * FLOOR_MS


class SlowerThanBefore(Rule):
    name = "slower-than-before"
    stage = Stage.CHANGE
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

    def check(self, run: Run) -> Iterator[Cause]:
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
        before_ms, step_ms = _training_ms(usual), run.step_ms or 0.0
        now_ms = step_ms - float(run.phases_ms[:, [VALIDATION, CHECKPOINT]].max(axis=0).sum())
        deviation_ms = statistics.median_low(abs(_training_ms(earlier) - before_ms) for earlier in recent)
        least_ms = before_ms + max((MIN_RATIO - 1) * before_ms, MIN_DEVIATIONS * deviation_ms, MIN_GAP_MS)
        if now_ms < least_ms:
            return
        steady_ms = now_ms - _spikes_ms(run)
        if not fills_a_window(run.totals.job_steps * step_ms):
            steady_ms *= 1 - float(run.run_queue_share.max())
            before = np.array([usual.phases_ms.get(phase, 0) for phase in PHASES])
            now = run.phases_ms.mean(axis=0)
            even = slower_cores(before, now) and pace_explains(before, now)
            if even and is_computing(run, range(run.world_size)):
                steady_ms = 0
        cost = (now_ms - before_ms) / step_ms
        phase, ranks = _where_it_went(run, usual, now_ms - before_ms)
        # Hosts on which the job has run as slowly before are no evidence that those hosts are sound.
        known = {host for earlier in recent if _training_ms(earlier) < least_ms for host in earlier.hosts}
        new_hosts = sorted({facts.node or facts.host for facts in run.meta.ranks.values()} - known)
        source = f"the baseline {usual.name}" if baseline.named else usual.name
        if len(recent) > 1:
            source += f", the median of {len(recent)} earlier runs"
        parts = [
            f"A step takes {wording.milliseconds(now_ms)}, {now_ms / before_ms:.1f} times the "
            f"{wording.milliseconds(before_ms)} of {source}. The time went into "
            f"{PHASES[phase]}{where(run, ranks)}: "
            f"{wording.milliseconds(float(run.phases_ms[ranks, phase].mean()))}, up from "
            f"{wording.milliseconds(usual.phases_ms.get(PHASES[phase], 0))}.",
            f"New {wording.agree(new_hosts, 'host', 'hosts')}: {wording.listed(new_hosts)}."
            if new_hosts
            else "The hosts are the same.",
        ]
        if usual.changes:
            parts.append(f"Changed since: {'; '.join(usual.changes)}.")
        if not same_script:
            parts.append("That run was of another script, so it may have been another job.")
        first = (
            "Check the new hosts (`scaleguard probe`)"
            if new_hosts
            else "Look for a change to the code, the data or the machines' load"
        )
        yield Cause(
            ranks=culprits(run, ranks),
            phase=PHASES[phase],
            cost=cost,
            sustained=cost if same_script and steady_ms >= least_ms else 0,
            since_step=1,
            message=" ".join(parts),
            evidence={
                "baseline": usual.name,
                "earlier_runs": len(recent),
                "before_ms": before_ms,
                "now_ms": now_ms,
                "ratio": now_ms / before_ms,
                "new_hosts": new_hosts,
                "changes": usual.changes,
            },
            fix=f"{first}{', and the changed settings' if usual.changes else ''}. `scaleguard compare` "
            f"shows this run beside {usual.name}.",
        )


def _training_ms(earlier: EarlierRun) -> float:
    """A step without validation and checkpoints, whose share depends on how far a run has come."""
    aside_ms = sum(earlier.peak_ms.get(PHASES[phase], 0) for phase in (VALIDATION, CHECKPOINT))
    return sum(earlier.phases_ms.values()) - aside_ms


def _spikes_ms(run: Run) -> float:
    """What the few slowest rounds add to the mean step."""
    rounds = run.rounds
    pace = (rounds.wall_ms - rounds.of([VALIDATION, CHECKPOINT]).max(axis=1)) / rounds.steps
    ceiling = np.sort(pace)[-hiccups(rounds) - 1]
    return float(rounds.per_step(np.maximum(pace - ceiling, 0) * rounds.steps))


def _where_it_went(run: Run, usual: EarlierRun, gap_ms: float) -> tuple[int, list[int]]:
    everyone = list(range(run.world_size))
    grown = run.phases_ms.max(axis=0) - [usual.peak_ms.get(phase, 0) for phase in PHASES]
    phase = max((p for p in [*OWN, COMM] if p not in (VALIDATION, CHECKPOINT)), key=lambda p: grown[p])
    # Ranks that take turns being late add little to any one's mean, and much to everyone's wait.
    if grown[phase] < gap_ms / 3 < run.phases_ms[:, WAIT].min() - usual.phases_ms.get("wait", 0):
        return WAIT, everyone
    by_rank = run.phases_ms[:, phase] - usual.phases_ms.get(PHASES[phase], 0)
    return phase, everyone if phase == COMM or by_rank.max() <= 0 else main_ranks(by_rank)

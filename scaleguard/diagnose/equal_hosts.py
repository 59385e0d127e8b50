"""Tells a GPU's host that only runs a little behind its peers from one that is slower than they are.

In a loop that never synchronises, equally slow hosts keep any offset in time that they once had. The leading
rank's GPU then waits in each collective, and catches up in a later phase. The timings look the same if the
peers synchronise in that phase and the last rank really is slow. In that case, though, the stack samples show
the peers' hosts waiting at a source line where the last rank's does not.
"""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from ..analyse.device_use import device_use
from ..analyse.functions import MAX_RANKS, samples_of
from ..analyse.run import Run
from ..records.phases import CALLBACKS, OPTIMIZER, OTHER, WAIT
from ..records.stacks import Frame
from ..records.steps import Array
from .rule import timed

# A host's pace in the other phases is known from the first step, in which no collective comes before them.
AFTER_THE_COLLECTIVE = [OPTIMIZER, CALLBACKS, OTHER]
# An offset between ranks of less than this share of the step changes no finding.
NOTABLE = 0.03
# Two ranks' times count as equal if they differ by less than this share of the offset.
ALIKE = 0.5
# The samples must rule out a synchronising source line by this many standard errors, plus this many samples.
STANDARD_ERRORS, SPARE_SAMPLES = 2, 3


def with_equal_hosts(run: Run) -> Run:
    """`run`, with any waiting for an equally slow host moved to the phase in which all hosts are slow."""
    host, exposed = run.column("host_phases"), run.column("exposed_phases")
    if host is None or exposed is None or not timed(run) or not run.recorded.all():
        return run
    waits = run.phases_ms[:, WAIT]
    last = int(waits.argmin())
    behind = exposed[last] - exposed
    phase = max(AFTER_THE_COLLECTIVE, key=lambda phase: behind[:, phase].max())
    distance = np.clip(behind[:, phase], 0, waits - waits[last])
    distance *= np.abs(host[last, phase] - host[:, phase]) < ALIKE * distance
    leading = [int(rank) for rank in np.argsort(-distance) if distance[rank] > NOTABLE * run.rounds.step_ms]
    if not (leading := leading[:MAX_RANKS]):
        return run
    distance_ms, use = float(distance[leading].mean()), device_use(run)
    if use and (use.busy[last] - use.busy[leading].mean()) * run.rounds.step_ms > ALIKE * distance_ms:
        return run  # The last rank's GPU has more to do.
    share = distance_ms / max(float(host[leading, phase].mean()), distance_ms)
    if not _same_lines(run, leading, last, phase, share):
        return run
    return _rebooked(run, phase, distance)


def _same_lines(run: Run, leading: list[int], last: int, phase: int, share: float) -> bool:
    """Whether it is sure that the `leading` hosts do not spend `share` of `phase` elsewhere than `last`."""
    (theirs, their_count), (own, own_count) = (_lines(run, ranks, phase) for ranks in (leading, [last]))
    if not their_count or not own_count:
        return False
    elsewhere = sum(max(part - own.get(line, 0.0), 0.0) for line, part in theirs.items())
    variance = max(part * (1 - part) for part in theirs.values()) * (1 / their_count + 1 / own_count)
    return elsewhere + STANDARD_ERRORS * math.sqrt(variance) + SPARE_SAMPLES / their_count < share


def _lines(run: Run, ranks: list[int], phase: int) -> tuple[dict[tuple[Frame, ...], float], float]:
    """The share of the time in `phase` by innermost line, and the number of samples behind that."""
    samples = samples_of(run.meta.profiles, ranks, int(run.rounds.first_step[0]) + 1)
    total, shares = samples.total(phase), defaultdict[tuple[Frame, ...], float](float)
    for stack, time in samples.by_phase.get(phase, {}).items():
        shares[stack[-1:]] += time.ms / (total.ms or 1)
    return {line: min(share, 1.0) for line, share in shares.items()}, total.samples


def _rebooked(run: Run, phase: int, distance_ms: Array) -> Run:
    totals, rounds = run.totals.snapshot(), run.rounds
    moved = np.zeros_like(totals.phases_ms)
    moved[:, phase] = distance_ms * totals.steps
    totals.phases_ms += moved
    totals.phases_ms[:, WAIT] -= moved[:, phase]
    for name in ("starved_phases", "exposed_phases", "covered_phases"):
        totals.columns[name] = totals.columns[name] + moved
    phases = rounds.phases.copy()
    by_round = phases[..., WAIT] * (distance_ms / np.maximum(run.phases_ms[:, WAIT], 1e-9)).astype(np.float32)
    phases[..., phase] += by_round
    phases[..., WAIT] -= by_round
    late = np.maximum(rounds.late - (by_round.max(axis=1, keepdims=True) - by_round), 0)
    return replace(run, totals=totals, rounds=replace(rounds, phases=phases, late=late))

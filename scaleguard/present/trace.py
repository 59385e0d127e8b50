"""The ranks' steps side by side, in the Chrome trace format that Perfetto opens.

Records hold durations, not clock times. So phases are laid out in a step's usual order, and ranks are lined
up where their last collective of a step ends, which is one moment for all of them.
"""

from collections.abc import Iterable, Iterator
from typing import IO, Any

import msgspec
import numpy as np

from ..errors import ScaleGuardError
from ..records import wording
from ..records.meta import RunMeta
from ..records.phases import PHASES
from ..records.report import RESULT_FORMAT
from ..records.steps import Array, Block, Flag, has

# The default range keeps a trace to some tens of MB.
DEFAULT_STEPS, DEFAULT_CELLS, MIN_DEFAULT_STEPS = 100, 20_000, 4

_WORK = ("data", "to_device", "forward", "backward", "optimizer", "other", "callbacks", "validation")
# The order of the phases up to a step's last collective of all ranks, and again after it.
_ORDER = [PHASES.index(phase) for phase in (*_WORK, "checkpoint", "wait", "comm")]


def last_steps(blocks: Iterable[Block], world_size: int) -> range:
    """The default range, counted from 1. The last steps are never thinned, and show how the run ended."""
    reached = max((block.first_step + len(block.rows) for block in blocks), default=0)
    count = max(min(DEFAULT_STEPS, DEFAULT_CELLS // world_size), MIN_DEFAULT_STEPS)
    return range(max(reached - count, 0) + 1, reached + 1)


def select_steps(blocks: Iterable[Block], steps: range) -> Iterator[tuple[int, Array]]:
    """Each recorded step within `steps`, with its rows. Raises ScaleGuardError if there is none."""
    found, reached = False, 0
    for block in blocks:
        reached = block.first_step + len(block.rows)
        for step in range(max(steps.start, block.first_step + 1), min(steps.stop, reached + 1)):
            found = True
            yield step, block.rows[step - 1 - block.first_step]
        if reached + 1 >= steps.stop:
            break
    if not found:
        if not reached:
            raise ScaleGuardError("the run has no steps to put in a trace")
        why = "they were thinned out" if reached >= steps.start else f"it ends at step {reached:,}"
        raise ScaleGuardError(f"the run has no records of those steps, from {steps.start:,}: {why}")


def write_trace(meta: RunMeta, steps: Iterable[tuple[int, Array]], file: IO[bytes]) -> int:
    """Writes a step at a time, so that any range fits in memory. Returns the last step."""
    other = {"format": RESULT_FORMAT, "started": meta.started, "world_size": meta.world_size}
    file.write(b'{"displayTimeUnit":"ms","otherData":%b,"traceEvents":[\n' % msgspec.json.encode(other))
    file.write(msgspec.json.encode(list(_track_names(meta)))[1:-1])
    ends_us = np.zeros(meta.world_size, np.int64)
    previous, step_us = None, 0
    for step, rows in steps:
        tail_us = np.rint(1000 * np.minimum(rows["tail"], rows["phases"]).astype(float)).astype(np.int64)
        head_us = np.rint(1000 * rows["phases"].astype(float)).astype(np.int64) - tail_us
        present = has(rows, Flag.PRESENT)
        if not present.any():
            continue
        if previous is not None:
            ends_us += (step - previous - 1) * step_us  # steps that were thinned out leave a gap
        previous, step_us = step, int((head_us + tail_us).sum(axis=1).max())
        starts_us = ends_us.copy()
        if (met := present & has(rows, Flag.MET)).any():
            until_meeting_us = head_us[met].sum(axis=1)
            starts_us[met] = (ends_us[met] + until_meeting_us).max() - until_meeting_us
        ends_us = starts_us + np.where(present, (head_us + tail_us).sum(axis=1), step_us)
        spans_us = np.concatenate([head_us[:, _ORDER], tail_us[:, _ORDER]], axis=1).tolist()
        events = [
            event
            for rank in np.flatnonzero(present).tolist()
            for event in _step_events(meta, step, rank, rows[rank], int(starts_us[rank]), spans_us[rank])
        ]
        file.write(b",\n" + msgspec.json.encode(events)[1:-1])
    file.write(b"\n]}\n")
    return previous or 0


def _track_names(meta: RunMeta) -> Iterator[dict[str, Any]]:
    for rank in range(meta.world_size):
        host = meta.ranks[rank].host if rank in meta.ranks else "no records"
        track = {"ph": "M", "pid": rank, "tid": rank}
        yield track | {"name": "process_name", "args": {"name": wording.printable(f"rank {rank} ({host})")}}
        yield track | {"name": "process_sort_index", "args": {"sort_index": rank}}
        yield track | {"name": "thread_name", "args": {"name": f"rank {rank}"}}


def _step_events(
    meta: RunMeta, step: int, rank: int, row: Any, start_us: int, spans_us: list[int]
) -> Iterator[dict[str, Any]]:
    track = {"ph": "X", "pid": rank, "tid": rank}
    details = {
        "step": step,
        "samples": float(row["samples"]),
        "gc_ms": round(float(row["gc_phases"].sum()), 3),
    }
    for label, ms in zip(row["span_labels"].tolist(), row["span_ms"].tolist(), strict=True):
        if label in meta.labels:
            details[f"{wording.printable(meta.labels[label])} ms"] = round(ms, 3)
    yield track | {
        "name": f"step {step}",
        "cat": "step",
        "ts": start_us,
        "dur": sum(spans_us),
        "args": details,
    }
    for phase, span_us in zip(_ORDER * 2, spans_us, strict=True):
        if span_us:
            yield track | {"name": PHASES[phase], "cat": "phase", "ts": start_us, "dur": span_us}
            start_us += span_us

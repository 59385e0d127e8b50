"""What has become of a run, beyond what it could write down itself. Every reader asks here."""

import time
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from ..records.launch import DIED, EXIT_STATUS, LEFT, SILENT, UNRECORDED, Ending, by_likely_cause
from .exit_status import read_exit_status
from .presence import Notes, is_held, read_notes

# A run publishes at least every 30 s, even while it hangs. The rest allows for a slow disk and unequal
# clocks.
SILENT_AFTER_S = 120.0


@dataclass(frozen=True)
class Fate:
    state: str  # as in the run's metadata
    endings: tuple[Ending, ...] = ()
    is_alive: bool = False  # whether its lock shows that


def fate_of(folder: Path, stored: Fate, heard_at: float, copied_every_s: float | None = 0.0) -> Fate:
    """`copied_every_s` is for a copy that a live run renews only that often, and None once it cannot."""
    if stored.state == "finished" and (status := read_exit_status(folder)):
        return Fate("failed", (Ending(how=f"{EXIT_STATUS} {status}", ranks=(0,), step=0),))
    if stored.state != "running":
        return stored
    notes, silent_s = read_notes(folder), time.time() - heard_at
    held = is_held(folder, notes) if notes else None
    endings = by_likely_cause([*stored.endings, *(notes or Notes()).endings])
    is_closed = notes is not None and not any(one.rank == 0 for one in notes.arrivals[:1])
    # Rank 0 notes its own ending before it waits for the others and writes the last report.
    has_left = notes is not None and any(0 in one.ranks and not one.how for one in notes.departures)
    if (held is False and not has_left) or copied_every_s is None:
        state, how = "failed", DIED
    elif held or not (is_closed or held is False):
        if silent_s <= SILENT_AFTER_S:
            return Fate("running", endings, is_alive=bool(held))
        may_go_on = held or silent_s <= SILENT_AFTER_S + copied_every_s
        state, how = ("running", UNRECORDED) if may_go_on else ("failed", SILENT)
    else:
        state, how = "running", UNRECORDED
    finished = (one for one in (notes or Notes()).departures if state == "failed" and not one.how)
    left = [replace(one, how=LEFT) for one in finished]
    return Fate(state, by_likely_cause([*endings, *left, Ending(how=how, ranks=(), step=0)]))

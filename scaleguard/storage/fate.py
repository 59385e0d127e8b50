"""Works out whether a stored run is alive, finished or dead, even if it could not record its own end."""

import time
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from ..records.launch import DIED, EXIT_STATUS, LEFT, SILENT, UNRECORDED, Ending, by_likely_cause
from .exit_status import read_exit_status
from .presence import Notes, is_held, read_notes
from .writer import META_FILE

# A run publishes at least every 30 s, even while it hangs. The rest allows for a slow disk and unequal
# clocks.
SILENT_AFTER_S = 120.0


@dataclass(frozen=True)
class Fate:
    state: str  # as in the run's metadata
    endings: tuple[Ending, ...] = ()
    is_alive: bool = False  # whether the run's lock is held, which proves that it is alive


def last_heard(folder: Path, heard_at: float) -> float:
    """When the run last published: `heard_at` from its metadata, or in format 1 that file's mtime."""
    return heard_at or (folder / META_FILE).stat().st_mtime


def fate_of(folder: Path, stored: Fate, heard_at: float, copied_every_s: float | None = 0.0) -> Fate:
    """The run's actual state and endings, given those in its metadata (`stored`).

    Where `folder` is a copy, `copied_every_s` is how often the run renews it, or None if it no longer can.
    """
    if stored.state == "finished" and (status := read_exit_status(folder)):
        return Fate("failed", (Ending(how=f"{EXIT_STATUS} {status}", ranks=(0,), step=0),))
    if stored.state != "running":
        return stored
    notes = read_notes(folder)
    held = is_held(folder, notes) if notes else None
    how = _why_it_stops(notes, held, time.time() - heard_at, copied_every_s)
    departures = notes.departures if notes else ()
    endings = [*stored.endings, *(one for one in departures if one.how)]
    if how is None:
        return Fate("running", by_likely_cause(endings), is_alive=bool(held))
    has_failed = how != UNRECORDED
    endings += [replace(one, how=LEFT) for one in departures if has_failed and not one.how]
    endings.append(Ending(how=how, ranks=(), step=0))
    return Fate("failed" if has_failed else "running", by_likely_cause(endings))


def _why_it_stops(
    notes: Notes | None, held: bool | None, silent_s: float, copied_every_s: float | None
) -> str | None:
    """How a run without an ending has stopped, or None if it has not."""
    if copied_every_s is None:
        return DIED
    if held:
        return UNRECORDED if silent_s > SILENT_AFTER_S else None
    if notes and held is False:
        # Rank 0 notes its own ending before it waits for the others and writes the last report.
        return UNRECORDED if any(0 in one.ranks and not one.how for one in notes.departures) else DIED
    if notes and not any(one.rank == 0 for one in notes.arrivals[:1]):  # Rank 0 has emptied the file.
        return UNRECORDED
    if silent_s <= SILENT_AFTER_S:
        return None
    return UNRECORDED if silent_s <= SILENT_AFTER_S + copied_every_s else SILENT

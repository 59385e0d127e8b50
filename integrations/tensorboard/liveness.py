"""Tells a live run from one that died, by the time of its last heartbeat."""

from datetime import datetime, timezone

from msgspec.structs import replace

from scaleguard.present.view import View
from scaleguard.records.wording import duration
from scaleguard.storage.fate import SILENT_AFTER_S

from .entries import Pulse


def liveness(pulse: Pulse, now: float) -> dict[str, str]:
    """The run's state, a sentence about it, and the tone to show that in."""
    silent_s = max(now - pulse.heard_at, 0)
    at = f"{datetime.fromtimestamp(pulse.heard_at, timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
    heard = f"{duration(silent_s)} ago, at {at}"
    if pulse.state == "finished":
        return {"state": "finished", "tone": "", "text": f"Finished {heard}."}
    if pulse.state == "failed":
        return {"state": "failed", "tone": "critical", "text": f"Failed. Last heard from {heard}."}
    if pulse.state == "died":
        return {"state": "died", "tone": "critical", "text": f"Died. Last heard from {heard}."}
    if pulse.state == "unrecorded":
        return {"state": "unrecorded", "tone": "warning", "text": f"No records have come since {heard}."}
    if silent_s <= SILENT_AFTER_S + pulse.pause_s:
        return {"state": "live", "tone": "info", "text": f"Live. Last heard from {heard}."}
    text = f"Died or frozen: the run never ended, and was last heard from {heard}. This is how it stood then."
    return {"state": "silent", "tone": "critical", "text": text}


def as_it_stands(view: View, life: dict[str, str]) -> View:
    """Corrects the healthy verdict of a run that has since stopped, as a copy in an event file may have."""
    if view.tone != "healthy" or life["tone"] not in ("warning", "critical"):
        return view
    return replace(view, tone=life["tone"], verdict=f"{life['text']} No fault was found before that.")

"""Tells a live run from one that died, by when it was last heard from."""

from datetime import datetime, timezone

from scaleguard.present.figures.wall_time import duration

from .entries import Pulse

# A run publishes at least every 30 s, even while it hangs. The rest allows for a slow disk and unequal
# clocks.
SILENT_AFTER_S = 120.0


def liveness(pulse: Pulse, now: float) -> dict[str, str]:
    """The run's state, a sentence about it, and the tone to show that in."""
    silent_s = max(now - pulse.heard_at, 0)
    at = f"{datetime.fromtimestamp(pulse.heard_at, timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
    heard = f"{duration(silent_s)} ago, at {at}"
    if pulse.state == "finished":
        return {"state": "finished", "tone": "", "text": f"Finished {heard}."}
    if pulse.state == "failed":
        return {"state": "failed", "tone": "critical", "text": f"Failed. Last heard from {heard}."}
    if silent_s <= SILENT_AFTER_S + pulse.pause_s:
        return {"state": "live", "tone": "info", "text": f"Live. Last heard from {heard}."}
    text = f"Died or frozen: the run never ended, and was last heard from {heard}. This is how it stood then."
    return {"state": "silent", "tone": "critical", "text": text}

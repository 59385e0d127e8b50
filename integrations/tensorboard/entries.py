"""What the sink leaves in the event file for the tab."""

from typing import Annotated

from msgspec import Meta, Struct

# Where the run's records are, so that the tab can follow them.
ORIGIN_TAG = "scaleguard.origin"
# The view, as compressed JSON, for when the logs are served without the run folder.
VIEW_TAG = "scaleguard.view"
# A periodic heartbeat, also for when the run folder is not served.
PULSE_TAG = "scaleguard.pulse"

Moment = Annotated[float, Meta(ge=0, le=1e11)]  # in seconds since 1970


class Pulse(Struct, frozen=True, kw_only=True):
    state: str  # as in the run's metadata, or what a reader has found: died, silent or unrecorded
    heard_at: Moment
    pause_s: float = 0.0  # The next pulse may be delayed by this long.


class Origin(Struct, frozen=True, kw_only=True):
    format: int = 1
    name: str
    started: str  # tells the run from another that has taken its place
    folders: list[str]  # the run folder, relative to the event file and absolute
    given_name: str = ""  # the run's `name` option

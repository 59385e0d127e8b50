"""What the sink leaves in the event file for the tab."""

from msgspec import Struct

# Where the run's records are, so that the tab can follow them.
ORIGIN_TAG = "scaleguard.origin"
# The view, as compressed JSON, for when the logs are served without the run folder.
VIEW_TAG = "scaleguard.view"


class Origin(Struct, frozen=True, kw_only=True):
    format: int = 1
    name: str
    started: str  # tells the run from another that has taken its place
    folders: list[str]  # the run folder, relative to the event file and absolute

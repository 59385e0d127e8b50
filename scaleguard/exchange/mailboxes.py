"""The keys in the store.

Rank 0 makes two mailboxes for each rank, under the run's name, and then publishes that name. A rank puts a
packet in its first mailbox when that is empty, and rank 0 empties it; so the store holds one packet per rank
however slow either side is, and no call ever waits for the other side. The second mailbox takes the rank's
last packet, which lets it leave at once.
"""

from .stores import Store

RUN_KEY = "scaleguard/run"
EMPTY = b"-"
# What RUN_KEY holds after an exception on rank 0. After a normal end it is gone, like the mailboxes.
FAILED = b"failed"
# It holds this once rank 0 has decided to end a hung job.
HUNG = b"hung"
CALM = b"calm"
_ABSENT = b"?"


def mailbox(run: str, rank: int, last: bool = False) -> str:
    return f"scaleguard/{run}/{rank}{'/last' if last else ''}"


def calm_key(run: str) -> str:
    """The key that holds CALM while rank 0 sees no loss in the run."""
    return f"scaleguard/{run}/calm"


def peek(store: Store, key: str) -> bytes | None:
    """A key's value. `get` would wait for a missing one; a `compare_set` that cannot match does not."""
    value = store.compare_set(key, _ABSENT, _ABSENT)
    return None if value == _ABSENT else value

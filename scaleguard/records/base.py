"""The base of the records that ranks send."""

from msgspec import Struct


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A record that the garbage collector does not track, since it has no cycles.

    Tracking those that rank 0 gets from each rank would trigger full collections.
    """

"""The base of the records that ranks send."""

from msgspec import Struct


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Has no cycles. Tracked, those that rank 0 gets from each rank would bring on full collections."""

"""Keeps a fault in applying a setting out of the user's job."""

import contextlib
from collections.abc import Iterator

from ...live.faults import Faults

_FAULTS = Faults()


@contextlib.contextmanager
def or_warn(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _FAULTS.warn(f"could not {what}", error)

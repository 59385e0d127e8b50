"""Says how a run has ended, where that was not as planned."""

import sys
from collections.abc import Mapping

from ..measure.core.passive import class_name
from ..records.launch import LOST_PEER, SIGTERM, Ending
from ..records.packet import Status
from ..records.wording import printable

# gloo's and NCCL's errors have no class of their own in every version of torch.
_PEER_ERRORS = ("by peer", "remote process exited", "Broken pipe")
# Lightning raises this exit, whose status is 0, in place of the signal.
LIGHTNINGS_SIGTERM = "SIGTERMException"


def is_failing() -> bool:
    return _current_error() is not None


def _current_error() -> BaseException | None:
    """The exception that is being raised or has ended the program. An exit with status 0 does not count."""
    error = sys.exc_info()[1] or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    is_planned = isinstance(error, SystemExit) and not error.code and class_name(error) != LIGHTNINGS_SIGTERM
    return None if is_planned else error


def how_it_ends() -> str:
    """Names how the run ends. Only an exception's class is recorded, since its text may hold anything."""
    if (error := _current_error()) is None:
        return ""
    if isinstance(error, SystemExit) and isinstance(error.__context__, Exception):
        error = error.__context__  # The program has caught this one, and exits because of it.
    if class_name(error) == LIGHTNINGS_SIGTERM:
        return SIGTERM
    text = error.args[0] if error.args and type(error.args[0]) is str else ""
    is_lost = isinstance(error, RuntimeError) and any(words in text for words in _PEER_ERRORS)
    return LOST_PEER if is_lost else printable(class_name(error))


def endings_of(statuses: Mapping[int, Status]) -> list[Ending]:
    ranks: dict[str, list[int]] = {}
    for rank, status in sorted(statuses.items()):
        if status.failed:
            ranks.setdefault(status.ending, []).append(rank)
    return [
        Ending(how=how, ranks=tuple(some), step=max(min(statuses[rank].step for rank in some), 1))
        for how, some in ranks.items()
    ]

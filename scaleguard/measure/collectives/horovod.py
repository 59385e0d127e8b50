"""Times Horovod and BytePS, which have no process group and reduce in the optimizer's `synchronize`."""

import sys
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

from ...records.steps import Purpose, label_of
from ..core.instrument import Instrument, Rank
from ..core.passive import bytes_in, class_attribute
from ..core.tape import Call, phase_of
from ..core.wrapping import Function, always
from ..facts.model import gradient_bytes
from . import groups
from .callers import GRADIENTS, caller_of

# The private functions that start Horovod's collectives and return their handles. Without them a collective
# is still timed, but has no name, size or process set.
LAUNCHERS = {
    f"_{grouped}{name}_async": operation
    for grouped in ("", "grouped_")
    for name, operation in {
        "allreduce": "all_reduce",
        "allgather": "all_gather",
        "broadcast": "broadcast",
        "alltoall": "all_to_all",
        "reducescatter": "reduce_scatter",
    }.items()
}
# Handles that nobody ever waits for are forgotten past this many.
MAX_LAUNCHED = 65_536
_UNKNOWN = "a collective", None, 0


class Horovod(Instrument):
    """Times Horovod's collectives. Even a broadcast is symmetric, as none starts until all members ask."""

    def __init__(self, rank: Rank, library: ModuleType, optimizers: Sequence[Any]) -> None:
        super().__init__(rank)
        self._library, self._optimizers = library, list(optimizers)
        self._sequence = groups.Sequence()
        self._launched: dict[Any, tuple[str, Any, int]] = {}  # by handle: operation, process set and bytes
        self._optimizer_type: type | None = None
        self._reduced_bytes = 0

    def install(self) -> None:
        # The library's modules import these functions from each other by name.
        for name, module in list(sys.modules.items()):
            if name.startswith(self._library.__name__):
                self.patches.wrap(module, "synchronize", partial(self._wait, name.endswith(".optimizer")))
                self.patches.wrap(module, "barrier", self._barrier)
                for launcher, operation in LAUNCHERS.items():
                    self.patches.wrap(module, launcher, partial(self._launch, operation), always)
        while self._optimizers:
            self.optimizer_steps(self._optimizers.pop())

    def optimizer_steps(self, optimizer: Any) -> None:
        # Horovod makes a class for each optimizer that it wraps.
        if type(optimizer) is not self._optimizer_type and class_attribute(optimizer, "synchronize"):
            self._optimizer_type = type(optimizer)
            size = gradient_bytes(p for group in optimizer.param_groups for p in group["params"])
            self.patches.require(type(optimizer), "synchronize", partial(self._reduce, size), "comm")

    def _reduce(self, size: int, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = self._call(GRADIENTS, getattr(optimizer, "process_set", None), size)
        self._reduced_bytes = 0
        result = self._inside(call, original, optimizer, *args, **kwargs)
        if call:  # What really moved is less than the parameters under compression.
            call.bytes = self._reduced_bytes or size
        return result

    def _launch(self, operation: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        handle = original(*args, **kwargs)
        if len(self._launched) >= MAX_LAUNCHED:
            self._launched.clear()
        self._launched[handle] = operation, _process_set(args, kwargs), bytes_in(args[:1])
        return handle

    def _wait(self, gradients: bool, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Times the wait for one handle.

        `gradients` is for Adasum's optimizer, which waits for each handle without calling its own
        `synchronize`.
        """
        operation, process_set, size = self._launched.pop(args[0] if args else kwargs.get("handle"), _UNKNOWN)
        self._reduced_bytes += size
        call = self._call(GRADIENTS if gradients else operation, process_set, size)
        return self._inside(call, original, *args, **kwargs)

    def _barrier(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return self._inside(self._call("barrier", _process_set(args, kwargs), 0), original, *args, **kwargs)

    def _call(self, name: str, process_set: Any, size: int) -> Call | None:
        """Records the launch of a collective. Returns None inside a call that is being timed already."""
        recorder, facts = self.recorder, self.rank.facts
        if isinstance(recorder.current, Call):
            return None
        try:
            number = getattr(process_set, "process_set_id", None) or 0
            members = (
                (process_set.size() if process_set.included() else 0) if number else self._library.size()
            )
            if members < 2:
                return None
            call = Call(name, name, label_of(f"horovod {number}"), members, phase=phase_of(recorder.current))
            call.bytes, call.sequence = size, self._sequence.next(recorder.steps, number, label_of(name))
            if name == GRADIENTS:
                call.purpose = Purpose.GRADIENTS
            else:
                call.source = caller_of(name)[1]
            if call.group not in facts.latest.groups:
                facts.update(groups=facts.latest.groups | {call.group: "data"})
            recorder.launched(call)
        except Exception as error:
            recorder.fail(error)
            return None
        return call

    def _inside(self, call: Call | None, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return self.recorder.within(call, original, *args, **kwargs) if call else original(*args, **kwargs)


def _process_set(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return next((arg for arg in (*args, *kwargs.values()) if type(arg).__name__ == "ProcessSet"), None)

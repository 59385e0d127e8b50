"""Times Horovod and BytePS, which have no process group and reduce in the optimizer's `synchronize`."""

import sys
from threading import get_ident
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from ...records.steps import Flag, Purpose
from ..core.passive import bytes_in, class_attribute
from ..core.patches import Function, Patches, Wrap
from ..core.recorder import Recorder
from ..core.tape import Call, phase_of
from ..facts.model import gradient_bytes
from .callers import source_of
from .gradients import GRADIENTS
from .groups import Group

LIBRARIES = ("horovod.torch", "byteps.torch")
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


def running_library() -> ModuleType | None:
    for name in LIBRARIES:
        try:
            if sys.modules[name].size() > 0:
                return sys.modules[name]
        except (KeyError, AttributeError, ValueError):  # not imported, not built, or not initialised
            continue
    return None


class Horovod:
    """Horovod starts nothing until every member has asked for it, so even a broadcast is symmetric here."""

    def __init__(self, recorder: Recorder, patches: Patches, library: ModuleType) -> None:
        self._recorder, self._patches, self._size = recorder, patches, library.size()
        self._groups: dict[tuple[int, bool], Group] = {}
        self._launched: dict[Any, tuple[str, Any, int]] = {}  # by handle: operation, process set and bytes
        self._reduced_bytes = 0
        # The library's modules import these functions from each other by name.
        for name, module in list(sys.modules.items()):
            if name.startswith(library.__name__):
                patches.wrap(module, "synchronize", self._timed_wait(name.endswith(".optimizer")))
                patches.wrap(module, "barrier", self._timed_barrier)
                for launcher, operation in LAUNCHERS.items():
                    patches.wrap(module, launcher, self._noting_launch(operation))

    def watch(self, optimizer: Any) -> None:
        if not class_attribute(optimizer, "synchronize"):
            return
        size = gradient_bytes(p for group in optimizer.param_groups for p in group["params"])

        def make(original: Function) -> Function:
            def synchronize(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
                call = self._call(GRADIENTS, getattr(owner, "process_set", None), gradients=True)
                self._reduced_bytes = 0
                result = self._inside(call, original, owner, *args, **kwargs)
                if call:  # what really moved is less than the parameters under compression
                    call.bytes = self._reduced_bytes or size
                return result

            return synchronize

        # Horovod makes a class for each optimizer that it wraps.
        self._patches.require(type(optimizer), "synchronize", make, "comm")

    def _noting_launch(self, operation: str) -> Wrap:
        def make(original: Function) -> Function:
            def launch(*args: Any, **kwargs: Any) -> Any:
                handle = original(*args, **kwargs)
                if not is_dynamo_compiling():
                    if len(self._launched) >= MAX_LAUNCHED:
                        self._launched.clear()
                    self._launched[handle] = operation, _process_set(args, kwargs), bytes_in(args[:1])
                return handle

            return launch

        return make

    def _timed_wait(self, gradients: bool) -> Wrap:
        """`gradients` is for Adasum's optimizer, which waits for each handle past its own `synchronize`."""

        def make(original: Function) -> Function:
            def synchronize(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling():
                    return original(*args, **kwargs)
                handle = args[0] if args else kwargs.get("handle")
                operation, process_set, size = self._launched.pop(handle, _UNKNOWN)
                self._reduced_bytes += size
                call = self._call(GRADIENTS if gradients else operation, process_set, gradients, size)
                return self._inside(call, original, *args, **kwargs)

            return synchronize

        return make

    def _timed_barrier(self, original: Function) -> Function:
        def barrier(*args: Any, **kwargs: Any) -> Any:
            return self._inside(self._call("barrier", _process_set(args, kwargs)), original, *args, **kwargs)

        return barrier

    def _call(self, name: str, process_set: Any, gradients: bool = False, size: int = 0) -> Call | None:
        """Returns None on another thread, and inside a call that is being timed already."""
        recorder = self._recorder
        if is_dynamo_compiling() or recorder.thread != get_ident() or isinstance(recorder.current, Call):
            return None
        try:
            group = self._group(process_set, gradients)
            if group.members < 2:
                return None
            call = Call(name, name, group.label, group.members, phase=phase_of(recorder.current))
            call.blocked, call.sequence, call.bytes = True, group.after_call(), size
            if gradients:
                call.purpose = Purpose.GRADIENTS
                recorder.flags |= Flag.REDUCED
            else:
                call.source = source_of(name)[0]
        except Exception as error:
            recorder.fail(error)
            return None
        return call

    def _group(self, process_set: Any, gradients: bool) -> Group:
        # Gradients are numbered by themselves, so that no oddity among the user's calls can mismatch them.
        number = getattr(process_set, "process_set_id", None) or 0
        if (number, gradients) not in self._groups:
            members = (process_set.size() if process_set.included() else 0) if number else self._size
            self._groups[number, gradients] = Group(f"horovod {number} {gradients}", members)
        return self._groups[number, gradients]

    def _inside(self, call: Call | None, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if call is None:
            return original(*args, **kwargs)
        previous = self._recorder.enter(call)
        try:
            return original(*args, **kwargs)
        finally:
            self._recorder.enter(previous)


def _process_set(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return next((arg for arg in (*args, *kwargs.values()) if type(arg).__name__ == "ProcessSet"), None)

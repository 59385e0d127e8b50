"""Times Horovod and BytePS, which have no process group and reduce in the optimizer's `synchronize`."""

import sys
from threading import get_ident
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from ..records.steps import Flag, Purpose
from .callers import source_of
from .gradients import GRADIENTS
from .groups import Group
from .patches import Function, Patches, Wrap
from .recorder import Recorder
from .tape import Point, phase_of

# Each library, and its module whose `synchronize` waits for a collective of the user's own.
LIBRARIES = {"horovod.torch": "horovod.torch.mpi_ops", "byteps.torch": "byteps.torch.ops"}


def running_library() -> ModuleType | None:
    for name in LIBRARIES:
        try:
            if sys.modules[name].size() > 0:
                return sys.modules[name]
        except (KeyError, ValueError):  # not imported, or not initialised
            continue
    return None


class Horovod:
    def __init__(self, recorder: Recorder, patches: Patches, library: ModuleType) -> None:
        self._recorder, self._patches = recorder, patches
        self._group = Group(library.__name__, library.size())
        patches.wrap(sys.modules.get(LIBRARIES[library.__name__]), "synchronize", self._timed(None))

    def watch(self, optimizer: Any) -> None:
        if hasattr(optimizer, "synchronize"):
            parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
            size = sum(p.numel() * p.element_size() for p in parameters)
            self._patches.wrap(type(optimizer), "synchronize", self._timed(size))

    def _timed(self, gradient_bytes: int | None) -> Wrap:
        recorder, group = self._recorder, self._group

        def make(original: Function) -> Function:
            def synchronize(*args: Any, **kwargs: Any) -> Any:
                if (
                    is_dynamo_compiling()
                    or recorder.thread != get_ident()
                    or isinstance(recorder.current, Point)
                ):
                    return original(*args, **kwargs)
                # Horovod starts nothing until every rank has asked for it, so even a broadcast is symmetric.
                point = Point(
                    GRADIENTS, GRADIENTS, group.label, group.members, phase=phase_of(recorder.current)
                )
                point.blocked, point.sequence = True, group.after_call()
                if gradient_bytes is None:
                    point.name, point.source = "a collective", source_of("a collective")[0]
                else:
                    point.purpose, point.bytes = Purpose.GRADIENTS, gradient_bytes
                    recorder.flags |= Flag.REDUCED
                previous = recorder.enter(point)
                try:
                    return original(*args, **kwargs)
                finally:
                    recorder.enter(previous)

            return synchronize

        return make

"""Times the collectives that pass through Python, by wrapping `ProcessGroup`'s methods and `Work.wait`."""

from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from ..records.phases import ASIDE
from ..records.steps import Flag, Purpose, Shape
from .callers import source_of
from .groups import Groups
from .patches import Function, Patches, Wrap
from .recorder import Recorder
from .tape import Entry, Point, phase_of

# Each operation's shape, and its methods in the torch versions that we know.
OPERATIONS = {
    "all_reduce": (Shape.SYMMETRIC, "allreduce allreduce_coalesced"),
    "all_gather": (
        Shape.SYMMETRIC,
        "allgather allgather_coalesced _allgather_base allgather_into_tensor_coalesced all_gather_single "
        "all_gather_single_coalesced",
    ),
    "reduce_scatter": (
        Shape.SYMMETRIC,
        "reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced reduce_scatter_single "
        "reduce_scatter_single_coalesced",
    ),
    "all_to_all": (Shape.SYMMETRIC, "alltoall alltoall_base all_to_all_single"),
    "barrier": (Shape.SYMMETRIC, "barrier monitored_barrier"),
    "broadcast": (Shape.ROOTED, "broadcast"),
    "reduce": (Shape.ROOTED, "reduce"),
    "gather": (Shape.ROOTED, "gather"),
    "scatter": (Shape.ROOTED, "scatter"),
    "send": (Shape.PAIR, "send"),
    "recv": (Shape.PAIR, "recv recv_anysource"),
}
# An all-reduce no larger than this carries a loss or a counter, not gradients.
SCALARS_BYTES = 64
# Work that nobody waits for is forgotten once there is this much of it.
MAX_UNWAITED = 4096

_in_graph_task = getattr(torch._C, "_current_graph_task_id", lambda: 0)


class Collectives:
    def __init__(self, recorder: Recorder, groups: Groups) -> None:
        self.fresh_gradients = False  # backward has run, and neither DDP nor an optimizer has used the result
        self.launched_bytes = 0  # by calls in backward that nobody has waited for, as a communication hook's
        self._recorder = recorder
        self._groups = groups
        self._unwaited: dict[int, Point] = {}  # by the Work's id: holding the Work would hold its tensors
        self._gradient_source = ""

    def install(self, patches: Patches) -> str | None:
        """Returns the name of what torch lacks, if anything."""
        if not patches.wrap(getattr(dist, "Work", None), "wait", self._timed_wait):
            return "Work.wait"
        patches.wrap(dist.Work, "get_future", self._noting_future)
        for operation, (shape, methods) in OPERATIONS.items():
            for method in methods.split():
                patches.wrap(dist.ProcessGroup, method, self._timed_call(operation, shape))
        return None if hasattr(dist.ProcessGroup, "allreduce") else "ProcessGroup.allreduce"

    def on_training_thread(self) -> bool:
        """On a GPU, autograd's own thread runs backward while the training thread stands still."""
        recorder = self._recorder
        if recorder.thread == get_ident():
            return True
        return recorder.backward_depth > 0 and recorder.thread is not None and _in_graph_task() >= 0

    def _timed_call(self, operation: str, shape: int) -> Wrap:
        recorder = self._recorder

        def make(original: Function) -> Function:
            def call(process_group: Any, *args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling() or not self.on_training_thread():
                    return original(process_group, *args, **kwargs)
                point = None
                try:
                    group = self._groups.of(process_group)
                    if group.members > 1:
                        group.before_call()
                        point = Point(operation, "", group.label, group.members, shape)
                        self._describe(point, args)
                except Exception as error:
                    recorder.fail(error)
                if point is None:
                    return original(process_group, *args, **kwargs)
                previous = recorder.enter(point)
                try:
                    work = original(process_group, *args, **kwargs)
                finally:
                    recorder.enter(previous)
                try:
                    point.sequence = group.after_call(pair=shape == Shape.PAIR)
                    self._expect(work, point)
                except Exception as error:
                    recorder.fail(error)
                return work

            return call

        return make

    def _describe(self, point: Point, args: tuple[Any, ...]) -> None:
        recorder = self._recorder
        point.phase = phase_of(recorder.current)
        point.source, point.purpose, own = source_of(point.name)
        point.bytes = max(map(bytes_in, args[:2]), default=0)
        # Gradients averaged by hand: an all-reduce of the user's, between backward and the optimizer.
        by_hand = own and self.fresh_gradients and point.name == "all_reduce" and point.phase not in ASIDE
        if by_hand and (point.bytes > SCALARS_BYTES or point.source == self._gradient_source):
            point.purpose, self._gradient_source = Purpose.GRADIENTS, point.source
        if point.purpose == Purpose.GRADIENTS:
            recorder.flags |= Flag.REDUCED

    def _expect(self, work: Any, point: Point) -> None:
        if work is None:  # the call itself blocked, or stalled the stream
            point.blocked = True
            return
        if len(self._unwaited) >= MAX_UNWAITED:
            self._unwaited.clear()
        self._unwaited[id(work)] = point
        if self._recorder.backward_depth:
            self.launched_bytes += point.bytes

    def _timed_wait(self, original: Function) -> Function:
        recorder = self._recorder

        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not self.on_training_thread():
                return original(work, *args, **kwargs)
            point = self._unwaited.pop(id(work), None)
            if point is None:
                return original(work, *args, **kwargs)
            if recorder.backward_depth:
                self.launched_bytes -= point.bytes
            if not recorder.just_left(point):  # the call may lie in a step that is gone
                point = point.again()
                point.phase = phase_of(recorder.current)
            point.blocked = True
            previous: Entry = recorder.enter(point)
            try:
                return original(work, *args, **kwargs)
            finally:
                recorder.enter(previous)

        return wait

    def _noting_future(self, original: Function) -> Function:
        recorder = self._recorder

        def get_future(work: Any) -> Any:
            # In backward, DDP waits for the future where that is timed. Elsewhere the wait is out of sight.
            if not is_dynamo_compiling() and recorder.thread == get_ident() and not recorder.backward_depth:
                recorder.flags |= Flag.UNOBSERVED
            return original(work)

        return get_future


def bytes_in(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return 0 if value.is_sparse else value.numel() * value.element_size()
    return sum(map(bytes_in, value)) if isinstance(value, list | tuple) else 0

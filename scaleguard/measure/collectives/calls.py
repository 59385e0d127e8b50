"""Times the collectives that pass through Python, by wrapping `ProcessGroup`'s methods and `Work.wait`."""

from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling

from ...records.phases import ASIDE
from ...records.steps import Flag, Purpose, Shape
from ..core.passive import bytes_in
from ..core.patches import Function, Patches, Wrap
from ..core.recorder import Recorder
from ..core.tape import Call, Entry, phase_of
from .callers import source_of
from .groups import Groups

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
        self._unwaited: dict[int, Call] = {}  # by the Work's id: holding the Work would hold its tensors
        self._gradient_source = ""

    def install(self, patches: Patches) -> bool:
        """Returns whether torch has all that this needs."""
        for operation, (shape, methods) in OPERATIONS.items():
            for method in methods.split():
                patches.wrap(dist.ProcessGroup, method, self._timed_call(operation, shape))
        work = getattr(dist, "Work", None)
        return (
            patches.require(
                dist.ProcessGroup, "allreduce", self._timed_call("all_reduce", Shape.SYMMETRIC), "comm"
            )
            and patches.require(work, "wait", self._timed_wait, "comm")
            and patches.require(work, "get_future", self._noting_future, "comm")
        )

    def on_training_thread(self) -> bool:
        """On a GPU, autograd's own thread runs backward while the training thread stands still."""
        recorder = self._recorder
        if recorder.thread == get_ident():
            return True
        return recorder.backward_depth > 0 and recorder.thread is not None and _in_graph_task() >= 0

    def _timed_call(self, operation: str, shape: int) -> Wrap:
        recorder = self._recorder

        def make(original: Function) -> Function:
            def timed(process_group: Any, /, *args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling() or not self.on_training_thread():
                    return original(process_group, *args, **kwargs)
                call = None
                try:
                    group = self._groups.of(process_group)
                    if group.members > 1:
                        group.before_call()
                        call = Call(operation, "", group.label, group.members, shape)
                        self._describe(call, args)
                except Exception as error:
                    recorder.fail(error)
                if call is None:
                    return original(process_group, *args, **kwargs)
                previous = recorder.enter(call)
                try:
                    work = original(process_group, *args, **kwargs)
                finally:
                    recorder.enter(previous)
                try:
                    call.sequence = group.after_call(pair=shape == Shape.PAIR)
                    self._expect(work, call)
                except Exception as error:
                    recorder.fail(error)
                return work

            return timed

        return make

    def _describe(self, call: Call, args: tuple[Any, ...]) -> None:
        recorder = self._recorder
        call.phase = phase_of(recorder.current)
        call.source, call.purpose, own = source_of(call.name)
        call.bytes = max(map(bytes_in, args[:2]), default=0)
        # Gradients averaged by hand: an all-reduce of the user's, between backward and the optimizer.
        by_hand = own and self.fresh_gradients and call.name == "all_reduce" and call.phase not in ASIDE
        if by_hand and (call.bytes > SCALARS_BYTES or call.source == self._gradient_source):
            call.purpose, self._gradient_source = Purpose.GRADIENTS, call.source
        if call.purpose == Purpose.GRADIENTS:
            recorder.flags |= Flag.REDUCED

    def _expect(self, work: Any, call: Call) -> None:
        if work is None:  # the call itself blocked, or stalled the stream
            call.blocked, clock = True, self._recorder.device
            call.only_launches = bool(
                clock and not clock.is_compute_stream(clock.cuda.current_stream(clock.index))
            )
            return
        if len(self._unwaited) >= MAX_UNWAITED:
            self._unwaited.clear()
        self._unwaited[id(work)] = call
        if self._recorder.backward_depth:
            self.launched_bytes += call.bytes

    def _timed_wait(self, original: Function) -> Function:
        recorder = self._recorder

        def wait(work: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not self.on_training_thread():
                return original(work, *args, **kwargs)
            call = self._unwaited.pop(id(work), None)
            if call is None:
                return original(work, *args, **kwargs)
            if recorder.backward_depth:
                self.launched_bytes -= call.bytes
            if not recorder.just_left(call):  # the call may lie in a step that is gone
                call = call.again()
                call.phase = phase_of(recorder.current)
            call.blocked = True
            previous: Entry = recorder.enter(call)
            try:
                return original(work, *args, **kwargs)
            finally:
                recorder.enter(previous)

        return wait

    def _noting_future(self, original: Function) -> Function:
        recorder = self._recorder

        def get_future(*args: Any, **kwargs: Any) -> Any:
            # In backward, DDP waits for the future where that is timed. Elsewhere the wait is out of sight.
            if not is_dynamo_compiling() and recorder.thread == get_ident() and not recorder.backward_depth:
                recorder.flags |= Flag.UNOBSERVED
            return original(*args, **kwargs)

        return get_future

"""Times the synchronisation that runs in C++ or on side streams: DDP's and FSDP2's."""

import statistics
import sys
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel

from ..records.phases import BACKWARD
from ..records.steps import Flag, Purpose, Shape
from ..signals import reraise_if_from_signal
from .collectives import Collectives
from .groups import Group, Groups
from .model import gradient_bytes
from .passive import bytes_in, root_nodes, tensors_of
from .patches import Function, Patches, Wrap
from .recorder import Recorder
from .tape import Call, phase_of

GRADIENTS = "the gradient all-reduce"
FSDP2_MODULES = (
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
    "torch.distributed._composable.fsdp._fsdp_param_group",
)
# DDP times its first ten iterations and then each hundredth; its buckets are final from the third.
EARLY_READINGS, READING_INTERVAL = range(4, 11), 1000


@dataclass
class _Wrapper:
    module: "weakref.ref[Any]"
    group: Group
    gradient_bytes: int


class Gradients:
    def __init__(self, recorder: Recorder, groups: Groups, collectives: Collectives) -> None:
        self.unused_parameters: bool | None = None
        self.bucket_bytes: tuple[int, ...] = ()
        self.overlap_ms: float | None = None
        self._recorder, self._groups, self._collectives = recorder, groups, collectives
        self._wrappers: dict[int, _Wrapper] = {}
        self._last: _Wrapper | None = None
        self._armed: dict[int, _Wrapper] = {}  # called since the last backward, outside no_sync
        self._sharded: Group | None = None  # FSDP2's, where its stalls are those of a stream
        self._call: Call | None = None
        self._reductions = 0
        self._overlaps: deque[float] = deque(maxlen=len(EARLY_READINGS))

    def install(self, patches: Patches) -> bool:
        """Returns whether torch has all that this needs."""
        if not hasattr(getattr(torch.autograd.Variable, "_execution_engine", None), "queue_callback"):
            patches.missing("Variable._execution_engine.queue_callback", ("comm",))
            return False
        buffers = self._unseen("broadcast", "DDP's buffer broadcast", Purpose.EXTRA, _buffer_bytes)
        regrouping = self._unseen("broadcast", "DDP's bucket order", Purpose.TRAINER, None)
        wanted = [
            (DistributedDataParallel, "_pre_forward", self._noting_wrapper),
            (DistributedDataParallel, "_sync_buffers", buffers),
            (getattr(dist, "Reducer", None), "_rebuild_buckets", regrouping),
        ]
        if self._recorder.device:
            modules = filter(None, map(sys.modules.get, FSDP2_MODULES))
            wanted += [
                (getattr(m, "FSDPParamGroup", None), "wait_for_unshard", self._unshard) for m in modules
            ]
        return all(patches.require(owner, name, make, "comm") for owner, name, make in wanted)

    def wrappers(self) -> list[torch.nn.Module]:
        """The DDP modules that have been called."""
        return [module for wrapper in self._wrappers.values() if (module := wrapper.module()) is not None]

    def backward_begins(self, tensors: Any, outermost: bool) -> Any:
        """Arrange for a mark when local compute is done. Returns a handle to remove afterwards, or None.

        Reentrant checkpointing runs backward inside backward, and DDP may finish in any of them.
        """
        if outermost:
            group = self._last.group if self._last else self._sharded
            self._collectives.fresh_gradients = group is None
            self._collectives.launched_bytes = 0
            self._call = None
            if group is not None and not compiled_autograd():
                if group.take_unseen():
                    self._recorder.flags |= Flag.UNOBSERVED
                self._call = Call(GRADIENTS, GRADIENTS, group.label, group.members, phase=BACKWARD)
                self._call.purpose = Purpose.GRADIENTS
        nodes = root_nodes(tensors) if self._call else []
        return nodes[0].register_prehook(self._queue_mark) if nodes else None

    def backward_ends(self) -> None:
        call, self._call = self._call, None
        armed, self._armed = self._armed, {}
        if call is None or call.members == 1:
            return
        if self._last is None:
            if self._sharded and self._recorder.flags & Flag.REDUCED:
                call.blocked, call.sequence = True, self._sharded.after_call()
            return
        group, hooked = self._last.group, self._collectives.launched_bytes
        unseen = sum(wrapper.group.take_unseen() for wrapper in (*armed.values(), self._last))
        if unseen or hooked > 0 or (armed and group.counter is None):
            call.blocked, call.sequence = True, group.after_call()
            call.bytes = max(hooked, 0) or sum(w.gradient_bytes for w in armed.values() or [self._last])
            self._recorder.flags |= Flag.REDUCED
            self._reductions += 1
            if self._reductions in EARLY_READINGS or self._reductions % READING_INTERVAL == 2:
                self._read_buckets(self._last.module())

    def _queue_mark(self, _: Any) -> None:
        # Final callbacks run in order, and DDP queues the one that waits for its buckets later than this.
        try:
            torch.autograd.Variable._execution_engine.queue_callback(self._compute_done)
        except Exception as error:
            self._recorder.fail(error)

    def _compute_done(self) -> None:
        if self._call is None:
            return
        self._recorder.enter(self._call)
        if self._recorder.backward_depth == 1 and not self.unused_parameters:
            for wrapper in self._armed.values():
                module = wrapper.module()
                if module is not None and module.find_unused_parameters:
                    self.unused_parameters = not _all_used(module)

    def _read_buckets(self, module: Any) -> None:
        try:
            data = module._get_ddp_logging_data()
            sizes = data.get("rebuilt_bucket_sizes") or data["bucket_sizes"]
            self.bucket_bytes = tuple(int(size) for size in str(sizes).split(","))
            if self._reductions >= EARLY_READINGS.start:
                self._overlaps.append(data["backward_compute_comm_overlap_time"] / 1e6)
                self.overlap_ms = max(statistics.median(self._overlaps), 0.0)
        except Exception as error:  # The report then calls the bandwidth an upper bound.
            reraise_if_from_signal(error)
            self.overlap_ms = None

    def _noting_wrapper(self, original: Function) -> Function:
        recorder = self._recorder

        def pre_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and recorder.thread == get_ident():
                try:
                    self._note(module)
                except Exception as error:
                    recorder.fail(error)
            return original(module, *args, **kwargs)

        return pre_forward

    def _note(self, module: Any) -> None:
        wrapper = self._wrappers.get(id(module))
        if wrapper is None or wrapper.module() is not module:
            size = gradient_bytes(tensors_of(module))
            wrapper = _Wrapper(weakref.ref(module), self._groups.of(module.process_group), size)
            self._wrappers[id(module)] = wrapper
        self._last = wrapper
        if module.require_backward_grad_sync and torch.is_grad_enabled():
            self._armed[id(module)] = wrapper

    def _unseen(self, name: str, source: str, purpose: int, size: Callable[[Any], int] | None) -> Wrap:
        """Wraps a method of DDP that may broadcast. Without `size`, its result says whether it did."""
        recorder = self._recorder
        sizes: dict[int, int] = {}

        def make(original: Function) -> Function:
            def broadcast(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling() or recorder.thread != get_ident() or self._last is None:
                    return original(owner, *args, **kwargs)
                group = self._last.group
                call = Call(name, source, group.label, group.members, Shape.ROOTED, purpose)
                call.phase = phase_of(recorder.current)
                try:
                    group.before_call()
                    if size is not None:
                        call.bytes = sizes.get(id(owner)) or sizes.setdefault(id(owner), size(owner))
                except Exception as error:
                    recorder.fail(error)
                previous = recorder.enter(call)
                try:
                    result = original(owner, *args, **kwargs)
                    if (size is not None or result) and group.members > 1:
                        call.blocked, call.sequence = True, group.after_call()
                    return result
                finally:
                    recorder.enter(previous)

            return broadcast

        return make

    def _unshard(self, original: Function) -> Function:
        recorder = self._recorder

        def wait_for_unshard(parameters: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not self._collectives.on_training_thread():
                return original(parameters, *args, **kwargs)
            entry = recorder.current
            try:
                process_group = getattr(parameters.mesh_info, "shard_process_group", None)
                if parameters._all_gather_result and process_group is not None and process_group.size() > 1:
                    group = self._sharded = self._groups.of(parameters._all_gather_process_group)
                    group.before_call()
                    entry = Call("all_gather", "FSDP's wait for weights", group.label, group.members)
                    entry.purpose, entry.phase = Purpose.PARAMETERS, phase_of(recorder.current)
                    entry.blocked, entry.sequence = True, group.after_call()
            except Exception as error:
                recorder.fail(error)
            previous = recorder.enter(entry)
            try:
                return original(parameters, *args, **kwargs)
            finally:
                recorder.enter(previous)

        return wait_for_unshard


def _buffer_bytes(module: Any) -> int:
    return bytes_in(tensors_of(module, "_buffers"))


def _all_used(module: Any) -> bool:
    """DDP's own record of this rank's use, which it clears once backward is over."""
    try:
        return bool(module.reducer._get_local_used_map().numpy().all())
    except Exception as error:  # The use is unknown, so nobody is told to turn the search off.
        reraise_if_from_signal(error)
        return False


def compiled_autograd() -> bool:
    """Whether compiled autograd is on, which would trace our hook into its graph."""
    return bool(
        getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)
    )

"""Times the synchronisation that runs in C++ or on side streams: DDP's and FSDP2's."""

import os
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

from ...jobs_errors import reraise_if_the_jobs
from ...records.phases import BACKWARD
from ...records.steps import Flag, Purpose, Shape
from ..core.passive import bytes_in, root_nodes, tensors_of, unobserved
from ..core.patches import Function, Patches, Wrap
from ..core.recorder import Recorder
from ..core.tape import Call, phase_of
from ..facts.model import gradient_bytes
from ..gpu.properties import copy_bytes_per_s
from ..step.buckets import gradient_nodes
from .calls import Collectives
from .groups import Group, Groups
from .sharding import ShardedWaits

GRADIENTS = "the gradient all-reduce"
# DDP times its first ten iterations and then each hundredth; its buckets are final from the third.
EARLY_READINGS, READING_INTERVAL = range(4, 11), 1000
# On a GPU, the graph is searched for unused parameters in this many reductions, and then at this interval.
EARLY_SEARCHES, SEARCH_INTERVAL = 20, 97
# These make the host wait for NCCL.
BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")


@dataclass
class _Wrapper:
    module: "weakref.ref[Any]"
    group: Group
    gradient_bytes: int
    regroups: bool  # DDP reorders its buckets once, and never while it looks for unused parameters.
    last_parameter: "weakref.ref[Any] | None" = None


class Gradients:
    def __init__(
        self, recorder: Recorder, groups: Groups, collectives: Collectives, backend: str | None
    ) -> None:
        self.unused_parameters: bool | None = None
        self.bucket_bytes: tuple[int, ...] = ()
        self.overlap_ms: float | None = None
        self._recorder, self._groups, self._collectives = recorder, groups, collectives
        self._wrappers: dict[int, _Wrapper] = {}
        self._last: _Wrapper | None = None
        self._armed: dict[int, _Wrapper] = {}  # called since the last backward, outside no_sync
        self._before: list[tuple[_Wrapper, tuple[int, int] | None]] = []  # as backward began
        clock = recorder.device
        self._sharding = ShardedWaits(recorder, clock, groups, collectives) if clock else None
        self._copy_bytes_per_s = (
            copy_bytes_per_s(clock.cuda.get_device_properties(clock.index)) if clock else 0.0
        )
        self._waits_on_device = backend == "nccl" and not any(
            os.environ.get(name, "").lower().startswith(("1", "y", "t")) for name in BLOCKING_WAIT
        )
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
        wanted += self._sharding.wanted() if self._sharding else []
        return all(patches.require(owner, name, make, "comm") for owner, name, make in wanted)

    @property
    def _sharded(self) -> Group | None:
        return self._sharding.group if self._sharding else None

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
            if len(self._wrappers) > 1:
                self._before = [(one, _gradient_state(one)) for one in self._wrappers.values()]
            if group is not None and not compiled_autograd():
                if group.take_unseen():
                    self._recorder.flags |= Flag.UNOBSERVED
                self._call = Call(GRADIENTS, GRADIENTS, group.label, group.members, phase=BACKWARD)
                self._call.purpose = Purpose.GRADIENTS
                if self._recorder.device:
                    self._search_graph(tensors)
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
            # A module that was called may get no gradients, as a GAN's generator behind `detach()`.
            reached = [one for one, state in self._before if _gradient_state(one) != state]
            reduced = reached or armed.values() or [self._last]
            call.bytes = max(hooked, 0) or sum(one.gradient_bytes for one in reduced)
            self._note_copies(call, self._last)
            self._recorder.flags |= Flag.REDUCED
            self._reductions += 1
            if self._reductions in EARLY_READINGS or self._reductions % READING_INTERVAL == 2:
                self._read_buckets(self._last.module())

    def _note_copies(self, call: Call, wrapper: _Wrapper) -> None:
        """No hook comes between DDP's wait for a bucket and its copying of that bucket's gradients."""
        if (module := wrapper.module()) is not None:
            # The search for unused parameters can make the host wait for the device.
            call.only_launches = self._waits_on_device and not module.find_unused_parameters
            if self._copy_bytes_per_s and not module.gradient_as_bucket_view:
                call.copies_s = wrapper.gradient_bytes / self._copy_bytes_per_s

    def _searching(self) -> list[Any]:
        """The DDP modules in this backward that look for unused parameters, unless one has found any."""
        modules = [] if self.unused_parameters else [wrapper.module() for wrapper in self._armed.values()]
        return [module for module in modules if module is not None and module.find_unused_parameters]

    def _search_graph(self, tensors: Any) -> None:
        """DDP's own map of used parameters lives on the device, and reading it would synchronise."""
        due = self._reductions < EARLY_SEARCHES or self._reductions % SEARCH_INTERVAL == 0
        if due and (modules := self._searching()) and (nodes := gradient_nodes(tensors)):
            reached = {id(node.variable) for node in nodes}
            missed = [one for module in modules for one in tensors_of(module) if id(one) not in reached]
            self.unused_parameters = gradient_bytes(missed) > 0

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
        if (
            self._recorder.backward_depth == 1
            and not self._recorder.device
            and (modules := self._searching())
        ):
            self.unused_parameters = not all(map(_all_used, modules))

    def _read_buckets(self, module: Any) -> None:
        try:
            data = module._get_ddp_logging_data()
            sizes = data.get("rebuilt_bucket_sizes") or data["bucket_sizes"]
            self.bucket_bytes = tuple(int(size) for size in str(sizes).split(","))
            if self._reductions >= EARLY_READINGS.start:
                self._overlaps.append(data["backward_compute_comm_overlap_time"] / 1e6)
                self.overlap_ms = max(statistics.median(self._overlaps), 0.0)
        except Exception as error:  # The report then calls the bandwidth an upper bound.
            reraise_if_the_jobs(error)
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
            size = gradient_bytes(parameters := tensors_of(module))
            regroups = module.static_graph or not module.find_unused_parameters
            wrapper = _Wrapper(weakref.ref(module), self._groups.of(module.process_group), size, regroups)
            with unobserved():
                trained = [one for one in parameters if one.requires_grad] or parameters
            wrapper.last_parameter = weakref.ref(trained[-1]) if trained else None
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
                if size is None and not self._last.regroups:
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
                    if size is None and result:
                        self._last.regroups = False
                    return result
                finally:
                    recorder.enter(previous)

            return broadcast

        return make


def _gradient_state(wrapper: _Wrapper) -> tuple[int, int] | None:
    """This changes whenever a backward pass reaches the module."""
    parameter = wrapper.last_parameter() if wrapper.last_parameter else None
    with unobserved():
        gradient = None if parameter is None else parameter.grad
        return None if gradient is None else (id(gradient), gradient._version)


def _buffer_bytes(module: Any) -> int:
    return bytes_in(tensors_of(module, "_buffers"))


def _all_used(module: Any) -> bool:
    """DDP's own record of this rank's use, which it clears once backward is over."""
    try:
        return bool(module.reducer._get_local_used_map().numpy().all())
    except Exception as error:  # The use is unknown, so nobody is told to turn the search off.
        reraise_if_the_jobs(error)
        return False


def compiled_autograd() -> bool:
    """Whether compiled autograd is on, which would trace our hook into its graph."""
    return bool(
        getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)
    )

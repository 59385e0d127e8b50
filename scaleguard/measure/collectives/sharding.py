"""Times FSDP2's waiting on a GPU, where its collectives run on side streams and the host does not block.

FSDP2 makes the compute stream wait for an event: in `wait_for_unshard` for the weights, and in
`post_backward` for an earlier reduce-scatter. Only those waits are timed, so the local copies around them
stay compute.
"""

import sys
from typing import Any

from torch.compiler import is_dynamo_compiling

from ...records.steps import Purpose
from ..core.patches import Function, Wrap
from ..core.recorder import Recorder
from ..core.tape import Call, Entry, phase_of
from ..gpu.clock import DeviceClock
from .calls import Collectives
from .groups import Group, Groups

MODULES = (
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
    "torch.distributed._composable.fsdp._fsdp_param_group",
)
# By method: the operation that it waits for, the name of that wait, and its purpose.
WAITS = {
    "wait_for_unshard": ("all_gather", "FSDP's wait for weights", Purpose.PARAMETERS),
    "post_backward": ("reduce_scatter", "FSDP's wait for gradients", Purpose.GRADIENTS),
}


class ShardedWaits:
    def __init__(
        self, recorder: Recorder, clock: DeviceClock, groups: Groups, collectives: Collectives
    ) -> None:
        self.group: Group | None = None  # the one that the weights are sharded over
        self._recorder, self._clock, self._groups, self._collectives = recorder, clock, groups, collectives
        self._inside: tuple[Group, str] | None = None  # the method of FSDP2's that is running

    def wanted(self) -> list[tuple[Any, str, Wrap]]:
        """What to wrap, which is nothing where FSDP2 has not been imported."""
        owners = [
            getattr(sys.modules[name], "FSDPParamGroup", None) for name in MODULES if name in sys.modules
        ]
        methods = [(owner, name, self._noting(name)) for owner in owners for name in WAITS]
        return [*methods, (self._clock.cuda.Stream, "wait_event", self._timed_wait)] if owners else []

    def _noting(self, method: str) -> Wrap:
        def make(original: Function) -> Function:
            def noted(parameters: Any, /, *args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling() or not self._collectives.on_training_thread():
                    return original(parameters, *args, **kwargs)
                outer, current = self._inside, self._recorder.current
                # FSDP2 finishes the last layers in a final callback, when the end of backward is being timed.
                if in_final_wait := isinstance(current, Call):
                    self._recorder.enter(phase_of(current))
                try:
                    process_group = getattr(parameters.mesh_info, "shard_process_group", None)
                    if process_group is not None and process_group.size() > 1:
                        self.group = self._groups.of(process_group)
                        self._inside = self.group, method
                except Exception as error:
                    self._recorder.fail(error)
                try:
                    return original(parameters, *args, **kwargs)
                finally:
                    self._inside = outer
                    if in_final_wait:
                        self._recorder.enter(current)

            return noted

        return make

    def _timed_wait(self, original: Function) -> Function:
        recorder = self._recorder

        def wait_event(stream: Any, /, *args: Any, **kwargs: Any) -> Any:
            if (
                is_dynamo_compiling()
                or not (inside := self._inside)
                or not self._collectives.on_training_thread()
            ):
                return original(stream, *args, **kwargs)
            entry: Entry = recorder.current
            try:
                if self._clock.is_compute_stream(stream) and not isinstance(entry, Call):
                    group, (name, source, purpose) = inside[0], WAITS[inside[1]]
                    group.before_call()
                    entry = Call(
                        name, source, group.label, group.members, purpose=purpose, phase=phase_of(entry)
                    )
                    entry.blocked, entry.sequence = True, group.after_call()
            except Exception as error:
                recorder.fail(error)
            previous = recorder.enter(entry)
            try:
                return original(stream, *args, **kwargs)
            finally:
                recorder.enter(previous)

        return wait_event

"""Times a GPU's waiting for collectives that run on other streams, as FSDP's and DeepSpeed's do.

Such a collective stalls nothing until the compute stream, or the host, is made to wait for its stream. So
each stream and each event is mapped to the last collective before it, whichever library made them.
"""

from typing import Any, NamedTuple

from ..core.patches import Patches
from ..core.recorder import Recorder
from ..core.tape import Call, phase_of
from ..core.wrapping import Function
from ..gpu.clock import DeviceClock

# Events are known by their ids, since holding one would keep it from being destroyed.
MAX_EVENTS = 4096


class _Pending(NamedTuple):
    call: Call
    stream: Any
    before: "_Pending | None"  # a collective on another stream that this one comes after


class SideStreams:
    def __init__(self, recorder: Recorder, clock: DeviceClock) -> None:
        self._recorder, self._clock = recorder, clock
        self._by_stream: dict[Any, _Pending] = {}
        self._by_event: dict[int, _Pending | None] = {}

    def install(self, patches: Patches) -> None:
        cuda = self._clock.cuda
        patches.require(cuda.Event, "record", self._record, "comm")
        patches.require(cuda.Event, "wait", self._stream_waits, "comm")
        patches.wrap(cuda.Event, "synchronize", self._host_waits_for_event)
        patches.wrap(cuda.Stream, "synchronize", self._host_waits_for_stream)
        patches.wrap(cuda, "synchronize", self._host_waits_for_all)
        patches.on_undo(self.forget)

    def forget(self) -> None:
        self._by_stream, self._by_event = {}, {}

    def takes(self, call: Call) -> bool:
        """Notes that the current stream is about to wait for `call`.

        Returns whether that is a side stream.
        """
        if self._clock.is_compute_stream(stream := self._current()):
            return False
        before = self._by_stream.get(stream)
        if before and before.call is call:  # It is waited for after a launch that was synchronous already.
            before = before.before
        if before and (before.stream == stream or before.call.group == call.group):
            before = None
        self._by_stream[stream] = _Pending(call, stream, before and before._replace(before=None))
        return True

    def _current(self) -> Any:
        return self._clock.cuda.current_stream(self._clock.index)

    def _record(self, original: Function, event: Any, /, stream: Any = None) -> Any:
        if self._by_stream:
            if len(self._by_event) >= MAX_EVENTS:
                self._by_event.clear()
            self._by_event[id(event)] = self._by_stream.get(self._current() if stream is None else stream)
        return original(event, stream)

    def _stream_waits(self, original: Function, event: Any, /, stream: Any = None) -> Any:
        if pending := self._by_event.get(id(event)):
            waiting = self._current() if stream is None else stream
            if self._clock.is_compute_stream(waiting):
                return self._stalled(pending, original, event, stream)
            if not pending.call.awaited:
                self._by_stream[waiting] = pending
        return original(event, stream)

    def _host_waits_for_event(self, original: Function, event: Any, /) -> Any:
        return self._stalled(self._by_event.get(id(event)), original, event)

    def _host_waits_for_stream(self, original: Function, stream: Any, /) -> Any:
        return self._stalled(self._by_stream.get(stream), original, stream)

    def _host_waits_for_all(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        unawaited = [pending for pending in self._by_stream.values() if not pending.call.awaited]
        return self._stalled(unawaited[-1] if unawaited else None, original, *args, **kwargs)

    def _stalled(self, pending: _Pending | None, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if pending is None or pending.call.awaited:
            return original(*args, **kwargs)
        recorder, before = self._recorder, pending.before
        previous = recorder.current
        try:
            # As in HSDP, a late member of the earlier collective's group holds up both. The stall belongs to
            # that one until its own stream has finished it.
            if before and not before.call.awaited and self._by_stream[before.stream].call is before.call:
                self._enter(before.call)
                self._clock.mark_next_on(before.stream)
            self._enter(pending.call)
            return original(*args, **kwargs)
        finally:
            recorder.enter(previous)

    def _enter(self, call: Call) -> None:
        call.awaited, call.phase = True, phase_of(self._recorder.current)
        self._recorder.enter(call)

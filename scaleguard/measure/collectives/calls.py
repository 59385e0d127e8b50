"""Records each collective as it is launched, and the time for which the rank is then blocked on it."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ...jobs_errors import reraise_if_the_jobs
from ...records.packet import SOME_COLLECTIVE
from ...records.phases import ASIDE
from ...records.steps import Flag, Purpose, Shape, label_of
from ..core.instrument import Instrument, Rank
from ..core.passive import unobserved
from ..core.recorder import graph_task
from ..core.tape import Call, phase_of
from ..core.wrapping import Function
from .callers import BUFFERS, GRADIENTS, SCALARS_BYTES, Callers
from .dispatcher import KERNELS, Operator
from .groups import MAX_GROUPS, Group, Groups, Sequence
from .roles import Roles
from .streams import SideStreams

# Collectives that nobody waits for are forgotten once there are this many.
MAX_UNAWAITED = 4096
IN_PYTHON = "a process group that is written in Python does not pass torch's dispatcher"


class Collectives(Instrument):
    needs_every_step = True

    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self.calls = 0  # that have been recorded
        self.reduction: Call | None = None  # what the end of this backward pass waits for, as DDP's does
        self.reducing_groups: set[Group] = set()  # those that have all-reduced gradients
        self.all_reduced: set[int] = set()  # the addresses that the job's own all-reduces have written
        self._gradient_bits = self._extra_bytes = 0
        self._groups, self.roles = Groups(), Roles(rank)
        self._sequence, self.callers = Sequence(), Callers()
        self._streams = SideStreams(rank.recorder, rank.recorder.device) if rank.recorder.device else None
        # Holding a Work would hold its tensors, so only the latest is held, until it has reached its caller.
        self._by_work: dict[int, tuple[weakref.ref[Any], Call]] = {}
        self._by_address: dict[int, Call] = {}  # of the tensors that it writes
        self._latest_work: object = None
        self._coalesced: Call | None = None  # the latest one that has no Work of its own
        self._batch: list[Call] = []  # the sends and receives among those, until NCCL launches them together
        self._from_anyone: tuple[Call, int, int] | None = (
            None  # a receive, with this rank's place and its tag
        )
        self._with_future: Call | None = None  # the latest one whose future was taken
        self._is_in_native_wait = self._sees_buffers = False
        self._bracketed_task = -1
        self._is_timing = self._has_other_threads = False

    def install(self) -> None:
        if type(dist.group.WORLD) is not dist.ProcessGroup:
            self.rank.facts.cannot_measure(IN_PYTHON, "comm")
            return
        patches, work = self.patches, getattr(dist, "Work", None)
        patches.on_undo(self.stop_timing)
        patches.on_undo(KERNELS.stop_listening)
        try:
            self.start_timing()
        except Exception as error:
            reraise_if_the_jobs(error)
            self.rank.facts.missing(f"A kernel for torch's collectives ({error})", ("comm",))
            self.close()
            return
        patches.when = lambda: self._is_timing and self.recorder.is_training()
        patches.require(work, "wait", self._wait, "comm")
        patches.wrap(work, "get_future", self._get_future)
        patches.wrap(torch._C.Future, "wait", self._wait_for_future)
        patches.wrap(dist.ProcessGroup, "_end_coalescing", self._end_coalescing)
        patches.wrap(getattr(dist, "Reducer", None), "_rebuild_buckets", self._native_wait)
        self._sees_buffers = patches.require(dist, "_broadcast_coalesced", self._native_wait)
        if self._streams:
            self._streams.install(patches)

    def step_ends(self) -> None:
        self._latest_work = None

    def backward_begins(self, tensors: Any) -> None:
        self.callers.gradients_are_fresh = True
        if self.recorder.backward_depth == 1:
            self.reduction = None

    def optimizer_stepped(self, optimizer: Any) -> None:
        self.callers.gradients_are_fresh = False

    def counters(self) -> dict[str, Any]:
        return {"gradient_bits": self._gradient_bits}

    def take_extra_bytes(self) -> int:
        """What the job's own collectives have moved since the last call, without losses and counters."""
        taken, self._extra_bytes = self._extra_bytes, 0
        return taken

    def start_timing(self) -> None:
        KERNELS.listen(self._launch, self._wait_tensor)
        self._is_timing = True

    def stop_timing(self, take_out: bool = False) -> None:
        self._is_timing, self._latest_work, self._by_work, self._by_address = False, None, {}, {}
        self._coalesced = self._with_future = self.reduction = None
        # torch does not guard its table of kernels against a thread that reads it meanwhile.
        KERNELS.stop_listening(take_out and not self._has_other_threads)
        if self._streams:
            self._streams.forget()

    def _launch(self, run: Callable[[], Any], operator: Operator, args: tuple[Any, ...]) -> Any:
        recorder, call, blocks = self.recorder, None, False
        try:
            if recorder.thread is not None and (call := self._record(operator, args)):
                blocks = not (operator.has_work and operator.argument("async_op", args, True))
                # gloo may hold up the launch of a send or a receive while the connection is busy.
                blocks |= operator.shape == Shape.PAIR and not recorder.device
                blocks = (blocks or self._is_in_native_wait) and self._stalls_here(call)
        except Exception as error:
            recorder.fail(error)
        if call is None:
            return run()
        if self._is_in_native_wait and blocks:
            recorder.enter(call)
        result = recorder.within(call, run) if blocks else run()
        try:
            if operator.has_work:
                self._expect(call, dist.Work.unbox(result[-1] if type(result) is tuple else result), args[0])
        except Exception as error:
            recorder.fail(error)
        return result

    def _record(self, operator: Operator, args: tuple[Any, ...]) -> Call | None:
        """Count the collective, and return it if it can block the training."""
        recorder, at = self.recorder, operator.places["process_group"]
        process_group = dist.ProcessGroup.unbox(args[at])
        if process_group.size() == 1:  # It is not counted, but the wait on its Work must be recognised.
            return Call(operator.name, "", 0, 1) if recorder.is_training() else None
        group, name = self._groups.of(process_group), operator.name
        call = Call(name, "", group.label, group.members, operator.shape, phase=phase_of(recorder.current))
        with unobserved():
            call.bytes = 0 if name == "barrier" else max(map(_size, args[:at]))
            are_counts = name == "all_reduce" and any(one.dtype == torch.int32 for one in args[0][:1])
        call.source, call.purpose = self.callers.describe(name, call.bytes, are_counts, call.phase in ASIDE)
        call.name = GRADIENTS if call.source == GRADIENTS else name
        self.roles.note(call, process_group, args[0], operator.argument("src", args, -1))
        if call.purpose == Purpose.EXPERTS:
            with unobserved():
                call.received = _size(args[0])
        recorder.launched(call)
        if call.purpose == Purpose.GRADIENTS and call.bytes:
            self._note_gradients(name, group, args[0])
        elif call.purpose == Purpose.EXTRA and call.source != BUFFERS and call.bytes > SCALARS_BYTES:
            self._extra_bytes += call.bytes
        if call.purpose == Purpose.EXTRA and name == "all_reduce" and len(self.all_reduced) < MAX_UNAWAITED:
            self.all_reduced.update(addresses_of(args[0]))
        self.calls += 1
        # This is another thread. A background save delays no rank, but an unseen backward pass does.
        if not recorder.is_training():
            self._has_other_threads = True
            recorder.flag(Flag.UNOBSERVED * bool(call.name == GRADIENTS and not recorder.backward_depth))
            return None
        if operator.shape == Shape.PAIR:
            sender, receiver = operator.argument("src", args, -1), operator.argument("dst", args, group.place)
            kind = (group.place if name == "send" else sender, receiver, operator.argument("tag", args, 0))
            call.members = 2
            self._from_anyone = (call, *kind[1:]) if kind[0] < 0 else self._from_anyone
        else:
            kind = (-2, label_of(name), call.bytes if name == "all_reduce" else 0)
        call.sequence = self._sequence.next(recorder.numbered_step, group.label, *kind)
        if call.source == BUFFERS and not self._sees_buffers:
            recorder.flag(Flag.UNOBSERVED)
        return call

    def _note_gradients(self, operation: str, group: Group, tensors: Any) -> None:
        if operation == "all_reduce" and len(self.reducing_groups) < MAX_GROUPS:
            self.reducing_groups.add(group)
        while type(tensors) is list and tensors:
            tensors = tensors[0]
        if type(tensors) is not list:
            with unobserved():
                self._gradient_bits = 8 * tensors.element_size()

    def _expect(self, call: Call, work: Any, outputs: Any) -> None:
        """Remember the collective, to recognise it when the rank waits for it."""
        if work is None:
            self._coalesced = call
            self._batch += [call] * (call.shape == Shape.PAIR and len(self._batch) < MAX_UNAWAITED)
            return
        if len(self._by_work) + len(self._by_address) >= MAX_UNAWAITED:
            self._by_work, self._by_address = {}, {}
        self._latest_work, self._coalesced = work, None
        self._by_work[id(work)] = weakref.ref(work), call
        self._by_address |= dict.fromkeys(addresses_of(outputs), call)
        if call.name == GRADIENTS:
            self._bracket_end_of_backward(call)

    def _stalls_here(self, call: Call) -> bool:
        if call.members == 1 or (self._streams and self._streams.takes(call)):
            return False
        call.awaited, call.phase = True, phase_of(self.recorder.current)
        return True

    def _blocked_on(self, call: Call | None, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._latest_work = None
        try:
            call = call if call and self._stalls_here(call) else None
        except Exception as error:
            self.recorder.fail(error)
        return self.recorder.within(call, function, *args, **kwargs) if call else function(*args, **kwargs)

    def _call_of(self, work: Any) -> Call | None:
        known, call = self._by_work.get(id(work), (None, None))
        return call if known and known() is work else None

    def _wait(self, original: Function, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        # One that was launched before the timing began has no match, and so leaves comm and wait in doubt.
        call = self._call_of(work) or Call(SOME_COLLECTIVE, "an earlier collective", 0, 0, Shape.ROOTED)
        self._by_work.pop(id(work), None)
        result = self._blocked_on(call, original, work, *args, **kwargs)
        if (receive := self._from_anyone) and receive[0] is call:
            self._from_anyone = None
            with contextlib.suppress(AttributeError, RuntimeError):  # It then has no match.
                kind = (work._source_rank(), *receive[1:])
                call.sequence = self._sequence.next(self.recorder.numbered_step, call.group, *kind)
        return result

    def _wait_tensor(self, run: Callable[[], Any], tensor: torch.Tensor) -> Any:
        if not self.recorder.is_training():
            return run()
        return self._blocked_on(self._by_address.pop(next(addresses_of(tensor), 0), None), run)

    def _end_coalescing(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """NCCL launches a batch of collectives only here, and gives one Work for all of them."""
        call, batch, self._batch = self._coalesced, self._batch, []
        for member in batch:
            member.batch = call
        work = self._blocked_on(call, original, *args, **kwargs)
        if call and work is not None:
            self._by_work[id(work)] = weakref.ref(work), call
        return work

    def _native_wait(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Wraps torch functions that wait in C++ for what they launch.

        Each collective is timed until the next.
        """
        previous, self._is_in_native_wait = self.recorder.current, True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_in_native_wait, self._latest_work = False, None
            self.recorder.enter(previous)

    def _get_future(self, original: Function, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._with_future = self._call_of(work)
        return original(work, *args, **kwargs)

    def _wait_for_future(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Times a wait on a future.

        Futures are chained, so the time goes to the latest collective that has one, or to DDP's reduction.
        """
        call = self._with_future
        return self._blocked_on(
            self.reduction if call and call.name == GRADIENTS else call, original, *args, **kwargs
        )

    def _bracket_end_of_backward(self, call: Call) -> None:
        """Queues autograd callbacks around DDP's wait for the gradients.

        DDP waits in C++, in a final callback that it queues after its last launch.
        """
        queue = getattr(getattr(torch.autograd.Variable, "_execution_engine", None), "queue_callback", None)
        if queue is None or graph_task is None:
            self.rank.facts.missing("autograd's queue_callback or _current_graph_task_id", ("comm",))
            return
        if self.reduction is None or not self.recorder.backward_depth:
            self.reduction = call
        if (task := graph_task()) not in (-1, self._bracketed_task):
            self._bracketed_task = task
            queue(lambda: self._compute_ends(queue))

    def _compute_ends(self, queue: Function) -> None:
        call, recorder, self._latest_work = self.reduction, self.recorder, None
        if call and recorder.current is not call:
            previous = recorder.enter(call)
            queue(lambda: recorder.enter(previous))


def _size(value: Any) -> int:
    if type(value) is list:
        return sum(map(_size, value))
    return 0 if value.is_sparse else int(value.nbytes)


def addresses_of(value: Any) -> Iterator[int]:
    """The start address of each tensor's storage, which is the same for all its views."""
    for tensor in value if type(value) is list else [value]:
        if type(tensor) is not list:
            with unobserved():
                is_dense = tensor.layout == torch.strided
                address = is_dense and tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()
            yield address

"""Samples the stacks of loader workers. A thread in each worker sends them to its rank, and never waits."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

import msgspec
from torch.utils.data._utils import worker as torch_worker

from ...background.threads import start_thread
from ...records.stacks import WORKERS, Frame
from ..hangs.yields import loop_counts
from .frames import Stack, frames_of, library_frames, own_place, shown, stack_of
from .stack_sampler import Seen, StackSampler

# A worker reports this soon after it starts, and then after pauses that grow with its age.
FIRST_REPORT_S, LONGEST_REPORT_S, AGE_PER_REPORT = 0.1, 2.0, 8
MAX_REPORT_BYTES, MAX_REPORTED_STACKS = 65_536, 24
_FETCH = "torch.utils.data._utils.fetch"


class WorkerReport(msgspec.Struct, array_like=True):
    process: int
    data: int  # the id of its data set, which a forked worker shares with its rank
    stacks: list[tuple[Stack, list[float]]]
    has_moved: bool  # whether it has prepared a sample since its last report
    stuck_stack: tuple[str, ...]  # where it is, if it has work and has made no progress
    stuck_at: Frame | None


class _SampledWorkerLoop:
    """Takes the place of torch's function. It can be pickled, as a spawned worker needs."""

    def __init__(self, sending: socket.socket, original: Any) -> None:
        self.sending, self.original, self.born = sending, original, time.monotonic()

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_spawned_worker, (self.sending, self.born)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):  # The worker then goes unsampled.
            watch = _Watch(self.sending, self.born, id(args[1]))
            start_thread("stacks", watch.run)
        return self.original(*args, **kwargs)


def _in_spawned_worker(sending: socket.socket, born: float) -> _SampledWorkerLoop:
    loop = _SampledWorkerLoop(sending, torch_worker._worker_loop)
    loop.born = born
    return loop


class _Watch:
    def __init__(self, sending: socket.socket, born: float, data: int) -> None:
        self._sending, self._data, self._thread = sending, data, threading.get_ident()
        self._sampler = StackSampler(self._thread, threading.get_native_id(), born)
        self._position: tuple[int, ...] | None = None

    def run(self) -> None:
        began = time.monotonic()
        due = began + FIRST_REPORT_S
        with contextlib.suppress(Exception):  # The rank has stopped listening.
            while True:
                pause_s = self._sampler.sample(self._look)
                if (now := time.monotonic()) >= due:
                    self._report()
                    pause_s = self._sampler.next_pause_s()
                    due = now + min(max((now - began) / AGE_PER_REPORT, FIRST_REPORT_S), LONGEST_REPORT_S)
                time.sleep(pause_s)
        self._sampler.stop()

    def _look(self, _: float) -> Seen:
        frames = frames_of(self._thread)
        return ((WORKERS, WORKERS), stack_of(frames)) if _is_working(frames) else ((None, None), ())

    def _report(self) -> None:
        table, self._sampler.table = self._sampler.table, {}
        self._sampler.asked.clear()
        largest = sorted(table.items(), key=lambda item: -item[1][0])[:MAX_REPORTED_STACKS]
        frames, before = frames_of(self._thread), self._position
        self._position = (*loop_counts(frames), _batch_number(frames)) if _is_working(frames) else None
        is_stuck = before is not None and self._position == before
        report = WorkerReport(
            os.getpid(),
            self._data,
            [(stack, numbers) for (_, stack), numbers in largest],
            self._position != before,
            shown(frames) if is_stuck else (),
            own_place(frames) if is_stuck else None,
        )
        del frames
        with contextlib.suppress(BlockingIOError):
            self._sending.send(msgspec.msgpack.encode(report), socket.MSG_DONTWAIT)


def _is_working(frames: list[FrameType]) -> bool:
    """Whether the worker does anything but wait for its next indices."""
    return len(frames) > 1 and not frames[-2].f_code.co_filename.endswith("queues.py")


def _batch_number(frames: list[FrameType]) -> int:
    fetching = any(module == _FETCH for module, _, _ in library_frames(frames))
    number = frames[-1].f_locals.get("idx") if fetching else None
    return number if type(number) is int else -1


class WorkerStacks:
    """Receives the workers' samples on the rank. Workers that start while this is installed are sampled."""

    def __init__(self) -> None:
        self.stays = False  # It is installed for the life of the process.
        self._receiving: socket.socket | None = None
        self._loop: _SampledWorkerLoop | None = None
        self._process = 0

    def install(self) -> None:
        if self._process != os.getpid():  # A forked rank must not read what its parent's workers send.
            self._uninstall()
        if self._loop is None and hasattr(socket, "AF_UNIX") and hasattr(torch_worker, "_worker_loop"):
            self._receiving, sending = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
            self._loop, self._process = _SampledWorkerLoop(sending, torch_worker._worker_loop), os.getpid()
            torch_worker._worker_loop = self._loop

    def remove(self) -> None:
        if not self.stays and self._process == os.getpid():  # A forked worker goes on sending.
            self._uninstall()

    def reports(self) -> Iterator[WorkerReport]:
        with contextlib.suppress(OSError):
            while receiving := self._receiving:
                data = receiving.recv(MAX_REPORT_BYTES, socket.MSG_DONTWAIT)
                with contextlib.suppress(msgspec.DecodeError):
                    yield msgspec.msgpack.decode(data, type=WorkerReport)

    def _uninstall(self) -> None:
        loop, receiving, self._loop, self._receiving = self._loop, self._receiving, None, None
        if loop and receiving:
            if torch_worker._worker_loop is loop:
                torch_worker._worker_loop = loop.original
            receiving.close()
            loop.sending.close()


WORKER_STACKS = WorkerStacks()

"""A simulated CUDA device, with the parts of `torch.cuda` and of NVML that ScaleGuard uses.

It has the pitfalls of a real one. A launch returns at once until the queue is full, a collective holds up
only its stream, and events fail where CUDA's would. Times are worked out rather than slept, so a busy machine
does not change them.
"""

import contextlib
import threading
import time
import weakref
from collections import deque
from types import ModuleType, SimpleNamespace

import pynvml

NVML_PERIOD_S = 1 / 6


class Work:
    """An entry of a stream's queue. It takes `seconds` from when its turn has come and `after` allows."""

    def __init__(self, issued, seconds, after, is_kernel, spins):
        self.issued, self.seconds, self.after, self.is_kernel = issued, seconds, after, is_kernel
        self.end = None  # until it is known
        self.spins = spins  # A collective's kernel runs while it waits for its peers.


class Stream:
    def __init__(self, device):
        self._device, self._free_at = device, 0.0
        self._unknown, self._queued = deque(), deque()
        self.spinning_since = None  # set while a collective waits for a peer whose arrival time is unknown
        self.last = self.add()

    def launch(self, ms, after=None):
        """Queues a kernel. `after` maps the time of its turn to its start time, or to None while unknown."""
        while self._backlog() >= self._device.queue_limit:
            time.sleep(0.0002)
        self._queued.append(self.add(ms / 1000, after, is_kernel=True, spins=True))

    def wait_for(self, other):
        """A wait that torch makes in C++, where no wrapper sees it."""
        self.wait_for_work(other.last)

    def wait_for_work(self, awaited):
        self.add(after=lambda _: awaited.end)

    def query(self):
        return self._device.has_done(self.last)

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self):
        (event := self._device.Event()).record(self)
        return event

    def synchronize(self):
        self._device.wait_on_host(self.last)

    def add(self, seconds=0.0, after=None, is_kernel=False, spins=False):
        with self._device.lock:
            self.last = Work(self._device.now(), seconds, after, is_kernel, spins)
            self._unknown.append(self.last)
            self._device.advance()
            return self.last

    def advance(self):
        """Work out the times that can be known by now, and return whether there were any."""
        before = len(self._unknown)
        while self._unknown:
            work = self._unknown[0]
            turn = max(self._free_at, work.issued)
            if (start := work.after(turn) if work.after else turn) is None:
                self.spinning_since = turn if work.spins else None
                break
            self.spinning_since = None
            self._unknown.popleft().end = self._free_at = max(turn, start) + work.seconds
            if work.is_kernel:
                self._device.kernels.append((turn if work.spins else work.end - work.seconds, work.end))
        return len(self._unknown) < before

    def _backlog(self):
        while self._queued and self._device.has_done(self._queued[0]):
            self._queued.popleft()
        return len(self._queued)


class Device(ModuleType):
    Stream = Stream

    def __init__(self, now=time.perf_counter, queue_limit=1024):
        super().__init__("cuda")
        self.now, self.queue_limit, self.lock = now, queue_limit, threading.RLock()
        self.streams, self.kernels = [], []
        self.streams += [Stream(self), Stream(self)]
        self.compute, self.side = self.streams
        self.current = self.compute
        self.capturing_thread = None
        self.events, self.events_made, self.events_recorded = weakref.WeakSet(), 0, 0
        self.threads = set()  # that have touched an event or the allocator
        self.retries = 0
        self.synchronize = lambda: [self.wait_on_host(stream.last) for stream in self.streams]
        device = self

        class CUDAGraph:
            __module__ = "torch.cuda.graphs"

            def capture_begin(self):
                device.capturing_thread = threading.get_ident()

            def capture_end(self):
                device.capturing_thread = None

        self.CUDAGraph = CUDAGraph
        self.Event = type("Event", (_Event,), {"_device": self})

    def new_stream(self, **_):
        self.streams.append(Stream(self))
        return self.streams[-1]

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def current_stream(self, _=None):
        return self.current

    def is_current_stream_capturing(self):
        return self.capturing_thread == threading.get_ident()

    def get_device_properties(self, _):
        """Its memory copies 100 MB a second, so that a small model's copies take a visible time."""
        return SimpleNamespace(memory_clock_rate=10**5, memory_bus_width=8)

    def memory_stats_as_nested_dict(self, _):
        self.threads.add(threading.get_ident())
        return {"num_alloc_retries": self.retries}

    def item(self):
        """What `.item()` does: it waits for the compute stream, in C++."""
        self.wait_on_host(self.compute.last)

    def wait_on_host(self, last):
        """Blocks until `last` is done. It spins for the final 3 ms, so that it returns without delay."""
        while not self.has_done(last):
            time.sleep(0.0005 if last.end is None else max(last.end - self.now() - 0.003, 0))

    def has_done(self, work):
        self.advance()
        return work.end is not None and work.end <= self.now()

    def advance(self):
        with self.lock:
            while sum(stream.advance() for stream in self.streams):
                pass

    @contextlib.contextmanager
    def running(self):
        """Advance the device while its host is blocked, so that its peers see it reach collectives."""

        def run():
            while not stop.wait(0.002):
                self.advance()

        stop = threading.Event()
        (thread := threading.Thread(target=run, daemon=True)).start()
        try:
            yield self
        finally:
            stop.set()
            thread.join(10)

    def utilisation(self):
        """NVML's figure: the share of its last period in which any kernel ran, on whichever stream."""
        with self.lock:
            now = self.now()
            busy, covered = 0.0, now - NVML_PERIOD_S
            self.kernels = sorted(kernel for kernel in self.kernels if kernel[1] > covered)
            spinning = [(since, now) for stream in self.streams if (since := stream.spinning_since)]
            for start, end in sorted(self.kernels + spinning):
                busy += max(min(end, now) - max(start, covered), 0)
                covered = max(covered, end)
            return pynvml.c_nvmlUtilization_t(gpu=round(100 * busy / NVML_PERIOD_S))

    @property
    def nvml(self):
        replies = {
            "nvmlInit": lambda: None,
            "nvmlDeviceGetHandleByUUID": lambda _: "handle",
            "nvmlDeviceGetMaxClockInfo": lambda *_: 2000,
            "nvmlDeviceGetClockInfo": lambda *_: 1900,
            "nvmlDeviceGetUtilizationRates": lambda _: self.utilisation(),
            "nvmlDeviceGetCurrentClocksEventReasons": lambda _: 0,
        }
        return SimpleNamespace(**vars(pynvml) | replies)


class _Event:
    """A simulated CUDA event. It fails where CUDA would, and also if a timing event is waited for."""

    def __init__(self, enable_timing=False):
        self._work, self._is_for_timing = None, enable_timing
        if enable_timing:
            self._device.events_made += 1
            self._device.events.add(self)

    def record(self, stream=None):
        if self._is_for_timing:
            assert self.query(), "recorded again before it was reached"
            self._device.events_recorded += 1
        self._work = (stream or self._device.current).add()

    def wait(self, stream=None):
        assert not self._is_for_timing
        (stream or self._device.current).wait_for_work(self._work)

    def synchronize(self):
        assert not self._is_for_timing
        self._device.wait_on_host(self._work)

    def query(self):
        self._device.threads.add(threading.get_ident())
        if self._device.capturing_thread:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        return self._work is None or self._device.has_done(self._work)

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("CUDA error: device not ready")
        return 1000 * (end._work.end - self._work.end)

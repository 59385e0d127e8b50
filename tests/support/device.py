"""A simulated CUDA device, with the part of `torch.cuda` that the clock uses.

Each stream is a real thread that works through its queue behind the host's back.
"""

import queue
import threading
import time


class Stream:
    def __init__(self):
        self._queue = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def launch(self, ms):
        """A kernel. Like every call here, it returns at once."""
        self._queue.put(lambda: time.sleep(ms / 1000))

    def wait_for(self, other):
        reached = threading.Event()
        other.then(reached.set)
        self._queue.put(reached.wait)

    def then(self, action):
        self._queue.put(action)

    def close(self):
        self._queue.put(None)
        self._thread.join(10)

    def _work(self):
        while action := self._queue.get():
            action()


class Device:
    def __init__(self):
        self.compute, self.side = Stream(), Stream()
        self.current = self.compute
        self.capturing = False
        self.events_made = 0
        self.threads = set()  # that have touched an event

    def current_stream(self, _=None):
        return self.current

    def is_current_stream_capturing(self):
        return self.capturing

    def Event(self, enable_timing):
        assert enable_timing
        self.events_made += 1
        return _Event(self)

    def close(self):
        self.compute.close()
        self.side.close()


class _Event:
    """It has no `synchronize`, and fails where CUDA would."""

    def __init__(self, device):
        self._device, self._at, self._pending = device, None, False

    def record(self, stream):
        self._touch()
        assert not self._pending, "recorded again before it was reached"
        self._pending = True
        stream.then(self._reach)

    def query(self):
        self._touch()
        return not self._pending

    def elapsed_time(self, end):
        self._touch()
        if self._pending or end._pending:
            raise RuntimeError("CUDA error: device not ready")
        return 1000 * (end._at - self._at)

    def _reach(self):
        self._at, self._pending = time.perf_counter(), False

    def _touch(self):
        self._device.threads.add(threading.get_ident())
        if self._device.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

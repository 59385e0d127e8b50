"""Runs the suite in stages, by marker, when pytest-xdist distributes it as `make test` does.

All workers run the unmarked tests, one runs the `alone` tests, `TIMED_WORKERS` run the `timed` tests, and one
runs the `serial` tests. During the last two stages, the other workers run the `untimed` and `quick` tests at
the kernel's idle priority, which gives them the time in which the timed jobs sleep.
"""

import contextlib
import fcntl
import os
import zlib

import psutil
import pytest

UNMARKED, ALONE, TIMED, SERIAL, BACKGROUND = range(5)
# Where a test has several of these markers, the first counts.
STAGES = {"alone": ALONE, "serial": SERIAL, "timed": TIMED, "untimed": BACKGROUND, "quick": BACKGROUND}
TIMED_WORKERS = 3


def stage_of(item):
    return next((stage for name, stage in STAGES.items() if item.get_closest_marker(name)), UNMARKED)


def shares_a_fixture(item):
    return any(found[-1].scope == "module" for found in item._fixtureinfo.name2fixturedefs.values())


def place_of(item):
    """A fixed shuffle mixes the tests that compute with those that sleep."""
    name = item.path.name if shares_a_fixture(item) else item.nodeid
    return stage_of(item), not item.get_closest_marker("long"), zlib.crc32(name.encode())


def pytest_configure(config):
    if hasattr(config, "workerinput") and config.getvalue("loadgroup"):
        config.pluginmanager.register(StagedWorker(os.path.dirname(config.getoption("basetemp"))))


class StagedWorker:
    """A worker holds a shared lock on each stage until it has moved on, or has ended in whatever way."""

    def __init__(self, folder):
        self._stage = UNMARKED
        self._locks = [os.open(f"{folder}/stage-{at}.lock", os.O_CREAT | os.O_RDWR) for at in range(SERIAL)]
        for lock in self._locks:
            fcntl.flock(lock, fcntl.LOCK_SH)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items):
        """One worker runs all tests of a group, and the workers take the groups in this order."""
        items.sort(key=place_of)
        for at, item in enumerate(items):
            shared = item.path.stem if shares_a_fixture(item) else None
            groups = {ALONE: "alone", TIMED: f"timed-{at % TIMED_WORKERS}", SERIAL: "serial"}
            if group := groups.get(stage_of(item), shared):
                item.add_marker(pytest.mark.xdist_group(group))

    # This wraps pytest-timeout's hook, so the wait does not count against the test.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item):
        if (stage := stage_of(item)) > self._stage:
            self._enter(stage)
        return (yield)

    def _enter(self, stage):
        self._stage = stage
        for lock in self._locks[:stage]:
            fcntl.flock(lock, fcntl.LOCK_UN)
        for lock in self._locks[: TIMED if stage == BACKGROUND else stage]:
            fcntl.flock(lock, fcntl.LOCK_EX)
            fcntl.flock(lock, fcntl.LOCK_UN)
        if stage == BACKGROUND:
            take_idle_priority()

    def pytest_sessionfinish(self):
        """A test that forks may have left copies of the locks, which the worker's end would not release."""
        for lock in self._locks:
            fcntl.flock(lock, fcntl.LOCK_UN)


def take_idle_priority():
    """Gives this process and its fork server the idle priority. Only root could take that back.

    Linux shares the cores equally among sessions, whatever their priority. So a test that starts a session,
    as torchrun, Chromium and the trials of `scale` and `tune` do, must not be marked `untimed`.
    """
    for process in (own := psutil.Process(), *own.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            for thread in process.threads():
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))

"""The sampler's correction for the GIL, on a real thread."""

import sys
import threading
import time

import pytest
import torch

from scaleguard.measure.stacks import profiler, stack_sampler
from scaleguard.records.phases import DATA, OTHER
from scaleguard.records.stacks import RIVALS
from tests.launchers.launching import in_process
from tests.support.guilty import Guilty
from tests.support.tapes import new_recorder
from tests.support.tiny import fit


def python_and_then_a_sleep(folder, ms):
    def after_step(_):
        Guilty("rebuild_mask", ms)()
        Guilty("query_database", ms)()

    before = sys.getswitchinterval()
    guard = fit("ignite", torch.randn(1500 // ms, 4, 8), folder, after_step=after_step)[1]
    assert sys.getswitchinterval() == before
    return {time.function: time.ms for time in guard.report.functions if time.phase == "callbacks"}


@pytest.mark.serial
def test_python_that_is_shorter_than_the_switch_interval_is_seen(tmp_path):
    """Uncorrected, a sampler sees none of it."""
    found, _ = in_process(python_and_then_a_sleep, tmp_path, tmp_path, 3)
    assert 0.2 < found["rebuild_mask"] / sum(found.values()) < 0.7


def test_a_stack_is_not_booked_to_a_phase_that_ended_while_it_was_read(monkeypatch):
    def read_late(*threads):
        recorder.enter(DATA)
        return read(*threads)

    recorder, read = new_recorder(), profiler.frames_of
    recorder.thread = threading.get_ident()
    recorder.batch_begins(1, 1)
    recorder.enter(OTHER)
    look = profiler.Profiler(recorder, None, 0, 1, 0)._look
    monkeypatch.setattr(profiler, "frames_of", read_late)
    assert look(0) == ((OTHER, None), ())
    phases, stack = look(0)
    assert phases == (DATA, DATA) and stack


def test_the_switch_interval_is_put_back_once_another_thread_holds_the_gil():
    sampler = stack_sampler.StackSampler(threading.get_ident(), threading.get_native_id(), time.monotonic())
    usual_s = sys.getswitchinterval()
    try:
        for _ in range(stack_sampler.MIN_MISSED):
            sampler._consider_a_close_look(missed=True, interrupted=False)
        assert sys.getswitchinterval() < usual_s
        while not sampler.table:
            time.sleep(sampler.sample(lambda _: ((RIVALS, RIVALS), ())))
        assert sys.getswitchinterval() == usual_s
    finally:
        sampler.stop()

"""What a host would have cost its device, from stretches on both clocks."""

from scaleguard.measure.gpu.host_pace import HostPace
from scaleguard.measure.gpu.times import Stretch
from scaleguard.records.phases import FORWARD, OTHER


def excess_of_step(pace, other_s, lag_s):
    """The host launches 90 ms of work in 40 ms, and then spends `other_s` with the device `lag_s` behind."""
    pace.add(Stretch(FORWARD, 0, 0.09, host_s=0.04, lag_s=1))
    pace.add(Stretch(OTHER, 0.09, 0.09, host_s=other_s, lag_s=lag_s))
    return pace.step_ends(met=True)


def test_a_host_that_was_once_quick_is_not_slow_when_it_waits_for_an_earlier_step():
    pace = HostPace()
    assert excess_of_step(pace, 0.014, lag_s=0.01) is None  # It may have synchronised, and was quick anyway.
    assert [excess_of_step(pace, 0.16, lag_s=0.35) for _ in range(3)] == [None] * 3


def test_a_host_that_is_slow_in_every_step_has_its_excess():
    pace = HostPace()
    assert [round(excess_of_step(pace, 0.16, lag_s=0.35)[OTHER]) for _ in range(3)] == [110] * 3

"""The advice that comes with a named function, from made-up stack samples."""

import pytest

from scaleguard.records.phases import DATA, TO_DEVICE
from scaleguard.records.stacks import Frame, Period, Profile, StackTime
from tests.support.simulated import Job

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("own", [True, False])
def test_only_the_users_own_function_is_to_be_made_cheaper(own):
    time = StackTime(DATA, (0,), ms=2400, samples=60, in_python=60, interrupted=60, running=0, blocked=0)
    profile = Profile((Frame("histogram", "/code/counts.py", 7, own),), (Period(1, 60, (time,)),))
    [finding] = Job(1).add("data", 40).set(profiles={0: profile}).report().findings
    assert finding.rule == "input-bound" and "histogram (counts.py:7)" in finding.message
    assert "num_workers" in finding.fix and ("make it cheaper" in finding.fix) == own


@pytest.mark.parametrize("peer_was_watched", [True, False])
def test_a_peer_that_only_waits_needs_no_sample_to_be_compared_with(peer_was_watched):
    time = StackTime(TO_DEVICE, (0,), ms=2400, samples=60, in_python=0, interrupted=0, running=0, blocked=4)
    profiles = {1: Profile((Frame("take_lock", "/code/train.py", 7, True),), (Period(1, 60, (time,)),))}
    if peer_was_watched:
        profiles[0] = Profile((), (Period(1, 60, ()),))
    report = Job(2).add("to_device", 40, ranks=[1]).set(profiles=profiles).report()
    assert [code.function for code in report.findings[0].code] == ["take_lock"] * peer_was_watched
    assert report.functions[0].peers_ms == (0 if peer_was_watched else None)

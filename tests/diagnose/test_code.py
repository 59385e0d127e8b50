"""The advice that comes with a named function, from made-up stack samples."""

import pytest

from scaleguard.records.phases import DATA
from scaleguard.records.stacks import Frame, Period, Profile, StackTime
from tests.support.simulated import Job


@pytest.mark.parametrize("own", [True, False])
def test_only_the_users_own_function_is_to_be_made_cheaper(own):
    time = StackTime(DATA, (0,), ms=2400, samples=60, in_python=60, interrupted=60, running=0, blocked=0)
    profile = Profile((Frame("histogram", "/code/counts.py", 7, own),), (Period(1, 60, (time,)),))
    [finding] = Job(1).add("data", 40).set(profiles={0: profile}).report().findings
    assert finding.rule == "input-bound" and "histogram (counts.py:7)" in finding.message
    assert "num_workers" in finding.fix and ("make it cheaper" in finding.fix) == own

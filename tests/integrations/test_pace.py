import pytest

from scaleguard.integrations.pace import Backoff, ScalarFeed
from tests.support.simulated import Job
from tests.support.updates import updates


def test_pauses_grow_with_the_run_up_to_a_limit():
    backoff = Backoff(growth=1.0, shortest_s=15, longest_s=100)
    assert [now for now in range(1000, 1400) if backoff.due(now)] == [
        1000,
        1015,
        1030,
        1060,
        1120,
        1220,
        1320,
    ]
    assert backoff.due(1400, urgent=True)


def test_spending_is_held_to_the_allowance_and_urgent_writes_to_twice_that():
    for urgent, writes in ((False, 11), (True, 21)):
        backoff = Backoff(growth=0, longest_s=1, free_bytes=500, bytes_per_s=5)
        for now in range(101):
            backoff.spent_bytes += 100 * backoff.due(now, urgent)
        assert backoff.spent_bytes == 100 * writes


def taken(feed, update, now):
    with feed.taking(update, now) as scalars:
        return scalars


def test_a_point_covers_the_updates_that_were_skipped():
    job = Job(2, 80).add("data", 60, steps=slice(20, 40))
    feed = ScalarFeed(Backoff(growth=0, shortest_s=100, longest_s=100))
    points = [taken(feed, update, now).get("data_ms/rank_0") for now, update in enumerate(updates(job, None))]
    assert points == [pytest.approx(0.3, abs=0.1), None, None, pytest.approx(20.3, abs=0.1)]


@pytest.mark.parametrize(("steps", "logged"), [(8, [False, True]), (4, [True])])
def test_warm_up_is_logged_only_when_there_is_nothing_else(steps, logged):
    feed = ScalarFeed(Backoff(growth=0, longest_s=0))
    assert [bool(taken(feed, update, 0)) for update in updates(Job(2, steps), None, every=4)] == logged

"""How often a run gets diagnosed."""

from scaleguard.live.schedule import CHANGED_PAUSE_S, HEARTBEAT_S, STEADY_PAUSE_S, Schedule


def published_at(step_ms_at):
    """The run is an hour old."""
    schedule, steps, ms, times = Schedule(), 0.0, 0.0, []
    for now in range(1, 200):
        if step_ms := step_ms_at(now):
            steps, ms = steps + 1000 / step_ms, ms + 1000
        if schedule.is_due(now, bool(step_ms), (steps, ms)):
            schedule.published(now, 0.05, 3600, (steps, ms), confirming=False, healthy=True)
            times.append(now)
    return times


def test_a_steady_run_is_diagnosed_seldom():
    *_, earlier, later = published_at(lambda _: 50)
    assert later - earlier == STEADY_PAUSE_S


def test_a_fault_that_costs_30_percent_is_looked_at_twice_within_15_s_whenever_it_begins():
    for began in range(100, 130):
        times = published_at(lambda now, began=began: 50 if now < began else 50 / 0.7)
        assert len([time for time in times if began <= time <= began + 3 * CHANGED_PAUSE_S]) >= 2


def test_a_run_that_stands_still_shows_that_it_is_alive():
    *_, earlier, later = published_at(lambda now: 50 * (now < 20))
    assert later - earlier == HEARTBEAT_S


def test_a_young_run_is_left_alone_only_once_it_is_healthy():
    for healthy in (False, True):
        schedule = Schedule()
        schedule.published(0.3, 0.004, 0.3, (30, 300), confirming=False, healthy=healthy)
        assert schedule.is_due(0.5, True, (50, 500)) != healthy
        assert schedule.is_due(1.4, True, (100, 1400)) and schedule.is_due(2.4, True, (240, 2400))


def test_a_young_healthy_run_is_looked_at_less_often_until_its_pace_changes():
    schedule = Schedule()
    for now in (9, 10):
        schedule.published(now, 0.01, now, (100 * now, 1000 * now), confirming=False, healthy=True)
    assert not schedule.is_due(14, True, (1400, 14_000)) and schedule.is_due(15, True, (1500, 15_000))
    assert schedule.is_due(12, True, (1150, 12_000))

from scaleguard.measure.hangs.watcher import Watcher
from scaleguard.records.phases import FORWARD, OTHER, VALIDATION
from tests.support.tapes import new_recorder


class Watched:
    """A rank with a timeout of 100 s, looked at every second."""

    def __init__(self):
        self.recorder, self.now = new_recorder(), 0
        self.watcher = Watcher(self.recorder.thread, 100, 0)

    def status(self, now):
        return self.watcher.in_training(self.recorder, now)

    def stalls(self, phase, seconds):
        """Whether a step that spends `seconds` in `phase` passes the limit."""
        self.recorder.batch_begins(1, 1)
        self.recorder.enter(phase)
        statuses = [self.status(self.now + second) for second in range(1, seconds + 1)]
        self.now += seconds
        self.recorder.enter(OTHER)
        return any(status.idle_s >= status.limit_s for status in statuses)


def test_the_first_step_may_take_longer():
    rank = Watched()
    assert not rank.stalls(FORWARD, 150)
    assert rank.stalls(FORWARD, 150)


def test_the_limit_stretches_only_where_long_is_normal():
    rank = Watched()
    assert not any(rank.stalls(VALIDATION, seconds) for seconds in (1, 80, 140, 250))
    assert rank.stalls(FORWARD, 140)


def test_a_stall_past_the_limit_is_normal_once_it_has_come_twice():
    rank = Watched()
    assert [rank.stalls(VALIDATION, seconds) for seconds in (1, 300, 300, 300)] == [False, True, True, False]


def test_a_process_that_was_suspended_has_not_stalled():
    rank = Watched()
    rank.stalls(FORWARD, 1)
    rank.status(2)
    assert rank.status(5000).idle_s == 0

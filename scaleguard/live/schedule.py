"""When rank 0 diagnoses the run. That takes the GIL from the training thread, so it is done sparingly."""

# The pause after a diagnosis is this many times as long as that took.
PAUSE_FACTOR = 2000
# The pause is no longer than a share of a young run's age, unless even the lower factor would be missed.
AGE_PER_PAUSE, MIN_PAUSE_FACTOR = 5, 20
# These are the longest pauses while steps keep their pace, after that has changed by so much, and while a
# finding waits to be confirmed.
STEADY_PAUSE_S, CHANGED_PAUSE_S, CHANGE, CONFIRMING_PAUSE_S = 25.0, 5.0, 0.1, 1.5
# However young a run is, the pause is at least this long after it has been found healthy.
HEALTHY_PAUSE_S = 1.0
# A run that stands still is published this often all the same, which shows that it is alive.
HEARTBEAT_S = 30.0


class Schedule:
    def __init__(self) -> None:
        self._published_at = self._early = self._late = 0.0
        self._done = (0.0, 0.0)  # the steps and their milliseconds, at the last diagnosis
        self._step_ms = 0.0  # between the last two

    def is_due(self, now: float, has_news: bool, done: tuple[float, float]) -> bool:
        """`done` are the steps so far and their milliseconds."""
        if not has_news:
            return now >= self._published_at + HEARTBEAT_S
        return now >= self._late or (now >= self._early and self._has_changed(done))

    def published(
        self,
        now: float,
        cost_s: float,
        age_s: float,
        done: tuple[float, float],
        confirming: bool,
        healthy: bool,
    ) -> None:
        shortest_s = max(cost_s * MIN_PAUSE_FACTOR, HEALTHY_PAUSE_S if healthy else 0.0)

        def after(longest_s: float) -> float:
            longest_s = CONFIRMING_PAUSE_S if confirming else longest_s
            return now + max(min(cost_s * PAUSE_FACTOR, longest_s, age_s / AGE_PER_PAUSE), shortest_s)

        # A change may be too young to be judged, so it gets a second look soon.
        self._early = after(CHANGED_PAUSE_S)
        self._late = self._early if self._has_changed(done) else after(STEADY_PAUSE_S)
        self._published_at, self._step_ms, self._done = now, self._step_ms_since(done) or self._step_ms, done

    def _step_ms_since(self, done: tuple[float, float]) -> float:
        steps = done[0] - self._done[0]
        return (done[1] - self._done[1]) / steps if steps > 0 else 0.0

    def _has_changed(self, done: tuple[float, float]) -> bool:
        step_ms = self._step_ms_since(done)
        return step_ms > 0 and abs(step_ms - self._step_ms) > CHANGE * self._step_ms

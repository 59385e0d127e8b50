"""When rank 0 diagnoses the run. That takes the GIL from the training thread, so it is done sparingly."""

# The pause after a diagnosis is this many times as long as that took.
PAUSE_FACTOR = 2000
# In a young run the pause is at most its age over AGE_PER_PAUSE, but always at least MIN_PAUSE_FACTOR times
# as long as the diagnosis took.
AGE_PER_PAUSE, MIN_PAUSE_FACTOR = 5, 20
# The longest pause is STEADY_PAUSE_S while the step time is steady, CHANGED_PAUSE_S once it has changed by
# the share CHANGE, and CONFIRMING_PAUSE_S while a finding waits to be confirmed.
STEADY_PAUSE_S, CHANGED_PAUSE_S, CHANGE, CONFIRMING_PAUSE_S = 25.0, 5.0, 0.1, 1.5
# However young a run is, the pause is at least this long after it has been found healthy. While its step time
# then stays the same, the pause is twice that, or up to its age over AGE_PER_HEALTHY_PAUSE.
HEALTHY_PAUSE_S, AGE_PER_HEALTHY_PAUSE = 1.0, 2
# A run without new steps is still published this often, to show that it is alive.
HEARTBEAT_S = 30.0


class Schedule:
    def __init__(self) -> None:
        self._published_at = self._early = self._late = 0.0
        self._done = (0.0, 0.0)  # the steps and their milliseconds, at the last diagnosis
        self._step_ms = 0.0  # between the last two

    def is_due(self, now: float, has_news: bool, done: tuple[float, float]) -> bool:
        """Whether it is time to diagnose again. `done` are the steps so far and their milliseconds."""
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

        def after(longest_s: float, age_per_pause: float = AGE_PER_PAUSE) -> float:
            longest_s = CONFIRMING_PAUSE_S if confirming else longest_s
            return now + max(min(cost_s * PAUSE_FACTOR, longest_s, age_s / age_per_pause), shortest_s)

        # A change of pace may be too recent to judge, so the next diagnosis comes sooner.
        self._early = after(CHANGED_PAUSE_S)
        steady = after(STEADY_PAUSE_S, AGE_PER_HEALTHY_PAUSE if healthy else AGE_PER_PAUSE)
        steady = max(steady, now + 2 * HEALTHY_PAUSE_S * healthy)
        self._late = self._early if self._has_changed(done) else steady
        self._published_at, self._step_ms, self._done = now, self._step_ms_since(done) or self._step_ms, done

    def _step_ms_since(self, done: tuple[float, float]) -> float:
        steps = done[0] - self._done[0]
        return (done[1] - self._done[1]) / steps if steps > 0 else 0.0

    def _has_changed(self, done: tuple[float, float]) -> bool:
        step_ms = self._step_ms_since(done)
        return min(step_ms, self._step_ms) > 0 and abs(step_ms - self._step_ms) > CHANGE * self._step_ms

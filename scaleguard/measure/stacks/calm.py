"""Says whether a rank may look less often: rank 0 sees no loss, and the rank's own steps keep their pace."""

from collections.abc import Callable

from ..core.recorder import Recorder

# Steps have slowed if they have taken this many times as long as the earlier ones, and SLACK_S more.
SLOWER, SLACK_S = 1.1, 0.02
# After that, the rank is not calm for this long, in which rank 0 diagnoses the run again.
ALERT_S = 3.0


class Calm:
    def __init__(self, recorder: Recorder, wake: Callable[[], None]) -> None:
        """`wake` is called when the steps have slowed. Times are on the recorder's clock."""
        self._recorder, self._wake = recorder, wake
        self._first: tuple[int, float] | None = None  # a step soon after warm-up, and when it began
        self._since: tuple[int, float] | None = None  # the same when rank 0 was last heard, while calm
        self._alert_until = 0.0

    def hear(self, sees_no_loss: bool, now: float) -> bool:
        """Take rank 0's word, and return whether the rank is calm."""
        if self._since:
            self.holds(now)
        step = self._recorder.open_step
        has_pace = self._first is not None and step[0] > self._first[0]
        self._since = step if sees_no_loss and has_pace and now >= self._alert_until else None
        return self._since is not None

    def holds(self, now: float) -> bool:
        """Whether the rank is still calm. It must first be asked after warm-up."""
        first = self._first = self._first or self._recorder.open_step
        if (since := self._since) is None:
            return False
        step_s = (since[1] - first[1]) / (since[0] - first[0])
        if now - since[1] > SLOWER * step_s * (self._recorder.steps - since[0] + 1) + SLACK_S:
            self._since, self._alert_until = None, now + ALERT_S
            self._wake()
        return self._since is not None

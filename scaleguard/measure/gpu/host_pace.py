"""Works out how long a GPU would have waited for its own host, had it not been waiting for another rank.

Where all hosts are too slow for their GPUs, the slowest host sets the pace. The other GPUs build up a queue,
run it at full speed and then wait in the collective, so that one rank would look like a straggler.
"""

from ...records.phases import CALLBACKS, DATA, PHASES
from ..core.tape import phase_of
from .times import LAUNCH_LATENCY_S, NEGLIGIBLE_LAG, Stretch

# A host that takes longer than this many times its quickest may have been held up by its device's full queue.
UNHINDERED = 1.3


class HostPace:
    def __init__(self) -> None:
        self._quickest_s: dict[int, float] = {}  # by phase
        self._seen_alone: set[int] = set()  # the phases that have once run without a possible synchronisation
        # By phase in the open step: the host's time, and how much of it may have been a synchronisation.
        self._host_s: dict[int, float] = {}
        self._doubtful_s: dict[int, float] = {}
        # This is the host's own time less the device's, since the ranks last met.
        self._excess_s = [0.0] * len(PHASES)

    def add(self, stretch: Stretch) -> None:
        """Take note of a stretch outside any collective."""
        phase, device_s = phase_of(stretch.entry), stretch.end_s - stretch.start_s
        self._excess_s[phase] -= device_s
        # If the host leaves the stretch before the device reaches it, it cannot have synchronised in it.
        ran_ahead = stretch.host_s < stretch.lag_s
        if ran_ahead and phase in (DATA, CALLBACKS):  # These launch too little to fill the queue.
            self._excess_s[phase] += stretch.host_s
            return
        self._host_s[phase] = self._host_s.get(phase, 0.0) + stretch.host_s
        if not ran_ahead and stretch.lag_s > LAUNCH_LATENCY_S + NEGLIGIBLE_LAG * stretch.host_s:
            self._doubtful_s[phase] = self._doubtful_s.get(phase, 0.0) + stretch.lag_s

    def step_ends(self, met: bool) -> list[float] | None:
        """How much slower the host was than its GPU, in ms by phase.

        None if it was not, or the ranks have not met.
        """
        for phase, host_s in self._host_s.items():
            quickest_s = self._quickest_s[phase] = min(self._quickest_s.get(phase, host_s), host_s)
            if phase not in self._doubtful_s:
                self._seen_alone.add(phase)
            elif phase not in self._seen_alone:
                quickest_s = min(quickest_s, host_s - self._doubtful_s[phase])
            self._excess_s[phase] += host_s if host_s <= UNHINDERED * quickest_s else quickest_s
        self._host_s, self._doubtful_s = {}, {}
        if not met:
            return None
        excess_s, self._excess_s = self._excess_s, [0.0] * len(PHASES)
        if (total_s := sum(excess_s)) <= 0:
            return None
        over_s = [max(seconds, 0.0) for seconds in excess_s]
        return [1000 * seconds * total_s / sum(over_s) for seconds in over_s]

"""A point in a run, and the test of whether a finding has lasted long enough since then to be confirmed."""

from typing import NamedTuple

# A finding from timings is sure once it has held over this many further rounds and seconds. Where rounds are
# long, one more is enough once the longer time has passed.
LASTING_ROUNDS, LASTING_S, LONG_S = 8, 0.5, 3.0


class Moment(NamedTuple):
    seconds: float
    rounds: float

    def is_long_after(self, earlier: "Moment") -> bool:
        rounds = self.rounds - earlier.rounds
        return rounds >= 1 and self.seconds - earlier.seconds >= (
            LASTING_S if rounds >= LASTING_ROUNDS else LONG_S
        )

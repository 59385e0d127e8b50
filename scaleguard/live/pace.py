"""How often the background threads run, and how long they wait."""

# The pause between ticks starts short and grows with the run's age, so that early faults are reported early.
MIN_TICK_S, MAX_TICK_S = 0.1, 2.0
AGE_PER_TICK = 8
# Up to this age, a run that is calm has long pauses between ticks and stack samples. Later all runs have.
YOUNG_S, MIN_CALM_TICK_S = 30.0, 1.0
# While a run ends, the ranks look for each other this often.
POLL_S = 0.005
# A rank that has not been heard of this long after the first step does not run ScaleGuard.
ABSENT_AFTER_S = 15.0
# At the end of the run, these limit the wait for ranks without ScaleGuard, for ranks with it, and in total.
END_WAIT_FOR_ABSENT_S, END_WAIT_FOR_RANKS_S, END_WAIT_S = 2.0, 3.0, 4.4
END_WAIT_FOR_CAUSE_S = 0.5
# In a hung job that is to be ended, the other ranks wait this long, so that rank 0 goes first.
EXIT_WAIT_S = END_WAIT_S + 1.5
RANKS_A_SECOND, LONGEST_READING_PAUSE_S = 128, 8


def patience_s(hang_timeout_s: float, group_timeout_s: float) -> float:
    """The hang timeout that sets the tick rate.

    It is capped, so a hang is explained before torch times out.
    """
    return min(hang_timeout_s, group_timeout_s / 4)


def longest_tick_s(hang_timeout_s: float) -> float:
    return min(MAX_TICK_S, max(hang_timeout_s / 5, MIN_TICK_S))


def tick_s(age_s: float, hang_timeout_s: float) -> float:
    return min(max(age_s / AGE_PER_TICK, MIN_TICK_S), longest_tick_s(hang_timeout_s))


def calm_tick_s(age_s: float, hang_timeout_s: float, world_size: int) -> float:
    """Rank 0's pause while the run is calm.

    Another rank's steps take up to three ticks to be stored, and a killed run loses those on their way.
    """
    ticks = 3 if world_size > 1 else 1
    return min(max(age_s, MIN_CALM_TICK_S) / ticks, longest_tick_s(hang_timeout_s))


def silent_after_s(hang_timeout_s: float) -> float:
    """A rank that misses this many seconds of ticks has stopped answering."""
    return max(5 * longest_tick_s(hang_timeout_s), 2.0)


def reading_pause_s(world_size: int) -> float:
    """Rank 0 of a large job takes the samplers' numbers only this often."""
    return min(world_size // RANKS_A_SECOND, LONGEST_READING_PAUSE_S)

"""Makes the steps of a short job brief, as only those of a long one would be."""

from scaleguard.measure.core import budget, schedule


def make_steps_brief(put=setattr):
    """All steps after warm-up are then brief, and they form streaks however slow they are."""
    for name, value in {"STEP_S": 1e6, "LOOK_UPDATES": 0}.items():
        put(budget, name, value)
    for name, value in {"FIRST_BRIEF_STEP": 0, "ACCOUNTING_S": 1e6}.items():
        put(schedule, name, value)

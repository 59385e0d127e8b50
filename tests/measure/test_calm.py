"""When a rank may look less often."""

from types import SimpleNamespace

import pytest

from scaleguard.measure.stacks.calm import ALERT_S, Calm

pytestmark = pytest.mark.quick


def calm_at_step_20():
    """Steps have taken 0.1 s each. Returns a function that says if the rank is calm, and its wake-ups."""
    recorder, woken = SimpleNamespace(), []
    calm = Calm(recorder, lambda: woken.append(recorder.steps))

    def at(step, began, now=None, sees_no_loss=None):
        recorder.steps, recorder.open_step, now = step, (step, began), now or began
        return calm.holds(now) if sees_no_loss is None else calm.hear(sees_no_loss, now)

    assert not at(10, 1.0) and at(20, 2.0, sees_no_loss=True)
    return at, woken


def test_a_rank_is_calm_while_its_pace_holds_and_rank_0_sees_no_loss():
    at, woken = calm_at_step_20()
    assert at(30, 3.05, 3.15) and at(40, 4.1, sees_no_loss=True)
    assert not at(50, 5.1, sees_no_loss=False) and not at(51, 5.2) and not woken


@pytest.mark.parametrize(("step", "began", "now"), [(22, 2.2, 2.4), (30, 3.3, 3.3)], ids=["stall", "slower"])
def test_slower_steps_end_the_calm_at_once_whatever_rank_0_last_said(step, began, now):
    at, woken = calm_at_step_20()
    assert not at(step, began, now) and woken == [step]
    assert not at(step + 1, now + 0.1, sees_no_loss=True)
    assert at(step + 30, now + ALERT_S, sees_no_loss=True)

import numpy as np
import pytest

from scaleguard.measure.core.budget import BUDGET, CALL_S, CREDIT_S, LOOK_UPDATES, STEP_S, SWITCH_S, Budget

pytestmark = pytest.mark.untimed


def timed(walls_s, calls, first_step=1):
    """Which updates are timed. Timing one makes it longer."""
    budget, chosen = Budget(), [True]
    for step, wall_s in enumerate(walls_s[:-1], first_step):
        chosen.append(budget.times_next(step, wall_s + chosen[-1] * calls * CALL_S, chosen[-1] * calls))
    return np.array(chosen)


def test_what_the_budget_covers_is_always_timed():
    assert timed([0.2] * 50_000, 3).all()


@pytest.mark.parametrize(("wall_s", "calls"), [(1.0, 400), (0.1, 10), (0.005, 2), (0.02, 400)])
def test_a_long_run_keeps_to_the_budget_without_long_gaps(wall_s, calls):
    walls_s = wall_s * np.random.default_rng(0).lognormal(0, 0.2, 100_000)
    chosen = timed(walls_s, calls)
    spent_s, opening_s = chosen.sum() * calls * CALL_S, CREDIT_S + LOOK_UPDATES * calls * CALL_S
    assert opening_s < spent_s < 1.02 * BUDGET * walls_s.sum() + opening_s
    assert chosen[:LOOK_UPDATES].all()
    assert np.diff(np.flatnonzero(chosen)).max() < 4 * (calls * CALL_S + SWITCH_S) / (BUDGET * wall_s)


def test_a_rank_with_fewer_collectives_times_every_update_that_the_others_do():
    fewer, more = (timed([1.0] * 5000, calls) for calls in (150, 400))
    assert (fewer >= more).all() and fewer.sum() > 2 * more.sum()


def test_ranks_that_count_updates_differently_still_time_the_same_steps():
    whole, one_fewer = timed([1.0] * 5000, 400), timed([1.0] * 4999, 400, first_step=2)
    assert (whole[101:] == one_fewer[100:]).all() and whole[101:].any()


@pytest.mark.parametrize(
    ("wall_s", "calls", "are_out"), [(1.0, 400, True), (0.05, 2, False), (1.0, 5, False)]
)
def test_the_kernels_go_out_only_where_passing_calls_on_would_cost_more(wall_s, calls, are_out):
    budget, is_timed = Budget(), True
    for step in range(5000):
        is_timed = budget.times_next(step, wall_s, calls * is_timed)
    assert budget.takes_kernels_out == are_out


@pytest.mark.parametrize("period", [2, 4, 10, 16])
def test_the_timed_updates_share_no_rhythm_with_the_job(period):
    counts = np.bincount(np.flatnonzero(timed([1.0] * 50_000, 400)) % period)
    assert len(counts) == period and counts.max() < 1.2 * counts.min()


def test_a_job_that_turns_slower_gets_a_close_look():
    chosen = timed([1.0] * 2000 + [1.3] * 100, 400)
    assert chosen[1900:2000].mean() < 0.1 and chosen[2003 : 2002 + LOOK_UPDATES].all()


@pytest.mark.parametrize("wall_s", [0.0001, 0.002, 0.02])
def test_short_steps_without_collectives_keep_to_the_budget(wall_s):
    budget, is_timed, timed_steps, steps = Budget(), True, 0, 200_000
    for step in range(steps):
        is_timed = budget.times_next(step, wall_s + STEP_S * is_timed, 0)
        timed_steps += is_timed
    assert budget.step_is_costly
    assert 0.7 < (timed_steps * STEP_S - CREDIT_S) / (BUDGET * wall_s * steps) < 1.02


def test_long_steps_are_never_brief_however_many_collectives_they_have():
    budget = Budget()
    chosen = [budget.times_next(step, 1.0, 400) for step in range(100)]
    assert not all(chosen) and not budget.step_is_costly

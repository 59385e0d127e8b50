"""The search, on a simulated machine whose runs differ by chance and drift."""

import math

import numpy as np
import pytest

from scaleguard.records.facts import Loader, Machine
from scaleguard.tune.change import Seen
from scaleguard.tune.measured import Measured, OutOfTime, RunFailed, TooSlow
from scaleguard.tune.notes import Notes, RankNotes
from scaleguard.tune.pairs import Steps, gain, steps_of
from scaleguard.tune.result import result_of
from scaleguard.tune.search import Search
from tests.support.simulated import Job

pytestmark = pytest.mark.untimed

RUN_S = 5


def seen(job, **notes):
    return Seen(job.run(), job.report(), Notes(ranks=[RankNotes(**notes)] * job.world_size))


def starved(**options):
    job = Job(1, phases_ms={"data": 50}, **options)
    return job.facts(loader=Loader(workers=0), machine=Machine(host_cores=8))


HEALTHY, STARVED = seen(Job(2)), seen(starved())


class Machinery:
    """`speedup` gives the true gain of some settings, or raises."""

    def __init__(self, speedup, sick=STARVED, noise=0.03, drift=0.0, seed=0, budget_s=600):
        self.speedup, self.sick, self.noise, self.drift = speedup, sick, noise, drift
        self.random, self.left_s, self.made = np.random.default_rng(seed), budget_s, []

    def seconds_left(self):
        return self.left_s

    def first_run(self, steps, training_s):
        return self.run({}, steps, False)

    def run(self, settings, steps, checked, *_):
        self.left_s -= RUN_S
        if self.left_s < 0:
            raise OutOfTime
        self.made.append(settings)
        slower = math.exp(self.random.normal(0, self.noise) - self.drift * len(self.made))
        ms = np.full(steps, 100 * slower / (self.speedup(settings) if settings else 1))
        timed = Steps(ms, np.ones(steps), "steps", None, 0)
        return Measured(settings, self.sick, timed, RUN_S, checked)

    def tuned(self, also=()):
        search, interrupted = Search(self, None, also), False
        try:
            search.run()
        except KeyboardInterrupt:
            interrupted = True
        return result_of(search, also, interrupted, 0, "")


@pytest.mark.parametrize(("noise", "drift"), [(0.02, 0), (0.1, 0), (0.02, 0.01)])
def test_a_change_that_gains_nothing_is_hardly_ever_kept(noise, drift):
    results = [Machinery(lambda _: 1, noise=noise, drift=drift, seed=seed).tuned() for seed in range(300)]
    assert all(result.trials for result in results)
    assert sum(bool(result.settings) for result in results) <= 3
    assert all(result.speedup == 1 for result in results if not result.settings)


def test_a_real_gain_is_kept_and_its_interval_holds_the_truth():
    results = [Machinery(lambda _: 1.25, noise=0.05, seed=seed).tuned() for seed in range(300)]
    kept = [result for result in results if result.confirmed]
    assert len(kept) >= 294
    assert sum(one.speedup_low <= 1.25 <= one.speedup_high for one in kept) >= 0.9 * len(kept)
    assert np.mean([one.speedup for one in kept]) == pytest.approx(1.25, abs=0.015)


def test_the_sides_take_turns_in_going_first():
    machine = Machinery(lambda _: 2, noise=0.001)
    machine.tuned()
    assert [bool(settings) for settings in machine.made] == [0, 1, 1, 0, 0, 1, 1, 0, 0, 1]


def test_a_winner_that_fresh_runs_do_not_confirm_is_dropped():
    machine = Machinery(lambda _: 2 if len(machine.made) <= 4 else 1, noise=0.001)
    result = machine.tuned()
    assert (result.settings, result.speedup, result.edits) == ({}, 1, [])
    assert not result.trials[0].kept and "did not confirm" in result.trials[0].reason


def test_after_a_win_only_the_faster_jobs_diagnosis_counts():
    class Cured(Machinery):
        def run(self, settings, *arguments):
            self.sick = seen(Job(1)) if settings else sick
            return super().run(settings, *arguments)

    sick = seen(starved().counters(anomaly_detection=True))
    assert len(Machinery(lambda _: 2, sick, noise=0.001).tuned().trials) == 2
    assert len(Cured(lambda _: 2, sick, noise=0.001).tuned().trials) == 1


def test_what_breaks_the_job_gives_way_to_a_milder_form():
    def speedup(settings):
        if settings.get("persistent_workers") or settings["num_workers"] > 1:
            raise RunFailed("it crashed")
        return 1.5

    result = Machinery(speedup, seen(starved(epoch_steps=20)), noise=0.001).tuned()
    assert [trial.kept for trial in result.trials] == [False, False, True]
    assert result.settings == {"num_workers": 1}
    assert result.trials[0].reason == "It breaks the job: it crashed." and result.trials[0].speedup is None


@pytest.mark.parametrize(
    ("job", "words"), [(Job(2), "Nothing to gain"), (Job(4).add("forward", 40, [1]), "straggler on rank 1")]
)
def test_no_trial_is_spent_where_no_setting_would_help(job, words):
    machine = Machinery(None, seen(job))
    result = machine.tuned()
    assert words in result.verdict and not result.trials and not any(machine.made)


def test_changes_to_the_numbers_are_listed_and_tried_only_on_request():
    sick = seen(Job(2, phases_ms={"optimizer": 20}), can_fuse=True)
    result = Machinery(lambda _: 1.3, sick).tuned()
    assert not result.trials and [one.change for one in result.promising] == ["fused_optimizer=true"]
    for also in (["all"], ["fused_optimizer", "tf32"]):
        result = Machinery(lambda _: 1.3, sick).tuned(also)
        assert result.settings == {"fused_optimizer": True} and not result.promising
        assert result.trials[0].changes_numbers and "changes the numbers" in result.verdict
    assert result.notes == ["tf32 does not apply to this job, so it was not tried."]


@pytest.mark.parametrize(("runs", "is_proven"), [(3, False), (6, True)])
def test_an_interrupted_search_says_what_it_has_proven(runs, is_proven):
    def speedup(_):
        if len(machine.made) >= runs:
            raise KeyboardInterrupt
        return 2

    result = (machine := Machinery(speedup, noise=0.001)).tuned()
    assert result.interrupted and not result.confirmed and "interruption" in result.verdict
    assert bool(result.settings) == result.trials[0].kept == is_proven
    assert result.speedup == pytest.approx(1 + is_proven, rel=0.01)


@pytest.mark.parametrize("budget_s", range(5, 80, 5))
def test_any_budget_ends_with_no_more_than_was_proven(budget_s):
    machine = Machinery(lambda _: 2, noise=0.001, budget_s=budget_s)
    result = machine.tuned()
    assert machine.left_s >= 0
    assert (bool(result.settings), result.confirmed) == (budget_s >= 25, budget_s >= 40)
    assert result.confirmed or "budget" in result.verdict


def test_a_job_with_long_steps_gets_fewer():
    class Slow(Machinery):
        def first_run(self, steps, training_s):
            if training_s < 30 * steps:
                raise TooSlow(30)
            return super().first_run(steps, training_s)

    search = Search(Slow(None, HEALTHY), None, ())
    search.run()
    assert len(search.runs[0].steps.ms) == 8


def test_a_gain_is_taken_over_whole_epochs_and_without_batches_from_warm_up():
    def steps(job, epoch=None, ahead=0):
        return steps_of(job.blocks(), 5, epoch, ahead)

    plain, restarting = Job(2, noise=0), Job(2, noise=0).add("data", 500, steps=slice(0, None, 20))
    step_ms = plain.run().step_ms
    assert math.exp(gain(steps(restarting, 20), steps(plain, 20))) == pytest.approx(
        1 + 25 / step_ms, rel=1e-3
    )
    late, always = (Job(2, noise=0).add("data", 50, steps=slice(first, None)) for first in (13, 0))
    assert gain(steps(always), steps(late, ahead=8)) == pytest.approx(0, abs=1e-6)

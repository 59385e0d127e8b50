"""The model of lost time: what it finds, what it is sure of, and that no time counts twice."""

import ast
from pathlib import Path

import numpy as np
import pytest

import scaleguard
from scaleguard.diagnose.catalogue import built_in_rules
from scaleguard.present.terminal import finding_text
from scaleguard.present.view import run_view
from scaleguard.records.facts import Duplicates
from tests.support.jobs import WARMUP_STEPS
from tests.support.noisy_jobs import noisy_job, wall_ms, with_a_steady_fault
from tests.support.random_jobs import faulty_job
from tests.support.simulated import Job
from tests.support.updates import looks

pytestmark = pytest.mark.quick


def blame(report):
    return [(f.rule, f.ranks) for f, _ in report.problems if f.severity != "info"]


def late_by(cost, step_ms, steps, noise):
    """Two ranks, of which the second is steadily late, and what the fix would win."""
    phases_ms = {
        "data": 0.05,
        "forward": 0.3 * step_ms,
        "backward": 0.6 * step_ms,
        "optimizer": 0.05 * step_ms,
    }
    job = Job(2, steps, phases_ms=phases_ms, comm_ms=0.01 * step_ms, noise=noise)
    fixed_ms, alone_ms = wall_ms(job), job.own_ms.sum(axis=2).mean() + job.comm_ms.mean()
    # Some of the delay takes the place of waiting that the noise brought anyway.
    job.add("backward", fixed_ms / (1 - cost) / (steps - WARMUP_STEPS) - alone_ms, [1])
    return job, 1 - fixed_ms / wall_ms(job)


@pytest.mark.parametrize(
    ("cost", "step_ms", "steps", "noise"),
    [(0.11, 50, 20_000, 0.01), (0.11, 50, 20_000, 0.08), (0.16, 12, 300, 0.08), (0.13, 5, 300, 0.03)],
)
def test_a_small_steady_loss_is_certain_once_it_has_lasted(cost, step_ms, steps, noise):
    job, gain = late_by(cost, step_ms, steps, noise)
    report = job.report(steps_per_packet=500)
    first = report.findings[0]
    assert blame(report) == [("straggler", [1])] and first.cost == pytest.approx(gain, abs=0.01)
    assert first.cost_low <= gain <= first.cost_high


@pytest.mark.parametrize(("steps", "severity"), [(6, "info"), (12, "warning")])
def test_a_large_loss_in_a_few_steps_is_not_certain(steps, severity):
    report = Job(2, 5 + steps).add("backward", 21, [1]).report()
    assert [(f.severity, round(f.cost, 1)) for f in report.findings] == [
        (severity, 0.3)
    ] and not report.healthy


def test_the_interval_narrows_as_the_run_goes_on():
    findings = [late_by(0.2, 50, steps, 0.1)[0].report().findings[0] for steps in (30, 300, 1000)]
    widths = [finding.cost_high - finding.cost_low for finding in findings]
    assert widths == sorted(widths, reverse=True) and widths[-1] < 0.02


@pytest.mark.parametrize("seed", range(12))
def test_a_sound_noisy_job_is_never_warned_of(seed):
    assert not any(blame(report) for report in looks(noisy_job(seed, steps=300, most_ranks=32)))


def test_a_steady_loss_in_noise_is_found_and_lies_in_its_interval():
    covered = 0
    for seed in range(30):
        planted = with_a_steady_fault(seed, 0.12, most_ranks=32)
        report = planted.job.report(steps_per_packet=250)
        first = report.findings[0]
        assert blame(report) == [(planted.rule, planted.ranks)] and first.phase == planted.phase, seed
        covered += first.cost_low <= planted.cost <= first.cost_high
    assert covered >= 27


def test_a_peers_stall_does_not_hide_a_straggler():
    report = Job(2, 40).add("backward", 25, [1]).add("backward", 600, [0], [20]).report()
    assert blame(report) == [("straggler", [1])]


@pytest.mark.parametrize("late_share", [0.2, 0.5, 0.7, 0.9])
@pytest.mark.parametrize("world_size", [2, 8])
def test_a_rank_that_is_late_on_some_steps_is_priced_by_those(world_size, late_share):
    job = Job(world_size, 300, noise=0.03)
    fixed_ms = wall_ms(job)
    report = job.add("data", 60 * (job.random.random((300, 1)) < late_share), [1]).report()
    assert blame(report) == [("straggler", [1])]
    assert report.findings[0].cost == pytest.approx(1 - fixed_ms / wall_ms(job), abs=0.02)


def test_a_culprit_that_changes_is_two_findings():
    job = Job(4, 300).add("data", 60, [1], slice(150)).add("data", 60, [2], slice(150, None))
    spans = {tuple(f.ranks): (f.since_step, f.until_step) for f in job.report().findings}
    assert spans == {(1,): (1, 150), (2,): (151, None)}


def test_a_stragglers_own_queueing_is_part_of_its_price():
    job = Job(2, ranks_per_host=2).facts(machine={"cores": "0-1", "host_cores": 2})
    fixed_ms = wall_ms(job)
    work_ms = job.add("forward", 28, [1]).own_ms.sum(axis=2)
    job.column("cpu_ms", work_ms * 0.7).counters(cpu_s=5.0, cores_busy_s=20.0)
    for rank in range(2):
        job.counters([rank], run_queue_s=10 * 0.3 * work_ms[:, rank].mean() / (work_ms[:, 1].mean() + 1))
    costs = {finding.rule: finding.cost for finding in job.report().findings}
    assert costs["straggler"] == pytest.approx(1 - fixed_ms / wall_ms(job), abs=0.01)
    assert costs["cpu-contention"] == pytest.approx(0.3 * 49 / 78, abs=0.01)


def test_stragglers_that_are_equally_late_share_the_gain():
    job = Job(4).add("data", 40, [0]).add("backward", 38, [1]).add("callbacks", 39, [2], name="Plot")
    costs = [finding.cost for finding in job.report().findings]
    assert costs == pytest.approx([40 / 90 / 3] * 3, abs=0.01)


@pytest.mark.parametrize("seed", range(25))
def test_every_cost_has_an_interval_and_the_costs_fit_in_the_run(seed):
    report = faulty_job(seed, faults=2)[0].report()
    priced = [finding for finding in report.findings if finding.cost is not None]
    assert priced and all(0 <= one.cost_low <= one.cost <= one.cost_high <= 1 for one in priced)
    owned = sum(one.cost_over_run or one.cost for one in priced if one.explained_by is None)
    assert owned + report.unexplained <= 1


def test_a_counted_cost_is_its_own_interval_and_no_cost_has_none():
    job = Job(2).facts(step_budget=1000).counters(anomaly_detection=True)
    job.set(duplicates=Duplicates(groups=((0, 1),), evidence="dataset"))
    found = {f.rule: (f.cost_low, f.cost, f.cost_high) for f in job.report().findings}
    assert found == {"unsharded-data": (0.5, 0.5, 0.5), "debug-mode": (None, None, None)}


def test_the_views_show_the_range_only_where_it_is_wide():
    job = Job(2, 30).add("data", np.random.default_rng(0).exponential(30, (30, 1)))
    report = job.report()
    [finding] = report.findings
    shown = f"({round(100 * finding.cost_low)} to {round(100 * finding.cost_high)}%)"
    [card] = run_view(job.run(), report).cards
    assert all(shown in text for text in (report.verdict, finding_text(finding), card.headline, card.message))
    assert "%)" not in Job(2, 300).add("data", 30).report().verdict


def test_waiting_that_no_rule_claims_is_shown_as_unexplained():
    job = Job(8, 300, noise=0.07)
    report = job.report()
    assert report.healthy and not report.findings and 0.05 < report.unexplained < 0.1
    assert "of this run is unexplained" in report.notes[0]
    assert (
        Job().add("backward", 40, [1]).report().unexplained < 0.01
        and Job(steps=6).report().unexplained is None
    )


def test_a_short_fault_that_has_ended_stays_in_the_report_once():
    job = Job(2, 3000).add("data", 60, [1], slice(2500, 2550))
    report = job.report()
    [ended] = report.findings
    assert (ended.rule, ended.severity, ended.cost, ended.cost_low) == ("straggler", "info", None, None)
    assert (ended.since_step, ended.until_step) == pytest.approx((2501, 2550), abs=3) and report.healthy
    assert job.set(recorded=(ended,)).report().findings == [ended]
    assert Job(2).set(recorded=(ended,)).report().findings == [ended]


def test_stalls_that_begin_late_in_an_old_run_are_found():
    report = Job(2, 6000).add("data", 400, [1], slice(5900, None, 8)).report()
    assert blame(report) == [("straggler", [1])] and report.findings[0].since_step == pytest.approx(
        5901, abs=9
    )


def test_shared_code_names_no_rule():
    root = Path(scaleguard.__file__).parent
    named = {
        (path.relative_to(root.parent).as_posix(), node.value)
        for path in (*root.rglob("*.py"), *(root.parent / "integrations").rglob("*.py"))
        # The self-test expects certain findings, and each change of `tune` answers some.
        if not {"rules", "selftest", "changes"} & set(path.parts)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in tuple(built_in_rules())
    }
    assert named == {("scaleguard/records/report.py", "hang")}


def test_a_rank_that_queues_longer_than_it_is_late_makes_no_straggler_of_its_peer():
    job = Job(2, 300).facts(machine={"cores": "0-1", "host_cores": 2}).counters(cpu_s=7.0, cores_busy_s=7.0)
    job.own_ms[:, 0] *= 1.3
    report = job.counters([0], run_queue_s=4.0, cores_busy_s=15.0).report()
    assert [(f.rule, f.ranks) for f in report.findings] == [("cpu-contention", [0])]


@pytest.mark.parametrize("steps", [1200, 1500])
def test_a_fault_that_came_and_went_twice_keeps_its_name(steps):
    [finding] = Job(4, steps).add("data", 60, [1], [*range(100, 200), *range(1000, 1100)]).report().findings
    assert (finding.rule, finding.severity, finding.until_step) == (
        "straggler",
        "warning",
        pytest.approx(1100, abs=3),
    )
    assert finding.cost == pytest.approx(12_000 / (12_000 + 50 * steps), abs=0.015)


def test_a_stall_on_top_of_a_steady_fault_is_a_fault_of_its_own():
    job = Job(4, 400).add("callbacks", 10, name="Log").add("callbacks", 15_000, [1], [100], name="Upload")
    found = [(f.severity, f.ranks, f.evidence["callback"], f.until_step) for f in job.report().findings]
    assert found == [("warning", [], "Log", None), ("info", [1], "Upload", 102)]


def test_an_old_runs_means_hide_no_new_fault():
    stalled = Job(4, 1000).add("data", 20_000, [1], [100]).add("data", 40, steps=slice(900, None))
    assert blame(stalled.report()) == [("input-bound", [])]
    validating = Job(4, 5000).add("validation", 300, steps=slice(19, None, 20))
    assert blame(validating.add("validation", 3000, [0], slice(4799, None, 20)).report()) == [
        ("slow-callback", [0])
    ]


def test_a_mild_steady_straggler_hides_no_severe_one():
    job = Job(2, 237, phases_ms={"forward": 90, "backward": 192}, noise=0.05).add("backward", 45, [0])
    assert blame(job.add("backward", 960, [1], slice(200, None, 4)).report())[0] == ("straggler", [1])


def test_another_fault_does_not_date_a_steady_one():
    findings = (
        Job(4, 2000).add("backward", 50, [1]).add("backward", 50, [2], slice(300, 600)).report().findings
    )
    assert (findings[0].ranks, findings[0].since_step) == ([1], 1)


def test_a_job_in_which_nearly_all_ranks_are_behind_one_is_not_healthy():
    report = Job(8, 200).add("backward", 40, list(range(7))).report()
    assert report.healthy is None and "rank 7 is ahead of most ranks by 4" in report.verdict


def test_a_straggler_that_outlasts_an_equal_one_is_named():
    report = Job(4, 600).add("backward", 50, [1]).add("backward", 50, [2], slice(300)).report()
    assert [(f.ranks, f.severity != "info", f.until_step) for f in report.findings] == [
        ([1], True, None),
        ([2], True, 300),
    ]

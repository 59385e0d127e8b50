"""Faults that begin late, end early or creep, and what may be called healthy."""

import numpy as np
import pytest

from scaleguard.live.announcer import Announcer
from scaleguard.present.terminal import finding_text
from scaleguard.present.view import run_view
from tests.support.simulated import Job
from tests.support.updates import looks, updates

pytestmark = pytest.mark.quick


def problems(job):
    return [(f.rule, f.ranks, f.phase) for f, _ in job.report().problems if f.severity != "info"]


@pytest.mark.parametrize(("world_size", "steps"), [(2, 900), (4, 6000), (256, 400)])
@pytest.mark.parametrize("phase", ["data", "backward", "callbacks"])
def test_a_straggler_in_the_last_steps(world_size, steps, phase):
    job = Job(world_size, steps).add(phase, 50, [1], slice(-30, None))
    report = job.report()
    [(finding, _)] = report.problems
    assert (finding.rule, finding.severity, finding.ranks, finding.phase) == (
        "straggler",
        "critical",
        [1],
        phase,
    )
    assert finding.since_step == pytest.approx(steps - 29, abs=3) and finding.until_step is None
    assert finding.cost == pytest.approx(0.5, abs=0.03) and report.healthy is False
    assert finding.cost_over_run == pytest.approx(30 / (steps + 25), rel=0.2)
    assert f"since step {finding.since_step:,}" in report.verdict and "more problem" not in report.verdict


LATE_FAULTS = {
    "input-bound": lambda job, late: job.add("data", 40, steps=late),
    "slow-callback": lambda job, late: job.add("callbacks", 40, steps=late, name="Plot"),
    "communication-bound": lambda job, late: job.comm_ms[late].fill(40),
    "gc-pauses": lambda job, late: job.collect_garbage(40, [2], late),
    "slowdown": lambda job, late: job.add("forward", 40, steps=late),
}


@pytest.mark.parametrize("rule", LATE_FAULTS)
def test_other_faults_at_the_end_of_an_old_run(rule):
    job = Job(4, 8000)
    LATE_FAULTS[rule](job, slice(-40, None))
    [(finding, _)] = job.report().problems
    assert finding.rule == rule and finding.severity != "info"
    assert finding.since_step == pytest.approx(7961, abs=3)


def test_a_fault_from_the_start_and_one_that_has_ended():
    [steady] = Job().add("data", 40, [1]).report().findings
    assert (steady.since_step, steady.until_step) == (1, None)
    [ended] = Job(steps=300).add("data", 80, [1], slice(100, 200)).report().findings
    assert (ended.rule, ended.since_step, ended.until_step) == ("straggler", 101, 200)


@pytest.mark.parametrize("ranks", [[0, 1], [1]])
@pytest.mark.parametrize("stalls", [slice(-2, None), slice(20, 23)])
def test_a_few_stalls_do_not_date_a_steady_fault(ranks, stalls):
    finding = Job(2, 45).add("data", 40, ranks).add("data", 1500, ranks, stalls).report().findings[0]
    assert (finding.phase, finding.since_step, finding.until_step) == ("data", 1, None)


def test_a_steady_fault_that_grows_at_the_end_did_not_begin_there():
    finding = Job(2, 300).add("data", 40).add("data", 1500, steps=slice(-4, None)).report().findings[0]
    assert "It got worse at about step 297." in finding.message and "began" not in finding.message


def test_a_fault_that_comes_and_goes_has_not_ended():
    [finding] = Job(steps=219).add("checkpoint", 900, [0], slice(19, None, 20)).report().findings
    assert (finding.since_step, finding.until_step) == (1, None)


@pytest.mark.parametrize("phase", ["checkpoint", "validation", "callbacks", "data", "backward"])
def test_one_pause_in_the_last_seconds_is_no_fault(phase):
    assert Job(2, 3000).add(phase, 4000, [0], [2990]).report().healthy


def announced(job, every):
    """The step at which each warning is said, with the job's own time as the clock."""
    announcer, said = Announcer(()), []
    for update in updates(job, None, every=every):
        now = float(update.run.totals.phases_ms[0].sum()) / 1000
        said += [(update.step, f) for f in announcer.announce(update.report, update.run, now, False)[0]]
    return said


@pytest.mark.parametrize(("step_ms", "every", "deadline"), [(50, 60, 280), (1000, 2, 30)])
@pytest.mark.parametrize("ranks", [[1], slice(None)])
def test_a_costly_fault_is_announced_in_time(step_ms, every, deadline, ranks):
    start = 50 * every
    job = Job(2, start + deadline, phases_ms={"forward": 0.3 * step_ms, "backward": 0.64 * step_ms})
    [(step, finding)] = announced(job.add("backward", 0.45 * step_ms, ranks, slice(start, None)), every)
    assert start < step <= start + deadline and finding.phase == "backward"


@pytest.mark.parametrize("second", ["data", "backward"])
def test_a_second_fault_on_the_same_rank_is_announced(second):
    job = Job(2, 400).add("forward", 40, [1]).add(second, 30, [1], slice(250, None))
    said = [(finding.rule, finding.ranks, finding.phase) for _, finding in announced(job, 10)]
    assert said == [("straggler", [1], "forward"), ("straggler", [1], second)]


def test_a_fault_that_comes_back_is_announced_again():
    job = Job(2, 1500).add("data", 60, [1], [*range(100, 200), *range(1400, 1500)])
    assert [finding.since_step for _, finding in announced(job, 20)] == pytest.approx([101, 1401], abs=3)


GROWING = np.arange(1500)[:, None] / 6
SAID_ONCE = {
    "a rank that creeps": lambda job: job.add("backward", GROWING, [1]),
    "a loader that creeps": lambda job: job.add("data", GROWING),
    "heavy tails": lambda job: job.add("data", 30 + 10 * job.random.pareto(1.2, (1500, 1)), [1]),
    "hidden for a while": lambda job: job.add("backward", 30, [1]).add("data", 100, [2], slice(300, 600)),
}


@pytest.mark.parametrize("fault", SAID_ONCE)
def test_a_fault_that_varies_is_announced_once(fault):
    said = [(f.rule, *f.ranks) for _, f in announced(SAID_ONCE[fault](Job(4, 1500)), 50)]
    assert said and len(said) == len(set(said))


def test_a_warning_that_suddenly_turns_critical_is_announced_again():
    job = Job(2, 1200).add("data", 10, [1]).add("data", 90, [1], slice(1000, None))
    assert [finding.severity for _, finding in announced(job, 40)] == ["warning", "critical"]


def test_a_fault_that_keeps_coming_back_stays_a_warning_and_is_said_three_times():
    job = Job(2, 2400).add("data", 80, [1], np.flatnonzero(np.arange(2400) % 200 >= 150))
    assert len(announced(job, 40)) == 3
    assert all(report.healthy is False for report in looks(job) if report.steps > 200)


def test_slow_spells_of_the_whole_job_add_up():
    spells = np.flatnonzero(np.arange(1300) % 400 >= 330)
    [finding] = Job(2, 1300).add("forward", 60, steps=spells).report().findings
    assert finding.cost == pytest.approx(0.163, abs=0.01) and "in 3 spells" in finding.message


def test_a_long_creep_is_priced_in_full():
    [finding] = Job(4, 3000).add("backward", np.arange(3000)[:, None] / 10).report().findings
    assert "grow steadily" in finding.message and finding.cost == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("noise", [0.01, 0.08])
@pytest.mark.parametrize(("steps", "start"), [(210, 0), (3000, 0), (1000, 500)])
def test_a_creep_has_a_slope_and_no_moment(steps, start, noise):
    slope = 50 / (steps - start)
    job = Job(2, steps, noise=noise).add("backward", slope * np.maximum(np.arange(steps) - start, 0)[:, None])
    [finding] = job.report().findings
    assert (finding.rule, finding.phase) == ("slowdown", "backward") and "from_step" not in finding.evidence
    assert finding.evidence["slope_ms_per_step"] == pytest.approx(slope, rel=0.15)
    assert finding.since_step == pytest.approx(start + 1, abs=steps / 12) and "steadily" in finding.message


def test_a_creeping_callback_is_named_and_is_one_problem():
    job = Job(2, 300).add("callbacks", 3, name="Steady")
    report = job.add("callbacks", np.arange(300)[:, None] / 6, name="History").report()
    [(cause, [creep])] = report.problems
    assert (cause.rule, cause.since_step, creep.evidence["callback"]) == ("slow-callback", 1, "History")
    assert creep.message in finding_text(cause, [creep])
    assert creep.message in run_view(job.run(), report).cards[0].message


@pytest.mark.parametrize("noise", [0.01, 0.08])
@pytest.mark.parametrize("jumps", [[150], [100, 200]])
def test_jumps_are_no_creep(jumps, noise):
    job = Job(2, 300, noise=noise)
    for at in jumps:
        job.add("forward", 30, steps=slice(at, None))
    steps = sorted(finding.evidence["from_step"] for finding in job.report().findings)
    assert steps == pytest.approx([at + 1 for at in jumps], abs=3)


def test_a_change_with_a_known_cause_stays_in_the_json_and_is_not_counted_again():
    report = Job(2, 200).add("backward", 50, [1], slice(100, None)).report()
    assert [(f.rule, f.explained_by) for f in report.findings] == [("straggler", None), ("slowdown", 0)]
    assert "more problem" not in report.verdict and report.findings[0].evidence["cost_now"] > 0.45


def test_a_change_in_another_place_is_a_problem_of_its_own():
    job = Job(2, 200).add("data", 40, [1]).add("forward", 60, steps=slice(100, None))
    assert sorted(problems(job)) == [("slowdown", [], "forward"), ("straggler", [1], "data")]


def test_much_time_in_other_is_not_healthy():
    report = Job(2).add("other", 40).report()
    assert report.healthy is None and "`other`" in report.verdict


def test_a_run_that_failed_is_not_healthy():
    assert Job(2).set(state="failed").report().healthy is None


@pytest.mark.parametrize("accumulate", [2, 4])
def test_uneven_load_is_priced_in_full_under_accumulation(accumulate):
    job, fixed = (Job(2, 120, accumulate=accumulate) for _ in range(2))
    job.add("forward", 40 * (np.arange(120)[:, None] % 2 == np.arange(2)))
    [finding] = job.report().findings
    assert (finding.rule, finding.phase) == ("uneven-load", "forward")
    assert finding.cost == pytest.approx(1 - fixed.run().step_ms / job.run().step_ms, abs=0.03)


def test_uneven_inputs_that_accumulation_evens_out_cost_nothing():
    job = Job(2, 120, accumulate=2)
    long = np.arange(120)[:, None] % 2 == np.arange(2)
    job.input_size *= 1 + long
    assert job.add("forward", 40 * long).report().healthy


def contended(busy_s):
    job = Job(2, ranks_per_host=2).facts(machine={"cores": "0-1", "host_cores": 2})
    job.own_ms[:, 1] *= 1.9
    return job.counters(cpu_s=5.0, cores_busy_s=busy_s).counters([1], run_queue_s=4.7)


def test_waiting_for_a_core_that_another_process_holds():
    [finding] = contended(15.0).report().findings
    assert (finding.rule, finding.ranks) == ("cpu-contention", [1])
    assert finding.cost == pytest.approx(0.47, abs=0.03)


def test_without_another_process_it_is_no_contention():
    assert "cpu-contention" not in [finding.rule for finding in contended(10.0).report().findings]


@pytest.mark.parametrize(("stolen_s", "blamed"), [(1.0, True), (5.0, False)])
def test_a_small_process_is_not_blamed_for_the_cores_that_a_hypervisor_takes(stolen_s, blamed):
    findings = contended(13.0).counters(cores_stolen_s=stolen_s).report().findings
    assert ("cpu-contention" in [finding.rule for finding in findings]) == blamed


@pytest.mark.parametrize(("first_ms", "then_ms", "change"), [(15, 120, 500), (120, 15, 300)])
def test_a_fault_that_changes_its_size_is_dated_from_its_onset_to_its_end(first_ms, then_ms, change):
    job = Job(2, 900).add("forward", first_ms, [1], slice(200, change))
    finding = job.add("forward", then_ms, [1], slice(change, 600)).report().findings[0]
    assert (finding.rule, finding.since_step, finding.until_step) == ("straggler", 201, 600)


def test_threads_that_queue_for_each_other_do_not_blame_a_small_outside_load():
    def rules(cpu_s):
        job = Job(1, 200).facts(
            machine={"host_cores": 2, "cores": "0-1", "threads": 2}, loader={"workers": 4}
        )
        job.counters(cpu_s=cpu_s, run_queue_s=1.5, worker_cpu_s=0.9, worker_queue_s=1.3, cores_busy_s=19.8)
        return [finding.rule for finding in job.report().findings]

    assert "cpu-contention" not in rules(18.0) and "cpu-contention" in rules(16.0)

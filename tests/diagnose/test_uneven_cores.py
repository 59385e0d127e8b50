"""A slower core slows everything, and may be quick again in a moment. A real straggler must be warned of."""

import numpy as np
import pytest

from tests.support.simulated import Job

pytestmark = pytest.mark.quick


def found(job):
    return [(finding.rule, finding.severity, finding.ranks) for finding in job.report().findings]


@pytest.mark.parametrize("factor", [1.3, 1.7])
def test_a_rank_whose_model_alone_is_slower_is_warned_of_at_once(factor):
    job = Job(2, ranks_per_host=2).computing()
    job.add("forward", 15 * (factor - 1), ranks=[1]).add("backward", 30 * (factor - 1), ranks=[1])
    assert [(rule, severity != "info", ranks) for rule, severity, ranks in found(job)] == [
        ("straggler", True, [1])
    ]


@pytest.mark.parametrize(
    ("steps", "ranks_per_host", "computing", "warned"),
    [(60, 2, True, False), (600, 2, True, True), (60, 1, True, True), (60, 2, False, True)],
)
def test_a_rank_that_is_slower_in_everything(steps, ranks_per_host, computing, warned):
    job = Job(2, steps, ranks_per_host=ranks_per_host)
    job.own_ms[:, 1] *= 1.3
    report = (job.computing() if computing else job).report()
    assert found(job) == [("straggler", "warning", [1])] * warned
    assert report.healthy is (False if warned else None) and (warned or "cores" in report.verdict)


@pytest.mark.parametrize(("every", "shown"), [(20, False), (2, True), (1, True)])
def test_a_slight_straggler_is_shown_only_if_its_cost_is_fairly_sure(every, shown):
    job = Job(2, ranks_per_host=2).add("forward", 4 * every, ranks=[1], steps=slice(6, None, every))
    assert found(job) == [("straggler", "info", [1])] * shown and job.report().healthy


@pytest.mark.parametrize(
    ("late_ms", "computing", "warned"), [(10, True, False), (10, False, True), (20, True, True)]
)
def test_cores_that_are_slower_in_turn(late_ms, computing, warned):
    job = Job(2, ranks_per_host=2)
    for rank in range(2):
        job.add("backward", late_ms, ranks=[rank], steps=slice(rank, None, 2))
    assert found(job.computing() if computing else job) == [("uneven-load", "warning", [])] * warned


def test_a_slow_machine_is_one_problem_priced_by_all_that_it_slows():
    job = Job(2, phases_ms={"data": 20, "other": 4})
    usual_ms = job.report().step_ms
    job.own_ms[:, 1] *= 2
    report = job.report()
    [finding] = [one for one in report.findings if one.rule == "straggler"]
    assert (finding.ranks, finding.phase) == ([1], "backward") and "data and other" in finding.message
    assert finding.cost == pytest.approx(1 - usual_ms / report.step_ms, abs=0.02)


@pytest.mark.parametrize("rank", [1, 2])
def test_a_slow_loader_beside_a_slow_machine_is_a_problem_of_its_own(rank):
    job = Job(4, phases_ms={"data": 5, "optimizer": 20})
    job.own_ms[:, 1] *= 2
    findings = job.add("data", 45, [rank]).report().findings
    blamed = {(one.phase, *one.ranks) for one in findings if one.rule == "straggler"}
    assert blamed == {("backward", 1), ("data", rank)}


@pytest.mark.parametrize(("steps", "late_ms", "warned"), [(60, 15, False), (1200, 15, True), (60, 90, True)])
def test_a_model_that_is_slower_on_most_steps(steps, late_ms, warned):
    job = Job(2, steps, ranks_per_host=2).computing()
    late = [step for step in range(steps) if step % 4]
    report = job.add("forward", late_ms / 3, [1], late).add("backward", 2 * late_ms / 3, [1], late).report()
    blamed = [one.ranks for one in report.findings if one.rule == "straggler" and one.severity != "info"]
    assert blamed == [[1]] * warned and not report.healthy


@pytest.mark.parametrize("leaking", [0, 1])
def test_a_slow_rank_that_leaks_is_sent_to_the_leak_before_the_hardware(leaking):
    job = Job(2, 200, ranks_per_host=2).computing().add("backward", 20, [1])
    job.readings(memory_bytes=1e9 + np.outer(np.arange(200), np.eye(2)[leaking]) * 2e6)
    [straggler] = [one for one in job.report().findings if one.rule == "straggler"]
    assert straggler.ranks == [1] and ("Stop that growth" in straggler.fix) == (leaking == 1)


@pytest.mark.parametrize(
    ("steps", "computing", "background_s", "warned"),
    [
        (20, True, (0.2, 0.01), False),
        (20, True, (0.01, 0.01), True),
        (20, True, (0.2, 0.2), True),
        (20, False, (0.2, 0.01), True),
        (120, True, (0.25, 0.03), True),
    ],
)
def test_a_rank_is_not_blamed_for_the_time_that_our_threads_took(steps, computing, background_s, warned):
    job = Job(2, steps, ranks_per_host=2).add("forward", 5, [0]).add("backward", 10, [0])
    for rank, seconds in enumerate(background_s):
        job.counters([rank], background_cpu_s=seconds)
    report = (job.computing() if computing else job).report()
    assert found(job) == [("straggler", "warning", [0])] * warned
    assert not report.healthy and ("ScaleGuard's own threads" in report.verdict) != warned


@pytest.mark.parametrize(("ranks_per_host", "blamed"), [(2, [[1]]), (1, [[1], [0]])])
def test_a_late_rank_that_has_the_machine_to_itself_does_not_make_its_peer_slow(ranks_per_host, blamed):
    job = Job(2, ranks_per_host=ranks_per_host).computing()
    job.add("forward", 70, ranks=[1]).add("backward", 20, ranks=[0])
    assert [ranks for _, _, ranks in found(job)] == blamed

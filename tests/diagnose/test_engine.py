"""Several faults at once, ignoring, thresholds, users' rules, and random jobs whose truth is known."""

import json
import math

import numpy as np
import pytest

from scaleguard import Finding, Rule
from scaleguard.diagnose.catalogue import built_in_rules
from scaleguard.storage.documents import to_json
from tests.support.random_jobs import faulty_job, healthy_job
from tests.support.simulated import Job

pytestmark = pytest.mark.quick


def found(job, **options):
    return [(f.rule, f.ranks, f.phase) for f in job.report(**options).findings]


def test_two_faults_give_two_findings_the_costlier_first():
    straggler, starved = ("straggler", [1], "backward"), ("input-bound", [], "data")
    assert found(Job().add("backward", 60, [1]).add("data", 25)) == [straggler, starved]
    assert found(Job().add("backward", 25, [1]).add("data", 60)) == [starved, straggler]


@pytest.mark.parametrize("world_size", [2, 4])
@pytest.mark.parametrize("phase", ["data", "forward"])
def test_straggler_that_hides_behind_a_worse_one(world_size, phase):
    job = Job(world_size).add("backward", 60, [1]).add(phase, 20, [0])
    assert found(job) == [("straggler", [1], "backward"), ("straggler", [0], phase)]
    worse, hidden = job.report().findings
    assert (worse.cost, hidden.cost) == pytest.approx((40 / 110, 20 / 110), abs=0.02)
    assert hidden.evidence["cost_alone"] < 0.01


def test_pauses_that_hide_behind_a_straggler_keep_their_name():
    job = Job().add("data", 60, [3])
    job.collect_garbage(30 * (np.arange(job.steps)[:, None] % 3 == np.arange(3)), [0, 1, 2])
    assert [rule for rule, *_ in found(job)] == ["straggler", "gc-pauses"]


def test_ignored_rule_does_not_come_back_under_another_name():
    job = Job(epoch_steps=10).add("data", 300, steps=slice(0, None, 10)).facts(loader={"workers": 4})
    report = job.set(ignore=("worker-restart",)).report()
    assert report.findings == [] and report.notes == ["Ignored rules: worker-restart."]
    assert found(job.set(ignore=(), thresholds={"worker-restart.info": 0.9})) == []


@pytest.mark.parametrize(
    ("thresholds", "severities"),
    [
        ({}, ["critical"]),
        ({"critical": 0.5}, ["warning"]),
        ({"warning": 0.5}, ["info"]),
        ({"info": 0.5}, []),
        ({"straggler.warning": 0.5}, ["info"]),
        ({"input-bound.warning": 0.5}, ["critical"]),
        ({"warning": 0.5, "straggler.critical": 0.2}, ["critical"]),
    ],
)
def test_thresholds(thresholds, severities):
    report = Job().add("backward", 40, [1]).set(thresholds=thresholds).report()
    assert [finding.severity for finding in report.findings] == severities


class SlowSteps(Rule):
    name = "slow-steps"

    def check(self, run):
        if run.step_ms > 40:
            evidence = {"ms": np.float32(run.step_ms), "odd": math.nan, "place": object()}
            yield Finding(
                rule=self.name,
                severity="warning",
                ranks=[np.int64(1)],
                message="m",
                fix="f",
                evidence=evidence,
            )


def own_rule(check):
    return type("Own", (Rule,), {"name": "own", "check": lambda self, run: check(run)})()


def test_own_rule_gives_plain_json_and_can_be_ignored():
    report = Job().report(own_rules=[SlowSteps()])
    (finding,) = json.loads(to_json(report))["findings"]
    assert (finding["rule"], finding["ranks"], finding["evidence"]["odd"]) == ("slow-steps", [1], None)
    assert report.healthy is False
    assert found(Job().set(ignore=("slow-steps",)), own_rules=[SlowSteps()]) == []


def test_own_rule_may_return_one_finding_or_nothing():
    assert found(Job(), own_rules=[own_rule(lambda run: None)]) == []
    finding = Finding(rule="own", severity="info", message="m", fix="f")
    assert found(Job(), own_rules=[own_rule(lambda run: finding)]) == [("own", [], None)]


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        (lambda run: 1 / 0, "ZeroDivisionError"),
        (lambda run: ["slow"], "must yield Finding"),
        (lambda run: [Finding(rule="own", severity="fatal", message="m", fix="f")], "fatal"),
    ],
)
def test_rule_that_raises_costs_only_its_own_findings(check, cause):
    failures = []
    options = {"own_rules": [own_rule(check)], "failed": lambda rule, error: failures.append(rule)}
    report = Job().add("data", 40, [1]).report(**options)
    assert [finding.rule for finding in report.findings] == ["straggler"]
    assert failures == ["own"] and cause in report.notes[0]
    assert Job().report(**options).healthy is None


def test_every_rule_has_a_whole_page():
    for rule in built_in_rules().values():
        assert rule.detects and rule.matters and rule.fix and rule.false_alarms, rule.name


@pytest.mark.parametrize("steps", [0, 1, 5, 7])
def test_short_runs_are_not_judged(steps):
    report = Job(steps=steps).add("backward", 40, [1]).report()
    assert (report.steps, report.findings, report.healthy) == (steps, [], None)


def test_noisy_healthy_jobs_get_no_warning():
    jobs = [*map(healthy_job, range(120)), healthy_job(0, 1024)]
    reports = [job.report() for job in jobs]
    assert [(seed, report.verdict) for seed, report in enumerate(reports) if not report.healthy] == []
    # Not even as information, since a user could do nothing about noise.
    assert not {"straggler", "uneven-load"} & {
        finding.rule for report in reports for finding in report.findings
    }


@pytest.mark.parametrize(("seeds", "world_size"), [(range(120), None), (range(2), 1024)])
def test_random_faults_are_named_and_priced(seeds, world_size):
    for seed in seeds:
        job, (truth,) = faulty_job(seed, world_size)
        report = job.report()
        serious = [finding for finding in report.findings if finding.severity != "info"]
        assert serious, seed
        for finding in serious:
            assert finding.rule in truth.rules and (finding.ranks, finding.phase) == (
                truth.ranks,
                truth.phase,
            ), seed
        gain = 1 - healthy_job(seed, world_size).run().step_ms / report.step_ms
        assert serious[0].cost == pytest.approx(gain, abs=0.1), seed


@pytest.mark.parametrize(
    ("thresholds", "severities"),
    [
        ({}, ["warning"]),
        ({"own.warning": 0.3}, ["info"]),
        ({"own.info": 0.3}, []),
        ({"own.critical": 0.15}, ["critical"]),
        ({"warning": 0.3}, ["info"]),
        ({"straggler.warning": 0.3}, ["warning"]),
    ],
)
def test_thresholds_move_an_own_rules_finding(thresholds, severities):
    rule = own_rule(lambda run: Finding(rule="own", severity="warning", cost=0.2, message="m", fix="f"))
    report = Job().set(thresholds=thresholds).report(own_rules=[rule])
    assert [finding.severity for finding in report.findings] == severities


def test_ignoring_an_own_rule_covers_whatever_it_calls_its_findings():
    rule = own_rule(lambda run: Finding(rule="another-name", severity="warning", message="m", fix="f"))
    assert found(Job().set(ignore=("own",)), own_rules=[rule]) == []

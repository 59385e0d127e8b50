"""Earlier runs, from the folders to the finding."""

import itertools
import shutil

import pytest

from scaleguard import ScaleGuardError, read_report
from scaleguard.scaling.history import MAX_RUNS, find_baseline
from tests.support.simulated import Job

pytestmark = pytest.mark.untimed


def with_history(job, output_dir, named=None):
    return job.set(baseline=find_baseline(output_dir, job.meta, named=named, own_folder=None))


def change(job, output_dir, named=None):
    findings = with_history(job, output_dir, named).report().findings
    return next((finding for finding in findings if finding.rule == "slower-than-before"), None)


def slow():
    return Job(2).add("backward", 50)


def test_says_how_much_where_and_which_hosts_are_new(tmp_path):
    Job(2).write(tmp_path)
    finding = change(slow().facts([1], host="node7").facts(versions={"torch": "2.14.0"}), tmp_path)
    assert (finding.severity, finding.ranks, finding.phase) == ("critical", [], "backward")
    assert finding.cost == pytest.approx(0.5, abs=0.02)
    assert finding.evidence["new_hosts"] == ["node7"] and "node7" in finding.message
    assert finding.evidence["changes"] == ["torch: 2.13.0, now 2.14.0"]


def test_stands_behind_its_cause_and_outlives_the_earlier_folder(tmp_path):
    earlier = Job(2).write(tmp_path)
    folder = with_history(Job(2).add("data", 50, [1]), tmp_path).write(tmp_path)
    shutil.rmtree(earlier)
    found = [(f.rule, f.ranks, f.phase) for f in read_report(folder).findings]
    assert found == [("straggler", [1], "data"), ("slower-than-before", [1], "data")]


def test_slower_link_is_in_comm(tmp_path):
    Job(2).write(tmp_path)
    assert change(Job(2, comm_ms=60), tmp_path).phase == "comm"


def test_pods_are_known_by_their_nodes(tmp_path):
    Job(2).facts(host="job-abc", node="gpu1").write(tmp_path)
    assert change(slow().facts(host="job-xyz", node="gpu1"), tmp_path).evidence["new_hosts"] == []


def test_one_slow_run_does_not_become_the_usual_but_many_do(tmp_path):
    Job(2).write(tmp_path)
    slow().write(tmp_path)
    assert change(slow(), tmp_path)
    slow().write(tmp_path)
    assert not change(slow(), tmp_path)


@pytest.mark.parametrize(
    "earlier",
    [
        lambda: Job(1),
        lambda: Job(2, batch_size=8),
        lambda: Job(2, accumulate=4),
        lambda: Job(2, gradient_bytes=1000),
        lambda: Job(2).facts(model={"name": "Other"}),
        lambda: Job(2).facts(device={"kind": "cuda"}),
        lambda: Job(2, steps=4),
        lambda: Job(2, steps=10),
        lambda: Job(2, steps=0),
        lambda: Job(2).set(state="running"),
        lambda: Job(2).set(state="failed"),
        lambda: Job(2).set(absent=(1,)),
        lambda: Job(2, reduce_every=0),
    ],
)
def test_other_jobs_and_runs_that_say_little_are_not_compared(tmp_path, earlier):
    earlier().write(tmp_path)
    assert change(slow(), tmp_path) is None


def test_larger_inputs_are_other_work(tmp_path):
    Job(2).write(tmp_path)
    job = slow()
    job.input_size *= 2
    assert change(job, tmp_path) is None


def test_long_run_that_was_preempted_counts(tmp_path):
    Job(2, 1300).set(state="running").write(tmp_path)
    assert change(slow(), tmp_path)


def test_another_scripts_run_gives_no_warning(tmp_path):
    Job(2).set(script="other.py").write(tmp_path)
    assert change(slow(), tmp_path).severity == "info"
    slow().write(tmp_path)
    assert change(slow(), tmp_path) is None


def test_noise_stalls_and_more_validation_are_no_warning(tmp_path):
    Job(2).write(tmp_path)
    drifted = Job(2).computing()
    drifted.own_ms *= 1.6
    queued = Job(2).add("backward", 25).counters(run_queue_s=3.0)
    for job in (Job(2, seed=1).add("forward", 8), drifted, queued, Job(2).add("data", 3000, steps=[30])):
        assert {finding.severity for finding in with_history(job, tmp_path).report().findings} <= {"info"}
    assert change(Job(2).add("validation", 900, [0], slice(9, None, 10)), tmp_path) is None


def test_a_slight_drift_does_not_excuse_a_slower_link(tmp_path):
    Job(2).write(tmp_path)
    job = Job(2, comm_ms=60).computing()
    job.own_ms *= 1.1
    assert change(job, tmp_path).severity != "info"


def test_job_whose_runs_always_vary_is_allowed_to(tmp_path):
    for extra_ms in (0, 15, 30, 45, 60):
        Job(2).add("backward", extra_ms).write(tmp_path)
    assert change(Job(2).add("backward", 65), tmp_path) is None


def test_own_folder_is_no_baseline(tmp_path):
    own = Job(2).write(tmp_path)
    assert find_baseline(tmp_path, Job(2).meta, named=None, own_folder=own) is None
    assert find_baseline(tmp_path / "none", Job(2).meta, named=None, own_folder=None) is None


def test_damaged_runs_are_passed_over(tmp_path):
    good = Job(2).write(tmp_path)
    for name, content in itertools.product(("run.json", "report.json"), ("", "{", "[]", '{"format": 9}')):
        (Job(2).write(tmp_path) / name).write_text(content)
    (tmp_path / "2030.txt").touch()
    assert change(slow(), tmp_path).evidence["baseline"] == good.name


def test_search_is_bounded_among_a_thousand_runs(tmp_path):
    first = Job(2).write(tmp_path)
    for number in range(1000):
        (tmp_path / f"20250102-000000-{number:03d}").symlink_to(first)
    runs = find_baseline(tmp_path, Job(2).meta, named=None, own_folder=None, clock=lambda: 0).runs
    assert (len(runs), runs[0].name) == (MAX_RUNS, "20250102-000000-999")
    slow_disk = itertools.count(step=0.3).__next__
    assert len(find_baseline(tmp_path, Job(2).meta, named=None, own_folder=None, clock=slow_disk).runs) == 3


def test_named_baseline(tmp_path):
    golden = Job(2).set(script="old.py").facts(model={"name": "Old"}).write(tmp_path, "golden")
    slow().write(tmp_path)
    for named in (str(golden), "golden"):
        assert "the baseline golden" in change(slow(), tmp_path, named).message
    assert change(slow(), tmp_path, "golden").severity == "critical"


def test_named_baseline_that_cannot_be_used_says_why(tmp_path):
    Job(4).write(tmp_path, "larger")
    Job(2, 3).write(tmp_path, "tiny")
    assert "a world size of 4" in with_history(slow(), tmp_path, "larger").report().notes[0]
    for named, cause in (("tiny", "no steps after warm-up"), ("gone", "does not exist")):
        with pytest.raises(ScaleGuardError, match=cause):
            with_history(slow(), tmp_path, named)


def test_scaling_is_measured_against_an_earlier_run_on_fewer_ranks(tmp_path):
    Job(1).write(tmp_path)
    Job(1).facts(model={"gradient_bytes": 400}).add("forward", 500).write(tmp_path)
    Job(1).set(script="other.py").add("forward", 500).write(tmp_path)
    crowded = with_history(Job(2, comm_ms=0).add("backward", 49), tmp_path).report()
    assert crowded.healthy and crowded.efficiency > 0.95 and not crowded.findings
    assert "only 1.00 times the throughput of the earlier run on 1 rank" in crowded.verdict
    assert crowded.notes[0].startswith("Measured efficiency is 50%")
    sound = with_history(Job(2), tmp_path).report()
    assert sound.verdict.startswith("Healthy: nothing") and "efficiency is 98%" in sound.notes[0]
    longer = Job(2)
    longer.input_size *= 4
    assert with_history(longer, tmp_path).report().notes == []


def test_a_fault_that_has_ended_still_explains_the_slower_mean(tmp_path):
    Job(2).write(tmp_path)
    job = with_history(Job(2, 300).add("forward", 100, [1], slice(100, 280)), tmp_path)
    assert [(cause.rule, cause.until_step) for cause, _ in job.report().problems] == [("straggler", 280)]

"""Verdicts, notes and fixes must be true of the run, and a user must be able to act on them."""

import pytest

from scaleguard.present.view import run_words
from scaleguard.records.facts import Duplicates
from tests.support.simulated import Job

pytestmark = pytest.mark.quick


def first(job):
    return job.report().findings[0]


def test_a_long_warm_up_is_accounted_for():
    [note] = Job(2).add("data", 26_000, ranks=[1], steps=[0]).report().notes
    assert note == "The figures leave out warm-up: 5 steps that took 26.3 s, mostly in data."
    assert Job(2).add("data", 1500, steps=[0]).report().notes == []


def test_much_validation_on_all_ranks_is_a_note_and_no_fault():
    report = Job(2).add("validation", 75, steps=slice(2, None, 3)).report()
    assert report.healthy and not report.findings and "Validation takes 34%" in report.notes[0]
    assert Job(2).add("validation", 75, steps=slice(9, None, 10)).report().notes == []


def test_the_verdict_tells_of_an_exception_and_of_one_large_stall():
    assert Job(2).set(state="failed").report().verdict.startswith("Ended in an exception.")
    stalled = Job(2).add("callbacks", 5000, ranks=[0], steps=[30], name="Upload").report()
    assert stalled.verdict == "Healthy: no lasting fault, but a passing one cost 65%."


def test_repeated_samples_are_marked_beside_the_throughput():
    job = Job(2).set(duplicates=Duplicates(groups=((0, 1),), evidence="dataset"))
    figures = {
        what: float(value.replace(",", ""))
        for value, what in run_words(job.run(), job.report()).headlines
        if "samples" in what
    }
    assert figures["distinct samples/s"] == pytest.approx(figures["samples/s"] / 2, abs=1)


def test_the_advised_batch_is_a_multiple_of_a_full_one():
    job = Job(2, comm_ms=9)
    job.samples[9::10] = 7
    assert "under 10%: a batch size of 64 per rank" in first(job).fix
    assert "under 10%" not in first(Job(2, comm_ms=4)).fix


@pytest.mark.parametrize(
    ("cores", "cpu_s", "opening"), [(2, 9.5, "Make each"), (8, 9.5, "Set num_"), (2, 5.0, "Set num_")]
)
def test_workers_are_advised_only_where_they_could_run(cores, cpu_s, opening):
    job = Job(2, ranks_per_host=2).add("data", 40).facts(machine={"host_cores": cores})
    assert first(job.counters(cpu_s=cpu_s)).fix.startswith(opening)


def test_accumulation_is_no_cure_for_uneven_validation():
    job = Job(2).add("validation", 10)
    for rank in range(2):
        job.add("validation", 30, ranks=[rank], steps=slice(rank, None, 2))
    assert first(job).rule == "uneven-load" and "accumulate" not in first(job).fix


def test_nobody_is_told_to_exclude_their_only_machine():
    assert "exclude" in first(Job(2).add("forward", 60, ranks=[1])).fix
    assert "exclude" not in first(Job(2, ranks_per_host=2).add("forward", 60, ranks=[1])).fix


def test_a_straggler_says_why_its_time_differs_from_the_table():
    job = Job(2).add("forward", 100, ranks=[1]).collect_garbage(50, ranks=[1])
    assert "165 ms a step" in first(job).message and "account for 50 ms of that time" in first(job).message

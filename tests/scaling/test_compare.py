import pytest

from scaleguard import ScaleGuardError
from scaleguard.records.facts import Duplicates
from scaleguard.scaling.compare import compare_runs
from tests.support.random_jobs import faulty_job
from tests.support.simulated import Job

pytestmark = pytest.mark.untimed


@pytest.fixture
def compare(tmp_path):
    return lambda *jobs, **limits: compare_runs([job.write(tmp_path) for job in jobs], **limits)


def test_weak_scaling_against_the_smallest_in_the_order_given(compare):
    comparison = compare(Job(4, comm_ms=49), Job(1), Job(2, comm_ms=0))
    assert (comparison.reference, comparison.scaling, comparison.warnings) == (1, "weak", [])
    assert [run.world_size for run in comparison.runs] == [4, 1, 2]
    assert [run.speedup for run in comparison.runs] == pytest.approx([2, 1, 2], rel=0.01)
    assert [run.efficiency for run in comparison.runs] == pytest.approx([0.5, 1, 1], rel=0.01)
    assert comparison.runs[1].samples_per_s == pytest.approx(32_000 / 49, rel=0.01)
    assert comparison.runs[0].loss["comm"] == pytest.approx(0.5, abs=0.01)
    assert comparison.verdict == (
        "Scales poorly with the same batch per rank (weak scaling): 4 ranks are 1.99 times as fast as 1, an "
        "efficiency of 50%. The largest loss is in comm: communication takes 49 ms a step "
        "(communication-bound)."
    )


def test_strong_scaling_by_batch_or_by_accumulation(compare):
    halved = Job(4, batch_size=16, phases_ms={"forward": 7.5, "backward": 15}, comm_ms=0)
    comparison = compare(Job(2, comm_ms=0), halved)
    assert comparison.scaling == "strong" and comparison.runs[1].speedup == pytest.approx(49 / 26.5, rel=0.01)
    assert max(comparison.runs[1].loss.items(), key=lambda part: part[1])[0] == "optimizer"
    assert compare(Job(1, accumulate=4), Job(4)).scaling == "strong"


def test_duplicated_samples_are_not_throughput(compare):
    unsharded = Job(3, comm_ms=20).set(duplicates=Duplicates(groups=((0, 1, 2),), evidence="dataset"))
    comparison = compare(Job(1), unsharded)
    run = comparison.runs[1]
    assert run.speedup == pytest.approx(49 / 69, rel=0.02)
    assert run.processed_samples_per_s == pytest.approx(3 * run.samples_per_s, rel=1e-4)
    assert "duplicates" in comparison.warnings[0]
    assert comparison.verdict.startswith("More ranks are slower") and "repeated samples" in comparison.verdict


@pytest.mark.parametrize("seed", range(5))
def test_the_loss_adds_up(compare, seed):
    run = compare(faulty_job(seed, 2)[0], faulty_job(seed + 10, 8)[0]).runs[1]
    assert sum(run.loss.values()) == pytest.approx(1 - run.efficiency, abs=1e-4)


def test_why_a_container_is_slower(compare):
    limits = {"container": "docker", "quota_cores": 2.0, "threads": 16}
    boxed = Job(2).add("backward", 50).facts(machine=limits, environment={"OMP_NUM_THREADS": "16"})
    comparison = compare(Job(2), boxed.facts([1], versions={"torch": "2.4.0"}))
    assert comparison.scaling == "same size" and "loss is in backward" in comparison.verdict
    assert {row.setting: row.values for row in comparison.differences} == {
        "container": ["none", "docker"],
        "CPU limit": ["none", "2 cores"],
        "threads": ["1", "16"],
        "OMP_NUM_THREADS": ["unset", "16"],
        "torch": ["2.13.0", "2.13.0 and 2.4.0"],
    }


def test_equal_runs(compare):
    comparison = compare(Job(), Job(seed=1))
    assert "equally fast" in comparison.verdict and comparison.differences == comparison.warnings == []


def larger_samples():
    job = Job(2)
    job.input_size *= 4
    return job


@pytest.mark.parametrize(
    ("other", "warning"),
    [
        (lambda: Job(2, gradient_bytes=400), "its model is"),
        (larger_samples, "4 times as large"),
        (lambda: Job(2, batch_size=100), "neither its batch"),
        (lambda: Job(1, batch_size=100), "its batch size is 100"),
        (lambda: Job(2, reduce_every=0), "never reduced"),
        (lambda: Job(2, 3), "no steps after warm-up"),
        (lambda: Job(2, 7), "only 2 steps"),
        (lambda: Job(2).set(state="running"), "killed"),
        (lambda: Job(2).set(absent=(1,)), "lacks the records"),
        (lambda: Job(2, batch_size=0), "not known"),
    ],
)
def test_warns_where_the_figures_may_mislead(compare, other, warning):
    (found,) = compare(Job(1), other()).warnings
    assert warning in found


def test_unknown_batch_size_still_gives_a_speed_up(compare):
    run = compare(Job(1, batch_size=0), Job(2, batch_size=0, comm_ms=0)).runs[1]
    assert (run.samples_per_s, run.scaling, run.speedup) == (None, "unknown", pytest.approx(2, rel=0.01))


def test_limits(compare):
    assert compare(Job(1), Job(2), min_efficiency=0.9, max_slowdown=0).failures == []
    assert "below 90.0%" in compare(Job(1), Job(2, comm_ms=20), min_efficiency=0.9).failures[0]
    assert "above 10.0%" in compare(Job(2), Job(2).add("data", 10), max_slowdown=0.1).failures[0]
    with pytest.raises(ScaleGuardError, match="min_efficiency"):
        compare(Job(1), Job(2), min_efficiency=-1)


def test_folder_of_runs_gives_those_that_can_be_used(tmp_path):
    for job in (Job(1), Job(2, steps=0), Job(4), Job(8)):
        last = job.write(tmp_path)
    (last / "run.json").write_text("{")
    comparison = compare_runs(tmp_path)
    assert [run.world_size for run in comparison.runs] == [1, 4] and len(comparison.notes) == 2


def test_parents_among_several_give_their_newest_under_distinct_names(tmp_path):
    for name, job in (("one", Job(1)), ("many", Job(2)), ("many", Job(4))):
        job.write(tmp_path / name, f"20250101-00000{min(job.world_size, 4) // 4}")
    comparison = compare_runs([tmp_path / "one", tmp_path / "many", tmp_path / "many" / "20250101-000000"])
    assert [run.name for run in comparison.runs] == ["1 rank", "4 ranks", "2 ranks"]
    assert "newest" in comparison.notes[0]


def test_runs_that_cannot_be_compared(tmp_path):
    good, empty = Job().write(tmp_path), Job(steps=0).write(tmp_path)
    cases = (
        ([], "two or more"),
        ([good], "two or more"),
        ([good, empty], "no steps"),
        ([good, "gone"], "not exist"),
    )
    for runs, cause in cases:
        with pytest.raises(ScaleGuardError, match=cause):
            compare_runs(runs)


def test_the_verdict_rests_on_runs_of_the_same_job(compare):
    frozen = Job(2, phases_ms={"backward": 5}).facts(model={"gradient_bytes": 400_000})
    alone = compare(Job(1), frozen)
    assert alone.verdict.startswith("Not like for like") and "trains 400 kB" in alone.warnings[0]
    assert compare(Job(1), Job(2, comm_ms=25), frozen).verdict.startswith("Scales poorly")


def test_runs_go_by_their_names_or_by_what_differs(compare, tmp_path):
    def names(*jobs):
        return [run.name for run in compare(*jobs).runs]

    assert names(Job(2).set(name="eager"), Job(2).set(name="compiled")) == ["eager", "compiled"]
    assert names(Job(1).set(name="net"), Job(2).set(name="net")) == ["net, 1 rank", "net, 2 ranks"]
    assert names(Job(1), Job(2), Job(2, batch_size=16))[1:] == [
        "2 ranks, batch size 32",
        "2 ranks, batch size 16",
    ]
    assert names(Job(2), Job(2).facts(loader={"workers": 4})) == ["loader workers 0", "loader workers 4"]
    assert names(Job(2), Job(2)) == ["run 1", "run 2"]
    folders = Job(2).write(tmp_path / "before"), Job(2).write(tmp_path / "after")
    assert [run.name for run in compare_runs(folders).runs] == ["before", "after"]
    assert [run.name for run in compare_runs([Job(1).write(tmp_path, "good"), folders[0]]).runs] == [
        "good",
        "2 ranks",
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_the_verdict_names_the_faster_run_and_the_reason_in_any_order(compare, order):
    jobs = Job(2).set(name="tuned").facts(loader={"workers": 4}), Job(2).set(name="first try").add("data", 50)
    assert compare(*jobs[::order]).verdict == (
        "tuned is 2.00 times as fast as first try. The slower run's largest loss is in data: loading data "
        "takes 50 ms a step, against 0.3 ms (input-bound). They differ in loader workers."
    )


def test_weak_and_strong_scaling_get_a_sentence_each(compare):
    strong = Job(4, batch_size=8, phases_ms={"forward": 3.75, "backward": 7.5}, comm_ms=10)
    weak, _, rest = compare(Job(1), Job(4), strong).verdict.partition("Scales poorly")
    assert "Scales well" in weak and "(weak scaling)" in weak and "3.90 times" in weak
    assert "(strong scaling)" in rest and "1.9" in rest


def test_a_straggler_is_named_and_not_the_wait_for_it(compare):
    comparison = compare(Job(1), Job(4).add("backward", 49, ranks=[2]))
    assert comparison.verdict.endswith("rank 2 is slow in backward (straggler).")
    assert [run.cause for run in comparison.runs] == [None, "rank 2 is slow in backward (straggler)"]


def windows(ranks, series, logged, **options):
    """A job that loads series and trains on windows from them, as neuralforecast's do."""
    job = Job(ranks, batch_size=series, comm_ms=0, **options)
    return job.facts(batching={"disagreement": "they differ", "logged_size": logged})


def test_a_larger_batch_that_the_step_does_not_train_on_is_no_speed_up(compare):
    comparison = compare(windows(1, 32, 1024), windows(1, 64, 1024))
    assert comparison.basis == "steps" and "equally fast" in comparison.verdict
    assert [run.samples_per_s for run in comparison.runs] == [None, None]
    halved = compare(windows(1, 32, 1024), windows(2, 32, 512))
    assert (halved.scaling, halved.runs[1].speedup) == ("strong", pytest.approx(1, abs=0.01))


def test_unknown_samples_are_compared_by_the_time_of_an_epoch(compare):
    half = {"forward": 7.5, "backward": 15}
    jobs = (
        Job(1, batch_size=0, epoch_steps=20),
        Job(2, batch_size=0, epoch_steps=20, phases_ms=half, comm_ms=0),
    )
    comparison = compare(*jobs)
    epoch_ms = [20 * job.own_ms.sum(axis=2).max(axis=1).mean() for job in jobs]
    assert (comparison.basis, comparison.scaling) == ("epochs", "strong")
    assert comparison.runs[1].speedup == pytest.approx(epoch_ms[0] / epoch_ms[1], rel=0.01)
    assert compare(*(job.facts(batching={"whole_epochs": False}) for job in jobs)).basis == "steps"


def test_steps_of_different_sizes_are_not_like_for_like(compare):
    assert compare(windows(1, 32, 0), windows(2, 16, 0)).verdict.startswith("Not like for like")


def test_a_run_with_less_padding_does_the_same_work(compare):
    def job(padded, tokens=1000):
        job = (
            Job(2, phases_ms={"backward": padded / 40})
            .column("tokens", tokens)
            .column("padded_tokens", padded)
        )
        job.input_size[:] = 2 * padded
        return job

    comparison = compare(job(2000), job(1050))
    assert [run.padding for run in comparison.runs] == pytest.approx([0.5, 0.048], abs=0.001)
    assert "like for like" not in comparison.verdict and not comparison.warnings
    assert "Its batches are 50% padding, against 5%." in comparison.verdict
    assert compare(job(2000), job(1050, 525)).verdict.startswith("Not like for like")

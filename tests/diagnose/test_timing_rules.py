"""Rules that go by timings: for each, a job that fires it and look-alikes that must not."""

import numpy as np
import pytest

from scaleguard.records.facts import GpuCounters
from scaleguard.records.steps import Flag, Purpose, Shape
from tests.support.simulated import ORDER, Job

pytestmark = pytest.mark.quick


def only(job, rule, ranks=(), phase=None):
    """The job's one finding, checked."""
    findings = job.report().findings
    assert [(f.rule, f.ranks, f.phase) for f in findings] == [(rule, list(ranks), phase)]
    return findings[0]


def gain(faulty, fixed):
    return pytest.approx(1 - fixed.run().step_ms / faulty.run().step_ms, abs=0.02)


def rules(job):
    return [finding.rule for finding in job.report().findings]


def turns(job):
    return np.arange(job.steps)[:, None] % job.world_size == np.arange(job.world_size)


@pytest.mark.parametrize("world_size", [2, 5, 1024])
@pytest.mark.parametrize("phase", ["data", "forward", "backward", "optimizer", "callbacks"])
def test_straggler_is_named_and_priced(world_size, phase):
    job = Job(world_size, 30).add(phase, 40, [1], name="Plot" * (phase == "callbacks"))
    finding = only(job, "straggler", [1], phase)
    assert finding.cost == gain(job, Job(world_size, 30))
    assert finding.severity == "critical"
    assert ("Plot" in finding.message) == (phase == "callbacks")


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("phase", ORDER)
def test_a_delay_of_40_ms_in_any_phase_is_recovered_blamed_and_priced(phase, rank):
    job = Job(2, 22, noise=0).add(phase, 40, [rank])
    late, peer = (job.report().ranks[one].phases_ms for one in (rank, 1 - rank))
    assert (late[phase] - peer[phase], peer["wait"], late["wait"]) == pytest.approx((40, 40, 0), abs=0.01)
    assert only(job, "straggler", [rank], phase).cost == pytest.approx(40 / 90, abs=0.002)


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("shape", [Shape.ROOTED, Shape.SYMMETRIC])
def test_waiting_in_an_earlier_collective_is_not_the_victims_fault(culprit, shape):
    job = (
        Job()
        .add("callbacks", 40, [culprit], name="Plot")
        .collective("buffers", 0.1, "to_device", shape=shape)
    )
    assert only(job, "straggler", [culprit], "callbacks").cost == gain(job, Job())


def test_straggler_under_accumulation():
    job = Job(accumulate=4).add("data", 20, [3])
    assert only(job, "straggler", [3], "data").cost == gain(job, Job(accumulate=4))


def test_most_ranks_can_be_the_slow_ones():
    only(Job(8, ranks_per_host=2).add("backward", 30, slice(2, None)), "straggler", range(2, 8), "backward")


def test_slow_device_is_one_finding():
    job = Job().add("forward", 10, [2]).add("backward", 20, [2]).add("optimizer", 2, [2])
    assert only(job, "straggler", [2], "backward").cost == gain(job, Job())


def test_slightly_slower_rank_is_not_named_beside_the_straggler():
    only(Job(8).add("backward", 30, [1]).add("backward", 3.5, [5]), "straggler", [1], "backward")


def test_rare_but_repeated_stalls_of_one_rank_are_a_straggler():
    job = Job(2, 600).add("other", 2000, [1], slice(49, None, 50))
    assert only(job, "straggler", [1], "other").severity == "critical"


def test_straggler_with_larger_inputs_is_told_to_balance_them():
    job = Job().add("forward", 30, [1])
    job.input_size[:, 1] *= 2
    assert "balance" in only(job, "straggler", [1], "forward").fix


def test_one_stall_blames_nobody_and_is_still_accounted_for():
    report = Job().add("backward", 1500, [1], [30]).report()
    assert report.healthy is None and not report.findings and "stalls of unknown cause" in report.verdict
    assert "in backward on rank 1, near step 31" in report.notes[0]
    assert Job().add("backward", 500, [1], [30]).report().verdict.startswith("Healthy: no lasting fault")


@pytest.mark.parametrize(("late_ms", "severities"), [(0.7, ["warning"]), (0.4, [])])
def test_a_late_rank_in_tiny_steps_counts_from_half_a_millisecond(late_ms, severities):
    job = Job(2, phases_ms={"forward": 0.5, "backward": 1, "optimizer": 0.2}, comm_ms=0.1)
    report = job.add("callbacks", late_ms, [0], name="ProgressBar").report()
    assert [finding.severity for finding in report.findings] == severities and report.healthy == (
        not severities
    )


def test_slow_first_step_is_warm_up():
    assert rules(Job().add("forward", 9000, [1], [0])) == []


def test_slower_rank_that_nobody_waits_for_is_no_straggler():
    assert "straggler" not in rules(Job(reduce_every=0).add("backward", 40, [1]))


@pytest.mark.parametrize("world_size", [2, 4])
def test_ranks_that_take_turns_are_uneven_load_and_not_a_slow_network(world_size):
    job = Job(world_size)
    finding = only(job.add("forward", 40 * turns(job)), "uneven-load", phase="forward")
    assert finding.cost == gain(job, Job(world_size))
    assert not finding.evidence["follows_input_size"]


def test_uneven_load_that_follows_input_size():
    job = Job(8)
    length = job.random.uniform(0, 2, job.samples.shape)
    job.input_size *= length
    finding = only(job.add("forward", 60 * length), "uneven-load", phase="forward")
    assert "follows input size" in finding.message
    assert finding.cost == gain(job, Job(8).add("forward", 60 * length.mean(axis=1, keepdims=True)))


def test_inputs_that_vary_on_all_ranks_together_are_even():
    job = Job()
    assert rules(job.add("forward", job.random.uniform(0, 20, (job.steps, 1)))) == []


def test_unevenness_from_waiting_for_cores_is_no_finding_and_not_healthy_either():
    job = Job().counters(run_queue_s=1.5)
    report = job.add("forward", 15 * turns(job)).report()
    assert not report.findings and report.healthy is None and "for no known reason" in report.verdict


@pytest.mark.parametrize(
    ("workers", "worker_cpu_s", "cause"),
    [(0, 0, "no-workers"), (2, 19, "too-few-workers"), (2, 1, "slow-storage")],
)
@pytest.mark.parametrize("world_size", [1, 4])
def test_input_bound_tells_its_causes_apart(world_size, workers, worker_cpu_s, cause):
    job = Job(world_size).add("data", 30).facts(loader={"workers": workers})
    finding = only(job.counters(worker_cpu_s=worker_cpu_s, worker_samples=5), "input-bound", phase="data")
    assert finding.evidence["cause"] == cause
    assert finding.cost == gain(job, Job(world_size))


@pytest.mark.parametrize(
    ("ahead", "every", "cause"), [(0.95, 1, "hand-over"), (0.5, 1, "slow-storage"), (0.9, 10, "slow-storage")]
)
def test_workers_that_are_ahead_are_not_waiting_for_storage(ahead, every, cause):
    job = Job().add("data", 30 * every, steps=slice(0, None, every)).facts(loader={"workers": 2})
    job.counters(worker_cpu_s=1, worker_samples=5, workers_ahead=ahead)
    assert only(job, "input-bound", phase="data").evidence["cause"] == cause


def test_handing_over_a_batch_in_a_tiny_step_is_not_input_bound():
    job = Job(1, phases_ms={"data": 0.8, "forward": 0.5, "backward": 1, "optimizer": 0.2})
    assert rules(job.computing()) == [] and job.report().healthy


def test_worker_restart_takes_the_cost_from_input_bound():
    job = Job(epoch_steps=10).add("data", 300, steps=slice(0, None, 10)).facts(loader={"workers": 4})
    finding = only(job, "worker-restart", phase="data")
    assert finding.cost == gain(job, Job())
    assert "persistent_workers" in finding.fix


def test_workers_that_never_keep_up_are_not_a_restart():
    job = Job(epoch_steps=12).add("data", 200, steps=slice(0, None, 4)).facts(loader={"workers": 4})
    only(job, "input-bound", phase="data")


def test_communication_bound_gives_bandwidth_and_advice():
    job = Job(2, comm_ms=80, gradient_bytes=10_000_000).counters(overlap_ms=20.0)
    finding = only(job, "communication-bound", phase="comm")
    assert finding.cost == gain(job, Job(2, comm_ms=0))
    assert finding.evidence["bandwidth_bits_per_s"] == pytest.approx(8e8, rel=0.02)
    advised = Job(2, 300, comm_ms=80, accumulate=finding.evidence["accumulation"])
    assert advised.run().efficiency > 0.89


def test_tiny_model_is_bound_by_latency():
    assert (
        only(Job(comm_ms=9, gradient_bytes=4000), "communication-bound", phase="comm").evidence["limit"]
        == "latency"
    )


@pytest.mark.parametrize(
    ("ranks_per_host", "quickest_ms", "severity"), [(2, 1, "info"), (2, 3.5, "warning"), (1, 1, "warning")]
)
def test_on_one_cpu_host_only_the_quickest_reductions_count(ranks_per_host, quickest_ms, severity):
    job = Job(2, comm_ms=3.5, ranks_per_host=ranks_per_host, phases_ms={"backward": 1, "optimizer": 1})
    job.comm_ms[::4] = quickest_ms
    assert only(job, "communication-bound", phase="comm").severity == severity


def test_a_few_stalled_reductions_are_no_warning():
    job = Job()
    job.comm_ms[[20, 40]] += 400
    assert [finding.severity for finding in job.report().findings] == ["info"]


def test_busy_gpus_are_explained():
    job = Job(comm_ms=60).counters(gpu=GpuCounters(samples=20, utilisation=0.99))
    assert "counts as utilisation" in only(job, "communication-bound", phase="comm").message


def test_redundant_sync():
    job = Job(steps=80, comm_ms=20, accumulate=4, reduce_every=1)
    finding = job.report().findings[0]
    assert (finding.rule, finding.phase) == ("redundant-sync", "comm")
    assert finding.cost == gain(job, Job(steps=80, comm_ms=20, accumulate=4))


def test_proper_accumulation_and_a_skipping_scaler_are_not_redundant():
    assert rules(Job(comm_ms=5, accumulate=4)) == []
    job = Job()
    job.flags[[0, 1, 2, 20, 40]] &= ~np.uint32(Flag.UPDATED)
    assert rules(job) == []


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("self.log(sync_dist=True)", "on_epoch"),
        ("SyncBatchNorm", "plain BatchNorm"),
        ("train.py:12", "less often"),
    ],
)
def test_extra_collectives_name_their_source(source, advice):
    job = Job().collective(source, 20, "forward")
    finding = only(job, "extra-collectives", phase="comm")
    assert source in finding.message and advice in finding.fix
    assert finding.cost == gain(job, Job())


def test_quick_collectives_and_the_trainers_own_are_not_extra():
    assert rules(Job().collective("metric", 0.3, "forward")) == []
    assert "extra-collectives" not in rules(Job().collective("flag", 10, purpose=Purpose.TRAINER))


def test_gc_pauses_take_the_cost_from_uneven_load():
    job = Job()
    assert only(job.collect_garbage(40 * turns(job)), "gc-pauses", phase="forward").cost == gain(job, Job())


def test_gc_pauses_of_one_rank_name_it():
    only(Job().collect_garbage(90, [2], slice(0, None, 3), "callbacks"), "gc-pauses", [2], "callbacks")


def test_gc_pauses_in_several_phases_of_one_round():
    job = Job(steps=120, accumulate=2)
    late = (np.arange(120)[:, None] // 2 % 4 == np.arange(4)) * 1.0
    job.collect_garbage(50 * late[0::2], steps=slice(0, None, 2), phase="data")
    job.collect_garbage(40 * late[1::2], steps=slice(1, None, 2), phase="backward")
    only(job, "gc-pauses", phase="data")


def test_short_or_single_collections_are_no_warning():
    assert rules(Job().collect_garbage(0.3)) == []
    assert Job().collect_garbage(600, [1], [30]).report().healthy


@pytest.mark.parametrize("phase", ["callbacks", "checkpoint", "validation"])
def test_rare_work_on_rank_0_is_a_slow_callback(phase):
    job = Job(steps=100).add(phase, 400, [0], slice(9, -1, 15), name="Logger" * (phase == "callbacks"))
    assert only(job, "slow-callback", [0], phase).cost == gain(job, Job(steps=100))


def test_checkpoint_after_the_last_step_counts():
    finding = only(Job(steps=45).add("checkpoint", 1000, [0], [24, 44]), "slow-callback", [0], "checkpoint")
    assert (finding.severity, finding.cost) == ("critical", pytest.approx(0.5, abs=0.01))


def test_one_checkpoint_at_the_end_is_no_warning():
    assert Job().add("checkpoint", 2000, [0], [59]).report().findings[0].severity == "info"


@pytest.mark.parametrize("name", ["Histogram", None])
def test_slow_callback_on_every_rank(name):
    finding = only(Job().add("callbacks", 20, name=name), "slow-callback", phase="callbacks")
    assert finding.evidence.get("callback") == name


def test_validation_on_all_ranks_and_a_progress_bar_are_no_fault():
    assert rules(Job().add("validation", 500, steps=slice(9, None, 10))) == []
    assert rules(Job().add("callbacks", 0.9, [0], name="ProgressBar")) == []


def test_slowdown_stands_behind_its_cause():
    cause, change = Job(steps=100).add("backward", 50, [2], slice(50, None)).report().findings
    assert (cause.rule, cause.ranks) == ("straggler", [2])
    assert (change.rule, change.ranks, change.phase) == ("slowdown", [2], "backward")
    assert change.evidence["from_step"] == 51


def test_slowdown_of_the_whole_job():
    job = Job(1, 100).add("forward", 30, steps=slice(60, None))
    assert only(job, "slowdown", phase="forward").cost == gain(job, Job(1, 100))


def test_slowdown_into_taking_turns_is_in_wait():
    job = Job(8, 100)
    job.add("forward", (50 * turns(job))[50:], steps=slice(50, None))
    assert [(f.rule, f.phase) for f in job.report().findings] == [
        ("uneven-load", "forward"),
        ("slowdown", "wait"),
    ]


def test_a_long_slowdown_that_has_passed_is_information():
    report = Job(steps=600).add("forward", 100, steps=slice(100, 590)).report()
    assert [(f.rule, f.severity, f.since_step, f.until_step) for f in report.findings] == [
        ("slowdown", "info", 101, 590)
    ]
    assert "a passing one cost 62%" in report.verdict


def test_an_earlier_stall_or_slow_spell_hides_no_slowdown():
    for ms, steps in ((15_000, [100]), (200, slice(100, 500))):
        job = Job(steps=1000).add("forward", ms, steps=steps).add("forward", 30, steps=slice(700, None))
        first = job.report().findings[0]
        assert (first.rule, first.severity, first.evidence["from_step"]) == ("slowdown", "critical", 701)
        assert first.evidence["before_ms"] == pytest.approx(50, abs=1)


def test_passing_dips_longer_inputs_and_validation_are_no_slowdown():
    assert rules(Job(steps=300).add("forward", 40, steps=slice(40, 70))) == []
    assert rules(Job(steps=100).add("validation", 200, steps=slice(50, None, 2))) == []
    job = Job(steps=100).add("forward", 40, steps=slice(50, None))
    job.input_size[50:] *= 2
    assert rules(job) == []


@pytest.mark.parametrize(("steps", "healthy"), [(100, None), (1200, False)])
def test_a_machine_that_drifts_is_a_warning_only_once_it_lasts(steps, healthy):
    job = Job(1, steps).computing()
    job.own_ms[steps // 2 :] *= 1.5
    assert job.report().healthy is healthy


@pytest.mark.parametrize("creeps", [False, True])
@pytest.mark.parametrize(
    ("steps", "forward", "backward", "computing", "healthy"),
    [
        (100, 1.5, 1.45, True, None),
        (1200, 1.5, 1.45, True, False),
        (100, 1.5, 1.45, False, False),
        (100, 1.05, 1.8, True, False),
        (100, 2.6, 2.6, True, False),
    ],
)
def test_a_neighbour_may_slow_the_arithmetic_alone(steps, forward, backward, computing, healthy, creeps):
    job = Job(1, steps)
    extent = np.linspace(0, 1, steps) if creeps else np.arange(steps) >= steps // 2
    job.add("forward", 15 * (forward - 1) * extent[:, None])
    job.add("backward", 30 * (backward - 1) * extent[:, None])
    report = (job.computing() if computing else job).report()
    assert report.healthy is healthy
    assert [finding.rule for finding in report.findings] == ["slowdown"] * (healthy is False)


def test_a_slight_drift_does_not_excuse_a_large_slowdown_elsewhere():
    job = Job(1, 100).add("callbacks", 40, steps=slice(50, None))
    job.own_ms[50:] *= 1.1
    severities = {finding.rule: finding.severity for finding in job.computing().report().findings}
    assert severities.get("slowdown") in ("warning", "critical")

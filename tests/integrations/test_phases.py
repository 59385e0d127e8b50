"""Real jobs under both trainers and in a plain loop: planted delays come back in the right phase, on the
right rank."""

from dataclasses import replace

import pytest

from scaleguard import read_report
from tests.support.jobs import EVERY_LOOP, Delay, Job, run_job

pytestmark = pytest.mark.timed

every_loop = pytest.mark.parametrize("trainer", EVERY_LOOP)
# The delays all differ, so that time which is booked to another phase shows in both.
DELAYS_MS = {
    "data": 32,
    "to_device": 8,
    "forward": 40,
    "backward": 12,
    "optimizer": 28,
    "callbacks": 16,
    "other": 36,
    "validation": 20,
    "checkpoint": 24,
}


def lead_ms(report, phase, rank):
    return report.ranks[rank].phases_ms[phase] - report.ranks[1 - rank].phases_ms[phase]


def is_about(measured_ms, result, late, ms, margin_ms):
    """Whether the `late` rank is measured to be `ms` behind. Time without a core makes either rank later."""
    least, most = ms - result.ranks[1 - late].noise_ms, ms + result.ranks[late].noise_ms
    return least - margin_ms <= measured_ms <= most + margin_ms


def waits_for(result, late, ms, margin_ms):
    """Whether the other rank waits `ms` for the late one."""
    return is_about(lead_ms(result.report, "wait", 1 - late), result, late, ms, margin_ms)


def blame(finding):
    return finding.rule, finding.ranks, finding.phase


@pytest.mark.parametrize(("trainer", "rank"), [("lightning", 1), ("ignite", 0), ("plain", 1)])
def test_a_delay_in_each_phase_is_recovered_in_that_phase(trainer, rank, tmp_path):
    delays = tuple(Delay(phase, ms, ranks=(rank,)) for phase, ms in DELAYS_MS.items())
    result = run_job(Job(trainer, steps=15, forward_ms=5, backward_ms=5, delays=delays), tmp_path)
    report = result.report
    assert blame(report.findings[0])[:2] == ("straggler", [rank])
    leads_ms, planted_ms = {phase: lead_ms(report, phase, rank) for phase in DELAYS_MS}, dict(DELAYS_MS)
    if trainer == "lightning":  # Only rank 0 writes its checkpoints, which takes a few milliseconds.
        assert -8 < leads_ms.pop("checkpoint") - planted_ms.pop("checkpoint") < 3
    assert leads_ms == pytest.approx(planted_ms, abs=3)
    assert waits_for(result, rank, sum(DELAYS_MS.values()), 6 + 8 * (trainer == "lightning"))
    for measured, trained in zip(report.ranks, result.ranks, strict=True):
        assert sum(measured.phases_ms.values()) == pytest.approx(trained.wall_ms, rel=0.03)
    assert not result.faults(0) and not result.faults(1)


@pytest.mark.parametrize(
    ("trainer", "first_collective", "rank"),
    [
        ("lightning", {"batch_norm": True}, 0),
        ("lightning", {"synced_bytes": 4}, 1),
        ("ignite", {"batch_norm": True}, 0),
        ("plain", {"synced_bytes": 4}, 1),
    ],
    ids=str,
)
def test_a_wait_in_another_collective_is_not_the_victims_fault(trainer, first_collective, rank, tmp_path):
    job = Job(trainer, steps=22, delays=(Delay("data", 40, ranks=(rank,)),), **first_collective)
    result = run_job(job, tmp_path)
    assert blame(result.report.findings[0]) == ("straggler", [rank], "data")
    assert is_about(lead_ms(result.report, "forward", rank), result, rank, 0, 4)
    assert waits_for(result, rank, 40, 6)


@every_loop
def test_a_slow_callback_is_named_once_while_the_job_runs(trainer, tmp_path):
    result = run_job(Job(trainer, steps=50, delays=(Delay("callbacks", 40, ranks=(1,)),)), tmp_path)
    name = {"lightning": "Planted.on_train_batch_end", "ignite": "planted_handler"}.get(
        trainer, "planted_block"
    )
    assert result.report.findings[0].evidence["callback"] == name
    [said] = [record for record in result.said[0] if "[straggler]" in record.text]
    assert name in said.text and said.at < result.ranks[0].ended_at
    assert not result.said[1] and result.ranks[1].report is None
    assert "Critical: straggler on rank 1" in result.output[0]
    stored = read_report(tmp_path)
    assert stored.findings == result.report.findings and stored.ranks == result.report.ranks


@pytest.mark.parametrize(
    ("trainer", "world_size"), [*((loop, 2) for loop in EVERY_LOOP), ("pytorch_lightning", 1), ("plain", 3)]
)
def test_a_healthy_job_is_called_healthy(trainer, world_size, tmp_path):
    # More ranks share the machine's cores and take longer to meet, so their steps are longer too.
    sleeps = {"forward_ms": 25 * max(world_size, 2), "backward_ms": 45 * max(world_size, 2)}
    result = run_job(Job(trainer, world_size, steps=12, epochs=2, **sleeps), tmp_path)
    report = result.report
    assert report.healthy and not result.warnings()
    assert (report.world_size, report.steps) == (world_size, 24)
    assert report.samples_per_s == pytest.approx(1000 * 8 * world_size / result.ranks[0].wall_ms, rel=0.03)
    assert report.gradient_bytes == 4 * (17 * 32 + 33)


def test_a_slow_link_is_communication_and_nobody_is_late(hosts_available, tmp_path):
    report = run_job(Job("lightning", steps=14, gradient_bytes=2_000_000, rates=94e6), tmp_path).report
    assert [blame(f) for f, _ in report.problems if f.severity != "info"] == [
        ("communication-bound", [], "comm")
    ]
    assert report.bandwidth_bits_per_s == pytest.approx(94e6, rel=0.2)
    assert [rank.host for rank in report.ranks] == ["node0", "node1"]


@pytest.mark.serial
def test_ranks_that_take_turns_are_not_a_slow_network(tmp_path):
    result = run_job(Job("ignite", delays=(Delay("forward", 40, in_turn=True),)), tmp_path)
    noise_ms = max(rank.noise_ms for rank in result.ranks)
    assert blame(result.report.findings[0]) == ("uneven-load", [], "forward")
    for phases in (rank.phases_ms for rank in result.report.ranks):
        assert phases["wait"] == pytest.approx(20, abs=3 + noise_ms) and phases["comm"] < 5 + noise_ms


@pytest.mark.serial
@every_loop
def test_accumulation_finds_the_straggler_whose_wait_comes_steps_later(trainer, tmp_path):
    job = Job(trainer, steps=40, accumulate=4, forward_ms=5, backward_ms=10)
    result = run_job(replace(job, delays=(Delay("forward", 40, ranks=(1,)),)), tmp_path)
    assert result.report.steps == 40
    assert [blame(finding) for finding in result.serious] == [("straggler", [1], "forward")]

"""Unchanged scripts of each kind, on two ranks."""

import os

import pytest
import torch.distributed as dist

from scaleguard import read_report
from tests.launchers import unchanged
from tests.launchers.launching import runs_under
from tests.support.automatic import switch_on
from tests.support.guilty import Guilty
from tests.support.ranks import Ranks, run_ranks

TRAINERS = {"plain": "torch"}


def three_times(rank, kind, folder):
    """Without ScaleGuard, then with it, and then with a slow rank."""
    weights = [unchanged.train(kind)]
    switch_on(folder)
    return [*weights, unchanged.train(kind), unchanged.train(kind, slow=True)]


@pytest.mark.timed
@pytest.mark.parametrize("kind", unchanged.KINDS)
def test_a_script_is_measured_and_trains_to_the_same_weights(kind, tmp_path):
    with Ranks(
        three_times, 2, kind, tmp_path, group=kind in ("plain", "ignite"), env={"TORCHELASTIC_RUN_ID": "1"}
    ) as ranks:
        weights = ranks.results()
        output = ranks.output(0) + ranks.output(1)
    assert weights[0][0] == weights[0][1] == weights[0][2] == weights[1][2]
    assert "Training is not affected" not in output and "Critical: straggler on rank 1" in output
    healthy, slow = map(read_report, runs_under(tmp_path))
    assert f'"trainer":"{TRAINERS.get(kind, kind)}"' in "".join(
        (runs_under(tmp_path)[0] / "run.json").read_text().split()
    )
    assert healthy.steps == slow.steps == unchanged.STEPS * unchanged.EPOCHS
    assert not [finding for finding in healthy.findings if finding.severity != "info"], healthy.findings
    assert healthy.work.batch_size == unchanged.BATCH and not healthy.unmeasured
    for rank in healthy.ranks:
        assert unchanged.FORWARD_MS <= rank.phases_ms["forward"] < unchanged.FORWARD_MS + 12
        assert unchanged.BACKWARD_MS <= rank.phases_ms["backward"] < unchanged.BACKWARD_MS + 12
        # Two passes of three batches lie in the 19 steps after warm-up.
        assert rank.phases_ms["validation"] >= 6 * unchanged.VALIDATION_MS / 19
        assert min(rank.phases_ms[phase] for phase in ("data", "optimizer", "comm")) > 0
    [finding] = [finding for finding, _ in slow.problems if finding.severity != "info"]
    assert (finding.rule, finding.ranks, finding.phase) == ("straggler", [1], "forward")
    assert finding.cost == pytest.approx(unchanged.SLOW_MS / slow.step_ms, abs=0.08)
    assert slow.ranks[0].phases_ms["wait"] == pytest.approx(unchanged.SLOW_MS, abs=10)


def fabric_alone(rank, folder):
    os.environ.update(SCALEGUARD="1", SCALEGUARD_SINKS="none", SCALEGUARD_OUTPUT_DIR=str(folder))
    unchanged.train("fabric")


def test_the_variable_is_enough_for_fabric(tmp_path):
    run_ranks(fabric_alone, 2, tmp_path, group=False)
    assert read_report(tmp_path).steps == unchanged.STEPS * unchanged.EPOCHS


def exports_afterwards(rank, folder):
    switch_on(folder, hang_timeout=1)
    unchanged.train("plain")
    Guilty("rebuild_mask", 3000 * (rank == 0))()
    dist.barrier()


@pytest.mark.serial
def test_work_after_training_that_the_others_wait_for_is_no_hang(tmp_path):
    run_ranks(exports_afterwards, 2, tmp_path)
    assert "hang" not in [finding.rule for finding in read_report(tmp_path).findings]

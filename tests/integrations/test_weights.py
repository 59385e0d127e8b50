"""The look at the weights, on two real processes."""

import pytest
import torch

from scaleguard import read_report
from scaleguard.measure.gpu.clock import DeviceClock
from scaleguard.measure.weights.values import Values
from scaleguard.storage.reader import RunFolder
from tests.support import weights as jobs
from tests.support.device import Device
from tests.support.ranks import Ranks, run_ranks

pytestmark = pytest.mark.untimed

RULES = {"diverged-weights", "stale-weights", "no-gradient-sync"}
EVERY = ["0.weight", "0.bias", "2.weight", "2.bias"]
# Each job has its cause, its first step and its parameters.
DIVERGING = {
    jobs.unfrozen_with_a_view_alive: ("unfrozen", 11, EVERY[:2]),
    jobs.replaced_layer: ("added", 1, EVERY[2:]),
    jobs.uncalled_wrapper: ("uncalled", 1, ["Linear.weight", "Linear.bias"]),
    jobs.uncalled_wrapper_beside_a_metric: ("uncalled", 1, ["Linear.weight", "Linear.bias"]),
    jobs.reloaded_once: ("learning-rates", 9, EVERY),
    jobs.not_a_number_on_one_rank: ("unknown", 10, EVERY[3:]),
    jobs.rates_differ: ("learning-rates", 1, EVERY),
    jobs.one_rank_skips_an_update: ("updates", 7, EVERY),
    jobs.loaded_on_one_rank: ("start", 1, EVERY),
    jobs.stops_reducing: ("not-reduced", 13, EVERY),
    jobs.one_gradient_forgotten: ("start", 1, EVERY[3:]),
    jobs.one_tensor_averaged_and_another_forgotten: ("start", 1, EVERY[3:]),
    jobs.noise_after_the_reduction: ("unknown", 1, EVERY[:1]),
    jobs.a_replica_of_shards_is_changed: ("unknown", 5, EVERY[:1]),
}
# Each job has its cause, its first step and its severity.
STALE = {
    jobs.optimizer_made_before_sharding: ("not-held", 1, "critical"),
    jobs.optimizer_of_the_original: ("not-held", 1, "critical"),
    jobs.optimizer_of_the_original_and_a_temperature: ("not-held", 1, "critical"),
    jobs.second_optimizer_without_gradients: ("no-gradients", 1, "warning"),
    jobs.head_replaced_after_the_optimizer: ("partly-held", 1, "warning"),
    jobs.gradients_dropped: ("no-gradients", 1, "critical"),
    jobs.gradients_zeroed: ("no-change", 1, "critical"),
    jobs.rounded_away: ("no-change", 1, "critical"),
    jobs.schedule_ends_early: ("zero-rate", 11, "warning"),
    jobs.master_copies: ("copies", 1, "critical"),
}
SOUND = [
    *(jobs.routed_experts, jobs.ignored_experts),
    *(jobs.torchs_local_sgd, jobs.own_local_sgd, jobs.own_local_sgd_after_a_warm_up),
    *(jobs.frozen_layers, jobs.frozen_by_leaving_out, jobs.an_average_on_one_rank),
    *(jobs.fsdp2, jobs.fsdp1, jobs.fsdp1_with_the_original_parameters, jobs.sharded_optimizer),
    *(jobs.loss_scaler, jobs.fused_loss_scaler, jobs.slow_warm_up, jobs.master_copies_copied_back),
    *(jobs.rows_that_are_not_read, jobs.rounding_differs, jobs.accumulation_of_different_lengths),
    *(jobs.compressed_gradients, jobs.local_sgd_of_many_layers_by_gathering, jobs.a_probe_and_an_unused_head),
]


def found(report):
    return [one for one in report.findings if one.rule in RULES]


def test_weights_that_drift_apart_are_found_whatever_the_reason(tmp_path):
    reports = run_ranks(jobs.train_each, 2, list(DIVERGING), tmp_path)[0]
    said = {
        name: [
            (one.rule, one.evidence["cause"], one.since_step, one.evidence["parameters"])
            for one in found(report)
        ]
        for name, report in reports.items()
    }
    assert said == {job.__name__: [("diverged-weights", *truth)] for job, truth in DIVERGING.items()}
    for report in reports.values():
        assert found(read_report(report.run_dir)) == found(report) and not found(report)[0].ranks


def changed_on_one_rank(rank):
    model = jobs.DDP(jobs.network())
    return jobs.stepping(model, after=lambda at: model.module[2].bias.data.add_((rank, at) == (2, 30)))


def test_the_rank_that_differs_from_a_majority_is_named(tmp_path):
    [report] = run_ranks(jobs.train_each, 3, [changed_on_one_rank], tmp_path)[0].values()
    [finding] = found(report)
    assert (finding.ranks, finding.evidence["parameters"]) == ([2], ["2.bias"])
    assert 27 <= finding.since_step <= 30


def test_weights_that_stand_still_are_found_with_their_reason(tmp_path):
    reports = run_ranks(jobs.train_each, 2, list(STALE), tmp_path)[0]
    said = {
        name: [
            (one.rule, one.ranks, one.evidence["cause"], one.since_step, one.severity)
            for one in found(report)
        ]
        for name, report in reports.items()
    }
    assert said == {job.__name__: [("stale-weights", [], *truth)] for job, truth in STALE.items()}
    assert found(reports["head_replaced_after_the_optimizer"])[0].evidence["parameters"] == EVERY[2:]


def test_differences_and_pauses_that_are_meant_stay_quiet(tmp_path):
    with Ranks(jobs.train_each, 2, SOUND, tmp_path) as ranks:
        reports, log = ranks.results()[0], ranks.output(0) + ranks.output(1)
    assert {name: found(report) for name, report in reports.items() if found(report)} == {}
    assert not [words for words in (*RULES, "Training is not affected") if words in log]
    assert RunFolder(reports["compressed_gradients"].run_dir).meta.counters[0].gradient_bits == 16


def many_layers(rank):
    torch.manual_seed(0)
    model = jobs.DDP(torch.nn.Sequential(*(torch.nn.LayerNorm(8) for _ in range(150)), torch.nn.Linear(8, 4)))
    return jobs.stepping(model, after=lambda at: model.module[77].bias.data.add_(rank * (at == 1)))


def known_values(rank):
    model = jobs.DDP(jobs.network())
    torch.nn.init.constant_(model.module[2].bias, 123.456 + rank)
    return jobs.stepping(model, jobs.sgd(model, 1e-6))


def test_every_parameter_has_its_turn_and_no_value_is_stored(tmp_path):
    reports = run_ranks(jobs.train_each, 2, [many_layers, known_values], tmp_path)[0]
    assert found(reports["many_layers"])[0].evidence["parameters"] == ["77.bias"]
    stored = b"".join(path.read_bytes() for path in (tmp_path / "known_values").rglob("*.json"))
    assert b"2.bias" in stored and b"checksums" not in stored and b"123.45" not in stored


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_device_is_read_later_and_gives_what_memory_does(dtype):
    now = [0.0]
    gpu, tensors = Device(now=lambda: now[0]), [torch.randn(size).to(dtype) for size in ((50, 7), (3,), ())]
    at_once, later = Values(torch.device("cpu"), None), Values(torch.device("cpu"), DeviceClock(gpu, 0))
    gpu.compute.launch(100)
    for values in (at_once, later):
        assert all(map(values.can_read, tensors))
        values.ask(tensors, "note")
    assert not list(later.arrived())
    now[0] = 1.0
    [(note, copied)], [(_, read)] = later.arrived(), at_once.arrived()
    assert note == "note" and list(map(len, copied)) == [32, 3, 1]
    assert [one.tolist() for one in copied] == [one.astype("f4").tolist() for one in read]

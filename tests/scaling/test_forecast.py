"""The forecast against formulas, simulated jobs and bad input. Real jobs are in the benchmark."""

import doctest
import json
import math
import random
from pathlib import Path

import pytest
from click.testing import CliRunner

from scaleguard.cli import app
from scaleguard.errors import ScaleGuardError
from scaleguard.records.facts import Duplicates, Interface, Machine
from scaleguard.scaling import forecast as module
from scaleguard.scaling.compare import compare_runs
from scaleguard.scaling.forecast import forecast_run, forecast_scaling, summary_line
from scaleguard.storage.documents import to_json
from tests.support.simulated import Job

pytestmark = pytest.mark.untimed

PROBE_SAMPLE = Path(__file__).parent.parent / "probe" / "format-1.json"
RESNET = {"samples_per_s": 54, "batch_size": 32, "gradient_size": "102MB"}


def at(ranks, run=None, **options):
    return forecast_scaling(run, [ranks], **(options if run else RESNET | options)).forecasts[0]


def command(*words):
    return CliRunner().invoke(app, ["forecast", *map(str, words)], catch_exceptions=False).stdout


def test_the_byteps_case():
    two = at(2, bandwidth="9.3Gbit")
    assert two.samples_per_s == pytest.approx(106, rel=0.1)
    assert two.range.samples_per_s[0] < 106 < two.range.samples_per_s[1]
    assert doctest.testmod(module).failed == 0


@pytest.mark.parametrize(("n", "k"), [(2, 1), (2, 2), (4, 1), (4, 2), (8, 8), (16, 3)])
def test_each_scheme_moves_gradients_in_its_formulas_time(n, k):
    once_ms = 102e6 * 8 / 1e9 * 1000
    schemes = at(n, bandwidth="1Gbit", servers=k).schemes
    assert {name: scheme.transfer_ms for name, scheme in schemes.items()} == pytest.approx(
        {
            "all-reduce": 2 * (n - 1) / n * once_ms,
            "parameter-server": max(1, n / k) * once_ms,
            "byteps": 2 * n * (n - 1) / (n * n + k * n - 2 * k) * once_ms,
        },
        rel=1e-5,
    )


def test_servers_beyond_the_hosts_gain_nothing_and_none_equal_a_ring():
    assert at(4, bandwidth="1Gbit", servers=9).schemes == at(4, bandwidth="1Gbit", servers=4).schemes
    assert {scheme.transfer_ms for scheme in at(4, bandwidth="1Gbit", servers=0).schemes.values()} == {1224}


def test_backward_hides_all_but_the_last_bucket_on_a_quick_link_and_little_on_a_slow_one():
    options = {"step_ms": 300, "gradient_size": "51MiB", "latency": "0us"}  # buckets of 1, 25 and 25 MiB

    def comm_ms(bandwidth):
        return forecast_scaling(None, 2, bandwidth=bandwidth, **options).forecasts[0].comm_ms

    assert comm_ms("1000MiB/s") == pytest.approx(25)
    assert comm_ms("1MiB/s") == pytest.approx(51_000 - 200 * 50 / 51, rel=1e-5)


def test_latency_grows_with_a_ring_but_not_with_servers():
    size = forecast_scaling(
        None, 9, step_ms=10, gradient_size="4B", bandwidth="1Gbit", latency="1ms"
    ).forecasts[0]
    assert (size.step_ms, size.schemes["byteps"].step_ms) == pytest.approx((26, 12), rel=0.001)


def test_unequal_hosts_reduce_locally_and_then_over_a_ring_of_hosts():
    links = {"bandwidth": "1GB/s", "local_bandwidth": "10GB/s"}
    size = at("4+4+8", **links)
    assert (size.ranks, size.hosts, size.layout) == (16, 3, "2x4+1x8")
    assert size.schemes["all-reduce"].transfer_ms == pytest.approx(102 * 4 / 3 + 10.2 * 14 / 8)
    assert size == at(16, ranks_per_host="4+4+8", **links)
    assert [at(ranks, ranks_per_host=4, **links).layout for ranks in (3, 4, 9)] == ["1x3", "1x4", "2x4+1x1"]


def test_a_line_rate_loses_its_framing():
    forecast = forecast_scaling(None, 2, bandwidth="100Mbit", line_rate=True, **RESNET)
    assert forecast.bandwidth_bits_per_s == pytest.approx(94.1e6, rel=0.001)


def test_says_where_adding_ranks_stops_paying():
    def limit(**options):
        return forecast_scaling(None, 2, **RESNET, **options).stops_paying

    assert limit(bandwidth="100Gbit", latency="1us") is None
    assert limit(bandwidth="94Mbit").ranks == 1
    assert limit(bandwidth="94Mbit", ranks_per_host=6).ranks == 6


@pytest.mark.parametrize("bandwidth", ["94Mbit", "1Gbit"])
def test_each_remedy_just_reaches_the_target(bandwidth):
    base = {"bandwidth": bandwidth, "spread": "2%"}
    run = Job(1, phases_ms={"backward": 300}, gradient_bytes=102_000_000).run()
    remedies = at(8, run, **base).to_reach_target
    for name, value in {"batch_size": remedies.batch_size, "accumulation": remedies.accumulation}.items():
        assert (
            at(8, run, **base, **{name: value}).efficiency
            >= 0.9
            > at(8, run, **base, **{name: value - 1}).efficiency
        )
    faster = at(8, run, spread="2%", bandwidth=f"{remedies.bandwidth_bits_per_s}bit")
    assert faster.efficiency == pytest.approx(0.901, abs=0.001)
    assert at(8, run, **base, gradient_size="51MB").efficiency == pytest.approx(
        remedies.efficiency_with_16_bit, abs=1e-4
    )


def test_no_link_cures_a_wide_spread():
    size = at(64, bandwidth="100Gbit", spread="10%")
    assert size.wait_ms == pytest.approx(2.34 * 59.26, rel=0.01)  # the expected largest of 64 normal draws
    assert size.to_reach_target.bandwidth_bits_per_s is None
    assert size.to_reach_target.accumulation > 1


@pytest.mark.parametrize(("measured", "accumulate"), [(1, 1), (2, 1), (16, 1), (1, 4), (2, 4)])
def test_predicts_the_wait_of_a_simulated_job_of_another_size(measured, accumulate):
    def job(ranks):
        return Job(ranks, steps=800, noise=0.2, comm_ms=0.001, accumulate=accumulate, seed=ranks).run()

    assert at(8, job(measured), bandwidth="1Tbit", latency="0us").step_ms == pytest.approx(
        job(8).step_ms, rel=0.03
    )


def test_work_that_all_ranks_do_at_once_brings_no_wait():
    job = Job(1, steps=200, epoch_steps=20).add("validation", 500, steps=slice(19, None, 20))
    job.add("data", 300, steps=slice(0, None, 20))
    assert at(64, job.run(), bandwidth="1Gbit").wait_ms < 2


@pytest.mark.parametrize("ranks_per_host", [1, 2, 4])
@pytest.mark.parametrize("gradient_bytes", [400, 4_000_000, 400_000_000])
def test_a_run_on_its_own_network_forecasts_itself(ranks_per_host, gradient_bytes):
    job = Job(4, ranks_per_host=ranks_per_host, comm_ms=30, gradient_bytes=gradient_bytes, noise=0.05)
    run = job.add("backward", 20, ranks=[1]).add("callbacks", 40, ranks=[0]).run()
    one, same, more = forecast_run(run, [1, 4, 8]).forecasts
    assert same.step_ms == pytest.approx(run.step_ms, rel=0.001)
    assert same.samples_per_s == pytest.approx(run.samples_per_s, rel=0.001)
    assert one.efficiency == 1 > same.efficiency > more.efficiency
    assert more.hosts == (1 if ranks_per_host == 4 else 8 // ranks_per_host)


def test_the_summary_has_a_line_only_where_the_network_was_measured():
    assert summary_line(Job(2, comm_ms=30).run()).startswith("Forecast: 4 ranks on 4 hosts")
    assert [summary_line(job.run()) for job in (Job(1), Job(2, reduce_every=0), Job(2, steps=3))] == [
        None
    ] * 3


def test_the_summary_promises_no_gain_from_ranks_that_repeat_each_other():
    job = Job(3, comm_ms=30).set(duplicates=Duplicates(groups=((0, 1, 2),), evidence="dataset"))
    line = summary_line(job.run())
    assert "until the data is sharded" in line and "times" not in line


def test_one_process_needs_a_link_or_a_rated_interface():
    with pytest.raises(ScaleGuardError, match="--bandwidth"):
        at(2, Job(1).run())
    machine = Machine(interfaces=(Interface(name="eno1", physical=True, rated_bits_per_s=1e9),))
    forecast = forecast_scaling(Job(1).facts(machine=machine).run(), 2)
    assert forecast.bandwidth_bits_per_s == pytest.approx(941e6, rel=0.001)
    assert any("rating of eno1" in assumption for assumption in forecast.assumptions)


def test_the_command_reads_a_run_or_its_parent(tmp_path):
    folder = Job(1).write(tmp_path)
    result = json.loads(command(folder, "--ranks", "8,2,4", "--bandwidth", "1Gbit", "--json"))
    assert [size["ranks"] for size in result["forecasts"]] == [8, 2, 4]
    for size in result["forecasts"]:
        assert size["samples_per_s"] == pytest.approx(size["ranks"] * 32_000 / size["step_ms"], rel=1e-4)
        assert size["efficiency"] == pytest.approx(result["one_rank_step_ms"] / size["step_ms"], rel=1e-4)
    text = command(tmp_path, "--ranks", "2,4,8", "--bandwidth", "100Mbit")
    for part in ("stops paying after 1", "BytePS", "To reach 90%", "Assumptions", "100 Mbit/s"):
        assert part in text


def test_reads_a_probe_of_format_1():
    forecast = forecast_scaling(None, 4, probe=PROBE_SAMPLE, **RESNET)
    assert forecast.bandwidth_bits_per_s == pytest.approx(94e6, rel=0.1)
    assert any("node2" in assumption for assumption in forecast.assumptions)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"format": 2}, "upgrade"),
        ({"links": []}, "holds no links"),
        ({"links": 3}, "damaged"),
        ({"all_reduce": {"latency_us": 1, "bus_bits_per_s": 0}}, "damaged"),
        ({"all_reduce": {"latency_us": 1e300, "bus_bits_per_s": 1}}, "damaged"),
    ],
)
def test_a_probe_that_cannot_be_used_is_named(tmp_path, change, said):
    path = tmp_path / "links.json"
    path.write_text(json.dumps(json.loads(PROBE_SAMPLE.read_text()) | change))
    with pytest.raises(ScaleGuardError, match=said):
        at(2, probe=path)


def test_a_run_that_cannot_be_used_is_named(tmp_path):
    damaged = Job(1).write(tmp_path / "damaged")
    (damaged / "run.json").write_text("{")
    empty = Job(1, steps=0).write(tmp_path / "empty")
    for run, said in [(tmp_path / "absent", "does not exist"), (damaged, "damaged"), (empty, "no steps")]:
        with pytest.raises(ScaleGuardError, match=said):
            at(2, run, bandwidth="1Gbit")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"bandwidth": None}, "--bandwidth"),
        ({"step_ms": 5}, "not both"),
        ({"samples_per_s": None}, "--step-ms"),
        ({"samples_per_s": math.nan}, "--samples-per-s"),
        ({"batch_size": None}, "--batch-size"),
        ({"gradient_size": None}, "--gradient-size"),
        ({"accumulation": 0}, "--accumulation"),
        ({"servers": -1}, "--servers"),
        ({"target_efficiency": "90"}, "target efficiency"),
        ({"target_efficiency": "100%"}, "target efficiency"),
    ],
)
def test_numbers_that_cannot_be_used_are_named(options, said):
    with pytest.raises(ScaleGuardError, match=said):
        at(2, **{"bandwidth": "1Gbit"} | options)


def test_any_numbers_give_finite_figures_within_their_ranges():
    chance = random.Random(0)
    for _ in range(60):
        forecast = forecast_scaling(
            ranks=[1, chance.randint(2, 9), chance.randint(10, 5000)],
            step_ms=10 ** chance.uniform(-3, 6),
            gradient_size=f"{10 ** chance.uniform(0, 12)}B",
            bandwidth=f"{10 ** chance.uniform(3, 13)}bit",
            batch_size=chance.randint(1, 4096),
            ranks_per_host=chance.choice([1, 8, "4+4+8"]),
            accumulation=chance.choice([1, 16]),
            spread=chance.choice([0, 0.3]),
        )
        for size in json.loads(to_json(forecast))["forecasts"]:
            assert 0 < size["efficiency"] <= 1
            for name, (low, high) in size["range"].items():
                assert low <= size[name] <= high


def computing(ranks, cores="0-1", **changes):
    """A job on one host that spends its 49 ms on a core, and queues for that as a fair scheduler has it."""
    slower = max(ranks / (int(cores[2:]) + 1), 1)
    job = Job(ranks, ranks_per_host=ranks, comm_ms=1).facts(machine={"cores": cores, **changes})
    job.own_ms *= slower
    return job.column("cpu_ms", 49).counters(cpu_s=10 / slower, run_queue_s=10 - 10 / slower)


@pytest.mark.parametrize("measured", [1, 2, 4])
def test_ranks_on_one_host_share_its_cores(measured):
    forecast = forecast_scaling(computing(measured).run(), [1, 2, 4, 8], ranks_per_host=8)
    for size in forecast.forecasts:
        assert size.samples_per_s == pytest.approx(computing(size.ranks).run().samples_per_s, rel=0.1)
    assert forecast.stops_paying.ranks == 2 and "share its 2 cores" in forecast.verdict


def test_other_cores_can_be_given_and_a_quota_counts():
    run = computing(2).run()
    assert at(8, run, cores_per_host=8).efficiency > 0.9
    assert at(8, run, bandwidth="1Tbit", ranks_per_host=2).crowding_ms == 0
    assert at(8, computing(2, "0-63", quota_cores=4.0).run()).efficiency == pytest.approx(0.5, abs=0.03)
    assert "1.0" in summary_line(run) and "share 2 cores" in summary_line(run)


def test_ranks_that_hardly_use_a_core_do_not_crowd_it():
    job = Job(2, ranks_per_host=2).facts(machine={"cores": "0-1"}).column("cpu_ms", 1).counters(cpu_s=0.2)
    assert at(8, job.run()).efficiency > 0.85


def test_a_folder_gives_all_runs_of_its_newest_job(tmp_path):
    def job(ranks, more_ms=0):
        """Each doubling makes forward 8 ms slower, which no single run shows."""
        return Job(ranks, ranks_per_host=ranks, comm_ms=0.01).add("forward", 8 * math.log2(ranks) + more_ms)

    strangers = Job(8, gradient_bytes=400), Job(4, ranks_per_host=4, batch_size=8), Job(4, steps=3)
    for one in (job(1), job(4, -6), *strangers, job(4), job(4, 9), job(2)):
        one.write(tmp_path)
    (Job(2).write(tmp_path, "2024") / "run.json").write_text("{")
    result = json.loads(command(tmp_path, "--ranks", "1,2,4,16", "--json"))
    for size in result["forecasts"]:
        assert size["step_ms"] == pytest.approx(job(size["ranks"]).run().step_ms, rel=0.02)
    low, high = result["forecasts"][2]["range"]["step_ms"]
    assert low <= job(4, -6).run().step_ms < job(4, 8.9).run().step_ms <= high
    assert "4 runs of the 9" in result["assumptions"][0] and "from 5 runs" in result["assumptions"][1]


def test_a_measured_size_has_the_speed_up_of_the_comparison_though_last_batches_differ(tmp_path):
    for ranks, epoch_steps, last_batch in ((1, 15, 20), (2, 8, 10)):
        job = Job(ranks, ranks_per_host=ranks).add("forward", 30 * (ranks - 1))
        job.samples[epoch_steps - 1 :: epoch_steps] = last_batch
        job.write(tmp_path)
    measured = max(compare_runs(tmp_path).runs, key=lambda run: run.world_size)
    assert at(2, tmp_path).speedup == pytest.approx(measured.speedup, abs=0.005)


def test_the_efficiency_of_a_runs_own_size_is_the_reports():
    run = Job(4, comm_ms=10).add("backward", 50, ranks=[1]).run()
    assert at(4, run).efficiency == pytest.approx(run.efficiency, abs=0.005)


def test_a_slow_rank_is_to_be_fixed_and_not_outlasted_by_accumulation(tmp_path):
    job = Job(2, comm_ms=10).add("backward", 5.2, ranks=[1])
    remedies = at(2, job.run()).to_reach_target
    assert (remedies.accumulation, remedies.batch_size) == (None, None)
    assert remedies.efficiency_without_slow_ranks == pytest.approx(
        Job(2, comm_ms=10).run().efficiency, abs=0.01
    )
    assert "fixing the slow ranks" in command(job.write(tmp_path))


def test_remedies_that_the_job_cannot_use_or_uses_already_are_left_out(tmp_path):
    job = Job(2, comm_ms=30).facts(
        batching={"manual_optimization": True}, model={"gradient_bytes": 8_000_000}
    )
    remedies = at(4, job.run()).to_reach_target
    assert remedies.batch_size and (remedies.accumulation, remedies.efficiency_with_16_bit) == (None, None)
    table = command(job.write(tmp_path)).partition("To reach")[2].partition("Assumptions")[0]
    assert "batch per rank" in table and "accumulation" not in table and "16-bit" not in table

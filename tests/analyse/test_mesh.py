"""The mesh from the ranks' facts, and the figures that depend on it."""

import io

import numpy as np
import pytest

from scaleguard.analyse.mesh import Mesh
from scaleguard.errors import ScaleGuardError
from scaleguard.present.console import Console
from scaleguard.present.scalars import scalars_since
from scaleguard.present.terminal import print_report
from scaleguard.present.view import run_view
from scaleguard.records.splitting import Flops
from scaleguard.records.steps import Flag, Purpose
from scaleguard.scaling.differences import differences, settings
from scaleguard.scaling.forecast import summary_line
from scaleguard.scaling.workload import run_workload
from tests.support.simulated import Job

pytestmark = pytest.mark.quick


def laid_out(data=1, pipeline=1, tensor=1, context=1, wrapper=True, **options):
    """Megatron's order: the tensor index changes fastest and the stage slowest."""
    shape = pipeline, data, context, tensor
    ranks, job = np.arange(np.prod(shape)).reshape(shape), Job(int(np.prod(shape)), **options)
    for (stage, replica, block, part), rank in np.ndenumerate(ranks):
        groups = {
            10_000 + int(ranks[stage, replica, block, 0]): "tensor" * (tensor > 1),
            20_000 + int(ranks[stage, replica, 0, part]): "context" * (context > 1),
        }
        upstream = int(ranks[stage - 1, replica, block, part]) if stage else None
        # FSDP shards over the blocks of a sequence too.
        group = (int(ranks[stage, 0, 0, part]), data * context) if wrapper else None
        job.facts(
            [rank],
            groups={label: role for label, role in groups.items() if role},
            splitting={"is_stage": pipeline > 1, "upstream": upstream},
            model={
                "data_group": group,
                "parallelism": "fsdp2" if wrapper else "none",
                "has_dtensors": wrapper,
            },
        )
    return job


@pytest.mark.parametrize("wrapper", [True, False])
@pytest.mark.parametrize(
    "sizes",
    [
        {"data": 4},
        {"data": 1, "tensor": 4},
        {"data": 1, "pipeline": 3},
        {"data": 3, "pipeline": 2, "tensor": 2},
        {"data": 2, "context": 2},
        {"data": 2, "pipeline": 2, "context": 3, "tensor": 2},
    ],
)
def test_samples_count_once_for_each_replica(sizes, wrapper):
    report = laid_out(**sizes, wrapper=wrapper, steps=12).report()
    assert report.mesh.sizes == sizes and len(report.mesh.replicas) == sizes["data"]
    assert report.samples_per_s * report.step_ms / 1000 == pytest.approx(32 * sizes["data"], rel=0.01)
    is_known = wrapper or "tensor" not in sizes
    assert report.parameters == (1_000_000 * sizes.get("pipeline", 1) if is_known else None)


@pytest.mark.parametrize("upstreams", [(None, 0, 0, 0), (3, 0, 1, 2), (None, 0, 1, None), (None, 0, None, 2)])
def test_sends_that_form_no_chains_or_stay_within_one_wrapper_are_no_pipeline(upstreams):
    job = Job(4)
    for rank, upstream in enumerate(upstreams):
        job.facts([rank], splitting={"is_stage": True, "upstream": upstream})
    assert Mesh.of(job.meta).sizes == {"data": 4}


def test_the_mesh_is_a_setting_and_a_forecast_says_that_it_does_not_model_it():
    whole, split = laid_out(data=4), laid_out(data=2, tensor=2)
    [difference] = differences([settings(job.meta) for job in (whole, split)])
    assert (difference.setting, difference.values) == ("mesh", ["data parallel", "data 2 x tensor 2"])
    assert summary_line(split.run()) is None
    with pytest.raises(ScaleGuardError, match=r"does not model this run's layout \(data 2 x tensor 2\)"):
        run_workload(split.run())


@pytest.mark.parametrize(
    ("name", "precision", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", "16-bit", 989),
        ("NVIDIA H100 PCIe", "tf32", 378),
        ("NVIDIA A100-SXM4-80GB", "fp32", 19.5),
        ("NVIDIA L40S", "16-bit", 362),
        ("NVIDIA L4", "16-bit", 121),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "16-bit", None),
        ("NVIDIA A10G", "16-bit", None),
        ("NVIDIA H100 80GB HBM3", "", None),
    ],
)
def test_the_peak_goes_by_the_devices_name_and_the_precision(name, precision, peak):
    job = laid_out(data=2, tensor=2).facts(device={"kind": "cuda", "name": name})
    report = job.counters(flops=Flops(own=1e11, shared=4e11, precision=precision)).report()
    assert report.model_flops_per_s == pytest.approx(12e14 / report.step_ms, rel=1e-4)
    assert report.mfu == (peak and pytest.approx(report.model_flops_per_s / (4e12 * peak), rel=1e-4))
    assert ("mfu" in report.unmeasured) == (peak is None)
    given = job.set(flops_per_step=1e11, peak_flops=1e13).report()
    assert given.mfu == pytest.approx(2e14 / given.step_ms / 4e13, rel=1e-4)


def test_a_slow_host_is_plain_among_a_thousand_ranks():
    job = laid_out(data=32, pipeline=4, tensor=8, ranks_per_host=8, steps=24).add(
        "forward", 40, range(304, 312)
    )
    run, report, shown = job.run(), job.report(), io.StringIO()
    assert (report.findings[0].rule, report.findings[0].ranks) == ("straggler", list(range(304, 312)))
    print_report(Console(shown), run, report)
    [marked] = (line for line in shown.getvalue().splitlines() if "XX" in line)
    assert marked.split() == ["replica", "6", "." * 8 + "X" * 8 + "." * 16]
    [figure] = (one for one in run_view(run, report).figures if one.key == "mesh")
    hot = np.argwhere(np.array(figure.data[0]["z"]) > 70)
    assert hot.tolist() == [[6, column] for column in range(8, 16)]
    assert any("▶ replica 6" in label for label in figure.layout["yaxis"]["ticktext"])


def test_comm_and_wait_are_shown_by_role_even_within_one_group():
    job = Job(2).facts(groups={0: "data"}).collective("tokens", 5, "forward", purpose=Purpose.EXPERTS)
    run, report = job.add("forward", 10, [1]).run(), job.report()
    times = {one.role: (round(one.comm_ms), round(one.wait_ms)) for one in report.roles}
    assert times == {"data": (1, 0), "expert": (5, 5)}
    assert [
        row[0] for table in run_view(run, report).tables if table.key == "roles" for row in table.rows
    ] == [*times]
    assert scalars_since(None, run, report)["wait_by_role_ms/expert"] == pytest.approx(5, abs=0.2)


@pytest.mark.parametrize("slower_ms", [0, 30])
def test_a_background_save_costs_what_it_slows_the_steps(slower_ms):
    steps = [step for step in range(200) if step % 20 >= 12]
    job = Job(2, 200).add("forward", slower_ms, steps=steps)
    job.flags[steps] |= Flag.SAVING
    report = job.report()
    assert [one.rule for one in report.findings] == ["background-save"] * bool(slower_ms)
    if slower_ms:
        assert report.findings[0].cost == pytest.approx(
            1 - Job(2, 200).report().step_ms / report.step_ms, abs=0.02
        )
    else:
        assert any("in the background during 41% of the steps" in note for note in report.notes)


@pytest.mark.parametrize(("microbatches", "healthy"), [(None, None), (64, None), (6, True)])
def test_waiting_of_all_stages_is_healthy_only_as_far_as_filling_and_draining_explain_it(
    microbatches, healthy
):
    job = laid_out(pipeline=2 if microbatches else 1, data=1 if microbatches else 2, reduce_every=0)
    for phase, rank in (("forward", 0), ("backward", 1)):  # Each rank waits once for the other.
        job.add(phase, 10, [rank]).collective(phase, 0.1, phase, purpose=Purpose.STAGES)
    job.counters(microbatches=microbatches or 0).set(ignore=("straggler", "pipeline-bubble"))
    report = job.report()
    assert report.healthy is healthy and ("every pipeline stage waits" in report.verdict) == (not healthy)

"""The figures say what the run says, at any size."""

import itertools

import msgspec
import numpy as np
import pytest

from scaleguard.diagnose.report import make_report
from scaleguard.present.figures import style
from scaleguard.present.view import run_view
from scaleguard.records.phases import PHASES
from tests.support.probes import probe_of
from tests.support.simulated import Job
from tests.support.updates import with_everything

pytestmark = pytest.mark.untimed


def view_of(job, probe=None, **options):
    run = job.run()
    return run_view(run, make_report(run, **options), probe)


def figures_of(job, probe=None, **options):
    return {figure.key: figure for figure in view_of(job, probe, **options).figures}


def marked_rows(figure):
    return [row for row, label in enumerate(figure.layout["yaxis"]["ticktext"]) if "▶" in label]


def outlined(figure):
    widths = {trace["name"]: trace["marker"]["line"]["width"] for trace in figure.data}
    return [(phase, row) for phase, own in widths.items() for row, width in enumerate(own) if width]


def test_bars_add_up_to_the_step_and_outline_the_culprits_phase():
    phases = figures_of(Job(4).add("backward", 40, ranks=[2]))["phases"]
    bars = {trace["name"]: trace["x"] for trace in phases.data}
    assert np.sum(list(bars.values()), axis=0) == pytest.approx([90] * 4, abs=1)
    assert marked_rows(phases) == [2]
    assert outlined(phases) == [("backward", 2)]


def test_a_slow_network_marks_comm_and_no_rank():
    phases = figures_of(Job(2, comm_ms=340))["phases"]
    assert marked_rows(phases) == []
    assert outlined(phases) == [("comm", 0), ("comm", 1)]


def test_a_healthy_run_marks_nothing_and_stays_pale():
    figures = figures_of(Job(4))
    assert not any(f.layout.get("shapes") or f.layout.get("annotations") for f in figures.values())
    assert not outlined(figures["phases"]) and "text" not in figures["progress"].data[0]
    (heat,) = figures["lateness"].data
    assert np.max(heat["z"]) < 0.15 * heat["zmax"]


def test_the_heat_map_tells_a_fixed_straggler_from_a_rotating_one():
    rotating = Job(4)
    for rank in range(4):
        rotating.add("backward", 40, ranks=[rank], steps=slice(rank, None, 4))
    for job, shares in ((Job(4).add("backward", 40, ranks=[1]), [0, 1, 0, 0]), (rotating, [0.25] * 4)):
        (heat,) = figures_of(job)["lateness"].data
        assert (np.array(heat["z"]) > 0.9 * heat["zmax"]).mean(axis=1) == pytest.approx(shares, abs=0.03)


def test_throughput_and_efficiency_follow_the_run():
    progress = figures_of(Job(2, 100).add("backward", 50, ranks=[1], steps=slice(50, None)))["progress"]
    throughput, efficiency = ([trace["y"][0], trace["y"][-1]] for trace in progress.data)
    assert throughput == pytest.approx([1280, 640], rel=0.03)
    assert efficiency == pytest.approx([0.98, 0.49], abs=0.02)
    assert [shape["x0"] for shape in progress.layout["shapes"]] == [51]


@pytest.mark.parametrize(
    ("fault", "began"),
    [
        ({"phase": "backward", "ranks": [1], "steps": slice(80, None)}, 81),
        ({"phase": "data", "steps": slice(120, None)}, 121),
        ({"phase": "backward", "ranks": [1]}, None),
        ({"phase": "data", "ranks": [1], "steps": slice(None, None, 2)}, None),
    ],
)
def test_a_finding_is_marked_where_it_began(fault, began):
    job = Job(4, 200, noise=0.05).add(ms=60, **fault)
    cause = next(finding for finding in job.report().findings if finding.rule != "slowdown")
    assert cause.since_step == (began or 1)


@pytest.fixture(scope="module")
def everything():
    return {figure.key: figure for figure in with_everything().view.figures}


def test_a_fault_that_ended_is_marked_at_both_ends(everything):
    progress = everything["progress"]
    assert [(shape["x0"], shape["x1"]) for shape in progress.layout["shapes"]] == [(51, 200), (120, 160)]
    line = progress.data[0]
    assert [step for step, size in zip(line["x"], line["marker"]["size"], strict=True) if size] == [
        6,
        51,
        120,
        160,
    ]
    assert "<b>input-bound</b><br>steps 120 to 160" in "".join(line["text"])


def test_functions_show_the_culprit_beside_its_peers_in_the_phases_colours(everything):
    culprits, peers = everything["functions"].data
    assert everything["functions"].layout["yaxis"]["ticktext"][0] == "rebuild_mask (forward)"
    assert (culprits["x"], peers["x"]) == ([30, 15, 30], [0, 15, 29])
    bars = {trace["name"]: trace["marker"]["color"][0] for trace in everything["phases"].data}
    assert culprits["marker"]["color"] == [bars["forward"], bars["forward"], bars["backward"]]


def test_connections_mark_those_of_the_slow_host(everything):
    connections = everything["connections"]
    assert connections.data[0]["x"] == [94, 94, 870, 870]
    assert marked_rows(connections) == [0, 1]


def test_memory_follows_the_rank_that_grows(everything):
    lines = {trace["name"]: trace["y"] for trace in everything["memory"].data}
    assert (lines["process"][-1], lines["process, median rank"][-1]) == (4e9, 2e9)
    assert "loader workers" not in lines
    assert "process of rank 2, 2.1 GB to 4 GB" in everything["memory"].caption


def test_the_time_budget_gives_each_parts_share(everything):
    budget = everything["wall-time"]
    assert (
        dict(zip(budget.layout["yaxis"]["ticktext"], budget.data[0]["text"], strict=True))["setup"]
        == "31 s, 52%"
    )


def test_a_thousand_ranks_keep_their_culprit_in_a_few_rows():
    view = view_of(Job(1024, 24, ranks_per_host=8).add("data", 30, ranks=[777]))
    for figure in (one for one in view.figures if one.key in ("phases", "lateness")):
        labels = figure.layout["yaxis"]["ticktext"]
        assert len(labels) <= style.MAX_LEGIBLE_ROWS
        assert ["rank 777 (node97)" in labels[row] for row in marked_rows(figure)] == [True]
    assert max(len(table.rows) for table in view.tables) < 40
    assert len(msgspec.json.encode(view)) < 100_000


def test_a_long_run_has_a_bounded_number_of_points():
    figures = figures_of(Job(2, 3000))
    assert len(figures["progress"].data[0]["x"]) <= 256
    assert figures["lateness"].data[0]["x"][-1] == 3000.5


@pytest.mark.parametrize(
    ("job", "keys"),
    [
        (Job(1), {"phases", "progress"}),
        (Job(2, 3), {"phases"}),
        (Job(2, 0), set()),
        (Job(3).set(absent=(1,)), {"phases", "progress"}),
    ],
)
def test_what_was_not_measured_is_not_drawn(job, keys):
    view = view_of(job)
    assert {figure.key for figure in view.figures} == keys
    assert view.verdict


def test_the_forecast_runs_through_the_measured_point_and_below_the_ideal():
    job = Job(4, comm_ms=40)
    traces = {
        trace["name"]: dict(zip(trace["x"], trace["y"], strict=True))
        for trace in figures_of(job)["scaling"].data
    }
    assert traces["measured"] == {4: pytest.approx(job.report().samples_per_s, rel=1e-3)}
    assert traces["forecast"][4] == pytest.approx(traces["measured"][4], rel=0.1)
    assert traces["forecast"][32] < 0.6 * traces["ideal"][32]


@pytest.mark.parametrize("hosts", [4, 64])
def test_the_link_matrix_shows_the_slow_host(hosts):
    links = figures_of(Job(2), probe_of(hosts, slow=hosts - 2))["links"]
    (row,) = marked_rows(links)
    assert f"node{hosts - 2}" in links.layout["yaxis"]["ticktext"][row]
    shares = np.array(links.data[0]["z"], float)
    assert len(shares) <= style.MAX_LEGIBLE_ROWS
    assert np.nanmin(shares[row]) == pytest.approx(0.99)
    assert np.nanmax(np.delete(np.delete(shares, row, 0), row, 1)) == 0


@pytest.mark.parametrize(("prefix", "shown"), [("node", True), ("another-cluster-", False)])
def test_a_probe_beside_the_run_counts_only_for_its_own_hosts(tmp_path, prefix, shown):
    (tmp_path / "probe.json").write_bytes(msgspec.json.encode(probe_of(4, 2, prefix)))
    assert ("links" in figures_of(Job(2), run_dir=str(tmp_path / "run"))) == shown


# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
VISION = {
    "normal": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


@pytest.mark.parametrize("vision", VISION)
def test_phases_differ_for_colour_blind_readers(vision):
    assert set(style.PHASE_COLOURS) == set(PHASES)
    solid = {phase: colour for phase, colour in style.PHASE_COLOURS.items() if phase != "wait"}
    linear = (np.array([list(bytes.fromhex(colour[1:])) for colour in solid.values()]) / 255) ** 2.2
    to_xyz = np.array([[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]])
    x, y, z = np.cbrt(to_xyz @ np.clip(VISION[vision] @ linear.T, 0, 1))
    lab = dict(zip(solid, np.stack([116 * y, 500 * (x - y), 200 * (y - z)], axis=1), strict=True))
    distances = {(a, b): np.linalg.norm(lab[a] - lab[b]) for a, b in itertools.combinations(lab, 2)}
    assert {pair: round(distance) for pair, distance in distances.items() if distance < 12} == {}

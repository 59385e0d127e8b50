"""What TensorBoard's own reader finds of a simulated run."""

import html
import pickle
import re
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar import layout_pb2

from scaleguard import ScaleGuardError
from scaleguard.integrations.tensorboard import TensorBoardSink
from tests.support.browser import MARKUP
from tests.support.simulated import Job
from tests.support.updates import feed, updates


def straggler(world_size=2, steps=100):
    return Job(world_size, steps).add("backward", 40, ranks=[1])


def read(folder):
    (events,) = {path.parent for path in folder.rglob("events.out.tfevents.*")}
    return EventAccumulator(str(events), {"tensors": 0}).Reload()


def texts(events, tag):
    return [event.tensor_proto.string_val[0] for event in events.Tensors(tag)]


def test_scalars_hold_each_ranks_phases_and_the_jobs_figures(tmp_path):
    report = feed(TensorBoardSink(), straggler(), tmp_path).report
    events = read(tmp_path / "20250101-000000")
    last = {tag.removeprefix("scaleguard."): events.Scalars(tag)[-1] for tag in events.Tags()["scalars"]}
    assert {point.step for point in last.values()} == {100}
    assert last["backward_ms/rank_1"].value == pytest.approx(70, abs=1)
    assert last["wait_ms/rank_0"].value == pytest.approx(40, abs=1)
    assert last["comm_ms/rank_1"].value == pytest.approx(1, abs=0.1)
    assert last["throughput/samples_per_s"].value == pytest.approx(report.samples_per_s, rel=0.02)
    assert last["efficiency/estimated"].value == pytest.approx(report.efficiency, abs=0.02)
    assert last["bandwidth/bits_per_s"].value == pytest.approx(report.bandwidth_bits_per_s, rel=0.02)
    assert not any(tag.startswith("checkpoint") for tag in last)


def test_a_live_run_can_be_read_before_it_ends(tmp_path):
    sink = TensorBoardSink(tmp_path / "logs")
    sink.write(next(updates(straggler(), tmp_path / "runs")))
    events = read(tmp_path / "logs")
    assert [point.step for point in events.Scalars("scaleguard.wait_ms/rank_0")] == [20]
    assert b"rank 1" in texts(events, "scaleguard.findings/straggler")[0]
    assert pickle.loads(pickle.dumps(sink)).log_dir == sink.log_dir
    sink.close()


def test_each_finding_is_logged_once_with_names_as_typed(tmp_path):
    host = f"{MARKUP} __main__ [a](b) `c` \\d"
    feed(TensorBoardSink(), straggler().facts([1], host=host).add("data", 7), tmp_path)
    events = read(tmp_path)
    (markdown,) = texts(events, "scaleguard.findings/straggler")
    assert host in html.unescape(re.sub("<[^>]*>", "", markdown_to_safe_html(markdown)))
    # Too small to be said during the run, but part of its report.
    assert [text[:6] for text in texts(events, "scaleguard.findings/input-bound")] == [b"**info"]
    assert b"Critical: straggler" in texts(events, "scaleguard.verdict")[0]


def test_the_layout_groups_ranks_into_one_chart_for_each_phase(tmp_path):
    feed(TensorBoardSink(), straggler(), tmp_path)
    events = read(tmp_path)
    layout = layout_pb2.Layout.FromString(texts(events, "custom_scalars__config__")[-1])
    charts = {
        chart.title: [tag for tag in events.Tags()["scalars"] if re.match(chart.multiline.tag[0], tag)]
        for category in layout.category
        for chart in category.chart
    }
    assert charts["wait_ms"] == ["scaleguard.wait_ms/rank_0", "scaleguard.wait_ms/rank_1"]
    assert all(charts.values())


def test_series_are_capped_and_keep_the_culprit(tmp_path):
    feed(TensorBoardSink(), Job(256, 32, ranks_per_host=8).add("backward", 40, ranks=[77]), tmp_path)
    tags = read(tmp_path).Tags()["scalars"]
    assert "scaleguard.backward_ms/rank_77" in tags
    assert len(tags) < 60


def test_each_fit_gets_a_run_of_its_own_even_without_a_run_folder(tmp_path):
    sink = pickle.loads(pickle.dumps(TensorBoardSink(tmp_path / "logs")))
    for _ in range(2):
        feed(sink, straggler(steps=40), None)
    runs = list((tmp_path / "logs").iterdir())
    assert [read(run).Scalars("scaleguard.step/step_ms")[-1].step for run in runs] == [40, 40]


def test_a_url_is_not_taken_for_a_local_folder(tmp_path, monkeypatch):
    import fsspec

    monkeypatch.chdir(tmp_path)
    feed(TensorBoardSink("memory://scaleguard-test"), straggler(steps=40), None)
    memory = fsspec.filesystem("memory")
    assert not list(tmp_path.iterdir())
    for path in memory.find("scaleguard-test"):
        memory.get(path, f"{tmp_path}/")
        memory.rm(path)
    assert read(tmp_path).Scalars("scaleguard.step/step_ms")[-1].step == 40


def test_wrong_input_fails_at_construction(monkeypatch):
    with pytest.raises(ScaleGuardError, match="not 3"):
        TensorBoardSink(3)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ScaleGuardError, match="pip install tensorboard"):
        TensorBoardSink()

"""What TensorBoard's own reader finds of a simulated run."""

import html
import io
import pickle
import posixpath
import re
import subprocess
import sys
from dataclasses import replace
from typing import ClassVar

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from scaleguard import Alert, ScaleGuardError
from scaleguard.integrations.tensorboard import TensorBoardSink, records
from scaleguard.integrations.tensorboard.log import RunLog
from tests.support.browser import MARKUP
from tests.support.simulated import Job
from tests.support.updates import MODEL_FILE, feed, hung, updates, with_everything

pytestmark = pytest.mark.untimed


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


def test_a_warning_is_followed_by_its_withdrawal(tmp_path):
    sink, first = TensorBoardSink(tmp_path / "logs"), next(updates(straggler(), tmp_path / "runs"))
    [finding] = first.new_findings
    sink.write(replace(first, alerts=[Alert("opened", finding)]))
    sink.write(replace(first, new_findings=[], alerts=[Alert("withdrawn", finding)]))
    sink.close()
    opened, withdrawn = texts(read(tmp_path / "logs"), "scaleguard.findings/straggler")
    assert opened.startswith(b"**critical") and withdrawn.startswith(b"**Withdrawn: straggler on rank 1")


def test_a_finding_is_logged_with_names_as_typed(tmp_path):
    host = f"{MARKUP} __main__ [a](b) `c` \\d"
    feed(TensorBoardSink(), straggler().facts([1], host=host).add("data", 7), tmp_path)
    events = read(tmp_path)
    markdown = texts(events, "scaleguard.findings/straggler")[-1]
    assert host in html.unescape(re.sub("<[^>]*>", "", markdown_to_safe_html(markdown)))
    # Too small to be said during the run, but part of its report.
    assert [text[:6] for text in texts(events, "scaleguard.findings/input-bound")] == [b"**info"]
    assert b"Critical: straggler" in texts(events, "scaleguard.current_verdict")[-1]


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


def test_the_text_view_leads_with_the_current_verdict_and_shows_code_as_code(tmp_path):
    first, *_, last = updates(Job(4, 220), None, every=110)
    log = RunLog(str(tmp_path), first)
    for now, update in enumerate([first, first, with_everything(), last]):
        log.write(replace(update, final=update is last), now)
    log.close()
    events = read(tmp_path)
    tags = [
        tag
        for tag in events.Tags()["tensors"]
        if events.SummaryMetadata(tag).plugin_data.plugin_name == "text"
    ]
    healthy, sick, final = map(markdown_to_safe_html, texts(events, min(tags)))
    assert healthy.startswith("<p><strong>Healthy") and "So far" in healthy and "At the end" in final
    assert sick.startswith("<p><strong>Critical: straggler on rank 1")
    assert f"<code>{MODEL_FILE}:31</code> in rebuild_mask" in sick
    link = markdown_to_safe_html(texts(events, "scaleguard.findings/slow-link")[0])
    assert "<code>scaleguard probe</code>" in link and "`" not in link


def test_the_text_view_follows_a_finding_that_grows_is_joined_by_another_and_ends(tmp_path):
    def state(job):
        return replace(next(updates(job, None, every=job.steps)), final=False, new_findings=[])

    mild = state(Job(2).add("backward", 10, ranks=[1]))
    log = RunLog(str(tmp_path), mild)
    log.write(replace(mild, new_findings=mild.report.findings), 0)
    for now, update in enumerate([state(straggler()), state(straggler().add("data", 60)), state(Job(2))], 1):
        log.write(update, 16 * now)
        verdict, own = (
            texts(read(tmp_path), f"scaleguard.{tag}")[-1].decode()
            for tag in ("current_verdict", "findings/straggler")
        )
        assert update.report.verdict in verdict
        for finding in update.report.findings:
            assert finding.message in verdict and (finding.message in own) == (finding.rule == "straggler")
    log.close()
    assert own == "**This is no longer found.**"


def test_the_text_view_has_a_hangs_time_so_far(tmp_path):
    first = replace(next(updates(hung(), None, every=60)), final=False)
    log = RunLog(str(tmp_path), first)
    log.write(first, 3600)
    for waited_s in (30, 60, 90):
        update = next(updates(hung(lasted_s=60 + waited_s), None, every=60))
        log.write(replace(update, final=False, new_findings=[]), 3600 + waited_s)
        assert (
            f"No progress for {60 + waited_s} s".encode()
            in texts(read(tmp_path), "scaleguard.findings/hang")[-1]
        )
    log.close()


class ObjectStore(MemoryFileSystem):
    """Stands in for GCS, where appending replaces an object. It counts what it is sent, and can fail."""

    protocol = "gs"
    store: ClassVar[dict] = {}
    pseudo_dirs: ClassVar[list] = [""]
    sent: ClassVar[list] = []
    down = False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs://"))

    def _open(self, path, mode="rb", **options):
        if mode != "rb":
            if ObjectStore.down:
                raise ConnectionError("the store is down")
            self.sent.append(path)
        return super()._open(path, mode.replace("a", "w"), **options)


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", ObjectStore)
    monkeypatch.setattr(ObjectStore, "down", False)
    yield ObjectStore
    ObjectStore.store.clear()
    ObjectStore.sent.clear()


def test_an_object_store_keeps_every_event_through_an_outage_and_gets_each_once(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    every = list(updates(straggler(steps=200), None, every=10))
    log = RunLog("gs://bucket/logs", every[0])
    for index, update in enumerate(every):
        store.down = 5 <= index < 12
        log.write(update, 60.0 * index)
    log.close()
    assert not list(tmp_path.iterdir())
    assert len(store.sent) == len(set(store.sent)) <= len(every) - 7
    (folder,) = {posixpath.dirname(path) for path in store.sent}
    events = EventAccumulator(f"gs:/{folder}").Reload()
    assert [point.step for point in events.Scalars("scaleguard.step/step_ms")] == list(range(10, 201, 10))


def test_a_store_that_never_takes_a_file_is_reported_early(store):
    store.down = True
    first = next(updates(straggler(), None))
    log = RunLog("gs://bucket/logs", first)
    with pytest.raises(ConnectionError):
        for now in range(0, 60, 2):
            log.write(first, now)


def test_wrong_input_fails_at_construction(monkeypatch):
    with pytest.raises(ScaleGuardError, match="not 3"):
        TensorBoardSink(3)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ScaleGuardError, match="pip install tensorboard"):
        TensorBoardSink()


def test_records_are_those_of_tensorboards_writer_as_it_is_usually_imported():
    ours, theirs = io.BytesIO(), io.BytesIO()
    for content in (b"", bytes(range(256))):
        records.RecordWriter(ours).write(content)
        RecordWriter(theirs).write(content)
    assert ours.getvalue() == theirs.getvalue()


def test_writing_to_a_local_folder_loads_no_more_of_tensorboard_than_it_needs():
    program = "import sys, scaleguard.integrations.tensorboard.log; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60).split())
    assert "tensorboard.compat.proto.event_pb2" in loaded
    assert not {"tensorboard.summary", "tensorboard.compat.tensorflow_stub", "fsspec", "absl"} & loaded

"""A fault of our own ends the measuring early, and the rest of the run goes unseen."""

import itertools
import time

import pytest

import scaleguard
from scaleguard.live.coordinator import Coordinator
from scaleguard.measure.batches.sample_count import SampleCounter
from tests.support.tiny import LOOPS, Net, fit, ones, slow_until


class Slow(Net):
    def forward(self, x):
        time.sleep(0.01)
        return super().forward(x)


def bug(*_):
    raise RuntimeError("a bug")


@pytest.mark.serial
@pytest.mark.parametrize("kind", LOOPS)
def test_a_run_that_was_measured_in_part_is_not_healthy(kind, tmp_path, monkeypatch, caplog):
    steps = itertools.count(1)

    def after_step(_):
        if next(steps) == 40:
            monkeypatch.setattr(SampleCounter, "count", bug)

    _, guard = fit(kind, ones(80), tmp_path, net=Slow(), after_step=after_step)
    assert next(steps) == 81 and caplog.text.count("stopped measuring: RuntimeError: a bug") == 1
    for report in (guard.report, scaleguard.read_report(tmp_path)):
        assert report.healthy is None
        assert report.verdict == "Not known to be healthy: measuring stopped on rank 0 at step 40."
        assert report.wall_time_s["unmeasured"] >= 0.4 and "end" not in report.wall_time_s


def test_a_stale_report_is_not_printed_as_the_summary(tmp_path, monkeypatch, caplog, capsys):
    tick = Coordinator.tick

    def tick_until_reported(self, *arguments):
        (bug if self.publisher.report else tick)(self, *arguments)

    monkeypatch.setattr(Coordinator, "tick", tick_until_reported)
    _, guard = fit(
        "plain",
        ones(80),
        tmp_path,
        after_step=lambda _: slow_until(lambda: "stopped measuring" in caplog.text),
        summary=True,
    )
    assert guard.report and "stopped measuring" in caplog.text
    assert "Run folder:" not in capsys.readouterr().err

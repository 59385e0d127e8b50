"""A tracker or a folder that fails for a while loses nothing that comes afterwards."""

import shutil
import time

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from scaleguard import Finding, Rule, Sink, read_report
from tests.launchers.launching import in_process, runs_under
from tests.support.tiny import fit, ones, slow_until


class Always(Rule):
    name, immediate = "always", True

    def check(self, run):
        yield Finding(rule=self.name, severity="warning", message="It is so.", fix="None.")


class Unsteady(Sink):
    """It refuses its first three updates, and the last one once."""

    def __init__(self):
        self.tries, self.taken = [], []

    def write(self, update):
        self.tries.append(update.final)
        if len(self.tries) <= 3 or (update.final and self.tries.count(True) == 1):
            raise ConnectionError("the server is away")
        self.taken.append((update.final, [finding.rule for finding in update.new_findings]))


def with_an_unsteady_sink(folder):
    sink = Unsteady()
    fit(
        "plain",
        ones(60),
        folder,
        after_step=lambda _: slow_until(lambda: sink.taken),
        sinks=[sink],
        rules=[Always()],
    )
    return sink.taken


def test_a_sink_that_raises_is_tried_again_and_misses_no_finding(tmp_path):
    taken, output = in_process(with_an_unsteady_sink, tmp_path, tmp_path)
    assert (taken[0][0], taken[-1][0]) == (False, True)
    assert sum(rules.count("always") for _, rules in taken) == 1 and output.count("the server is away") == 1


def deleting_the_output(folder):
    deleted = []

    def after_step(_):
        time.sleep(0.01)
        slow_until(lambda: deleted)
        if not deleted and list(folder.glob("*/steps-*")) and list(folder.rglob("events.*")):
            deleted.append(folder.rename(folder.with_name("deleted")))
            shutil.rmtree(deleted[0], ignore_errors=True)

    fit("plain", ones(100), folder, after_step=after_step, sinks=["tensorboard"])


def test_a_deleted_output_folder_is_made_again(tmp_path):
    in_process(deleting_the_output, tmp_path, tmp_path / "runs")
    [run] = runs_under(tmp_path / "runs")
    report = read_report(run)
    assert 50 < report.steps < 100 and "of the first 100 steps" in " ".join(report.notes)
    assert "end" not in report.wall_time_s
    assert (
        EventAccumulator(str(run / "tensorboard")).Reload().Scalars("scaleguard.step/step_ms")[-1].step == 100
    )

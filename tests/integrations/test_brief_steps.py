"""Real jobs whose steps are so short that most of them are brief."""

import time

import numpy as np
import pytest
import torch

import scaleguard
from scaleguard.records.phases import CHECKPOINT, FORWARD, TO_DEVICE
from scaleguard.records.steps import Flag, has
from scaleguard.storage.reader import RunFolder
from tests.support import tiny
from tests.support.brief import make_steps_brief
from tests.support.ranks import Ranks

STEPS, LATE_STEP, STALL_MS = 2000, 1500, 40
QUIET = {"sinks": [], "summary": False}


def stored(folder):
    """The run's metadata, and its rows as [step, rank]."""
    run = RunFolder(folder)
    return run.meta, np.concatenate([block.rows for block in run.blocks()])


class Stalling(tiny.Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls == LATE_STEP + 1:
            time.sleep(STALL_MS / 1000)
        return super().forward(x)


@pytest.mark.parametrize("kind", tiny.LOOPS)
def test_every_step_keeps_its_phases_and_counts(kind, tmp_path):
    def save_once(net):
        if net.calls == LATE_STEP + 101:
            torch.save(net.state_dict(), tmp_path / "weights.pt")

    _, guard = tiny.fit(kind, tiny.ones(STEPS), tmp_path / "runs", net=Stalling(), after_step=save_once)
    meta, rows = stored(tmp_path / "runs")
    rows, report = rows[:, 0], guard.report
    assert report.measured_in_full == pytest.approx(1 - has(rows[5:], Flag.BRIEF).mean(), abs=1e-4)
    assert report.measured_in_full < 0.9 and any("of the batches were read" in note for note in report.notes)
    assert len(rows) == meta.progress.counted == rows["trainer_step"][-1] == STEPS
    assert (np.diff(rows["trainer_step"].astype(int)) >= 0).all() and has(rows, Flag.UPDATED).all()
    assert (rows["samples"] == 4).all() and (rows["input_size"] == 32).all()
    assert rows["phases"][LATE_STEP, FORWARD] >= STALL_MS
    assert np.flatnonzero(rows["phases"][:, CHECKPOINT]).tolist() == [LATE_STEP + 100]
    assert meta.progress.last_save == LATE_STEP + 101


@pytest.mark.parametrize("kind", tiny.LOOPS)
def test_epochs_begin_within_streaks(kind, tmp_path, monkeypatch):
    make_steps_brief(monkeypatch.setattr)
    tiny.fit(kind, tiny.ones(20), tmp_path, epochs=3)
    meta, rows = stored(tmp_path)
    assert len(rows) == meta.progress.counted == 60 and has(rows[10:], Flag.BRIEF).all()
    assert np.flatnonzero(has(rows, Flag.EPOCH_START)).tolist() == [0, 20, 40]


def test_a_fetch_handler_that_is_added_during_a_streak_is_timed_by_name(tmp_path, monkeypatch):
    from ignite.engine import Events, create_supervised_trainer

    from scaleguard.integrations.ignite import ScaleGuardHandler

    def pause():
        time.sleep(STALL_MS / 1000)

    def add_pauses():
        for event in (Events.GET_BATCH_STARTED, Events.GET_BATCH_COMPLETED, Events.ITERATION_STARTED):
            engine.add_event_handler(event, pause)

    make_steps_brief(monkeypatch.setattr)
    net = tiny.Net()
    engine = create_supervised_trainer(net, torch.optim.SGD(net.parameters(), 0.0), torch.nn.MSELoss())
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=19), add_pauses)
    ScaleGuardHandler(output_dir=tmp_path, **QUIET).attach(engine)
    engine.run([(torch.ones(4, 8), torch.ones(4, 1))] * 20)
    meta, rows = stored(tmp_path)
    assert meta.labels[rows["span_labels"][-1, 0, 0]] == "pause" and rows["span_ms"][-1, 0, 0] >= 3 * STALL_MS


def test_work_before_the_model_is_called_stays_out_of_forward(tmp_path):
    tiny.fit("plain", tiny.ones(1200), tmp_path, inputs=lambda batch: time.sleep(0.001) or batch)
    rows = stored(tmp_path)[1][:, 0]
    brief = rows[has(rows, Flag.BRIEF)]
    assert len(brief) > 100 and (brief["phases"][:, TO_DEVICE] >= 1).all()


def test_several_updates_on_one_batch_are_all_counted(tmp_path):
    net = tiny.Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.0)
    with scaleguard.watch(net, output_dir=tmp_path, **QUIET) as guard:
        for batch in guard.steps(tiny.ones(STEPS)):
            for _ in range(2):
                net(batch).sum().backward()
                optimizer.step()
    assert stored(tmp_path)[0].progress.counted == 2 * STEPS


def test_tokens_and_samples_of_varying_batches_are_estimated_from_those_that_were_read(tmp_path):
    sizes = np.random.default_rng(0).integers(4, 13, 3 * STEPS)
    batches = tiny.Batches([{"input_ids": torch.ones(size, 8, dtype=torch.long)} for size in sizes])
    tiny.fit("plain", batches, tmp_path, inputs=lambda batch: batch["input_ids"].float())
    rows = stored(tmp_path)[1][:, 0]
    read = ~has(rows, Flag.BRIEF)
    assert (rows["samples"][read] == sizes[read]).all() and not read.all()
    for step in np.flatnonzero(~read)[::500]:
        assert rows["samples"][step] == pytest.approx(sizes[:step][read[:step]][-32:].mean())
    assert rows["tokens"] == pytest.approx(8 * rows["samples"])


def drifting_apart(rank, folder):
    net = torch.nn.parallel.DistributedDataParallel(tiny.Net())
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with scaleguard.watch(net, output_dir=folder, **QUIET) as guard:
        for step, batch in enumerate(guard.steps(torch.rand(STEPS + 600, 4, 8) + rank)):
            optimizer.zero_grad()
            net(batch).mean().backward()
            optimizer.step()
            if step == STEPS and rank:
                net.module.layer.weight.data += 1
    return guard.report


def test_replicas_are_compared_at_the_same_update_while_their_steps_are_brief(tmp_path):
    with Ranks(drifting_apart, 2, tmp_path) as ranks:
        report = ranks.results()[0]
    rows = stored(tmp_path)[1]
    brief = has(rows, Flag.BRIEF)
    assert brief[STEPS:].any(axis=0).all() and has(rows, Flag.ESTIMATED)[brief].all()
    [finding] = [one for one in report.findings if one.rule == "diverged-weights"]
    assert STEPS - 128 <= finding.since_step <= STEPS + 130

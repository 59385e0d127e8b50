"""Ignite's own traps, in one process."""

import functools
import logging
import time
from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from torch import nn

from scaleguard import ScaleGuardError
from scaleguard.integrations.ignite import ScaleGuardHandler

BATCHES = [(torch.randn(4, 3), torch.randn(4, 1)) for _ in range(8)]


class Slow(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)

    def forward(self, x):
        time.sleep(0.005)
        return super().forward(x)


@pytest.fixture
def guard(tmp_path):
    return ScaleGuardHandler(output_dir=tmp_path, sinks=[], warmup_steps=2, summary=False)


def supervised(model=None):
    model = model or Slow()
    return create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.01), nn.MSELoss())


def step_with(model, engine, batch):
    model(batch[0]).sum().backward()


class Holder:
    def __init__(self):
        self.parts = SimpleNamespace(models={"main": Slow()})

    def step(self, engine, batch):
        step_with(self.parts.models["main"], engine, batch)


GLOBAL = nn.ModuleDict({"encoder": Slow()})


@pytest.mark.parametrize(
    "make",
    [
        supervised,
        lambda: Engine(functools.partial(step_with, Slow())),
        lambda: Engine(Holder().step),
        lambda: Engine(lambda engine, batch: step_with(GLOBAL["encoder"], engine, batch)),
    ],
)
def test_the_model_is_found(make, guard, caplog):
    engine = make()
    guard.attach(engine)
    engine.run(BATCHES)
    assert guard.report.ranks[0].phases_ms["forward"] >= 4 and guard.report.gradient_bytes == 16
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_model_that_the_step_does_not_refer_to_is_found_when_it_is_called(guard):
    hidden = iter([Slow()] * len(BATCHES))
    engine = Engine(lambda engine, batch: step_with(next(hidden), engine, batch))
    guard.attach(engine)
    engine.run(BATCHES)
    assert guard.report.ranks[0].phases_ms["forward"] >= 5 and guard.report.gradient_bytes == 16


def test_it_says_so_where_no_model_is_called(guard, caplog):
    model = Slow()
    engine = Engine(lambda engine, batch: step_with(model.forward, engine, batch))
    guard.attach(engine)
    engine.run(BATCHES)
    phases = guard.report.ranks[0].phases_ms
    assert caplog.text.count("model=model") == 1 and phases["forward"] is None and phases["other"] >= 5


def test_validation_and_saving_are_told_from_other_handlers(guard, tmp_path):
    model = Slow()
    trainer, evaluator = supervised(model), create_supervised_evaluator(model)

    @torch.no_grad()
    def by_hand():
        model.eval()(BATCHES[0][0])

    for handler in (
        lambda: evaluator.run(BATCHES[:1]),
        by_hand,
        lambda: torch.save(model, tmp_path / "model"),
    ):
        trainer.add_event_handler(Events.ITERATION_COMPLETED, handler)
    guard.attach(trainer).attach(evaluator)
    trainer.run(BATCHES)
    phases = guard.report.ranks[0].phases_ms
    assert (
        guard.report.steps == 8
        and phases["validation"] >= 10 > phases["callbacks"]
        and phases["checkpoint"] > 0
    )


@pytest.mark.parametrize(
    ("action", "steps"),
    [
        (lambda engine, guard: engine.terminate(), 5),
        (lambda engine, guard: setattr(engine, "should_terminate", "skip_completed"), 5),
        (lambda engine, guard: engine.terminate_epoch(), 13),
        (lambda engine, guard: guard.detach(engine), 5),
    ],
)
def test_every_way_out_gives_a_report_and_restores_the_engine(action, steps, guard):
    engine, fire = supervised(), Engine._fire_event
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=5), lambda: action(engine, guard))
    guard.attach(engine)
    engine.run(BATCHES, max_epochs=2)
    assert guard.report.steps == steps and Engine._fire_event is fire
    assert {type(handlers) for handlers in engine._event_handlers.values()} == {list}
    assert Events.EXCEPTION_RAISED not in engine._event_handlers


def test_a_run_resumed_after_an_interrupt_is_measured_too(guard):
    engine = supervised()
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=3), engine.interrupt)
    guard.attach(engine)
    counts = [engine.run(BATCHES) and guard.report.steps for _ in range(2)]
    assert counts == [3, 5]


def test_a_users_exception_handler_still_decides(guard):
    engine, seen = supervised(), []
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: 1 / 0)
    engine.add_event_handler(Events.EXCEPTION_RAISED, lambda _, error: seen.append(type(error)))
    guard.attach(engine)
    engine.run(BATCHES, max_epochs=2)
    assert seen == [ZeroDivisionError] and guard.report.steps == engine.state.iteration


def test_without_data_and_with_the_batch_size_given(tmp_path):
    engine = Engine(lambda *_: time.sleep(0.002))
    guard = ScaleGuardHandler(output_dir=tmp_path, sinks=[], batch_size=100).attach(engine).attach(engine)
    engine.run(epoch_length=10)
    assert guard.report.steps == 10
    assert guard.report.samples_per_s == pytest.approx(100_000 / guard.report.step_ms, rel=0.01)


def test_after_detach_nothing_is_measured(guard, tmp_path):
    engine = supervised()
    guard.attach(engine).detach(engine)
    engine.run(BATCHES)
    assert guard.report is None and not any(tmp_path.iterdir()) and not any(engine._event_handlers.values())


@pytest.mark.parametrize("wrong", [{"engine": "trainer"}, {"model": "net"}, {"optimizer": "sgd"}])
def test_a_wrong_argument_is_quoted(wrong, guard):
    with pytest.raises(ScaleGuardError, match=repr(*wrong.values())):
        guard.attach(**{"engine": supervised()} | wrong)

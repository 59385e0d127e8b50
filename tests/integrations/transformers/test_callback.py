"""The callback for Hugging Face's Trainer, in one process. Two ranks are in `automatic/test_six_kinds.py`."""

import time

import pytest
import torch

from scaleguard import Sink
from tests.launchers.launching import runs_under
from tests.launchers.unchanged import BACKWARD_MS, BATCH, FORWARD_MS, Network, rows
from tests.support.brief import make_steps_brief
from tests.support.tiny import slow_until


class Steps(Sink):
    def __init__(self):
        self.seen = []

    def write(self, update):
        self.seen.append(update.trainer_step)


def make_trainer(folder, options, callbacks=(), **arguments):
    from transformers import Trainer, TrainingArguments

    from scaleguard.integrations.transformers import ScaleGuardCallback

    guard = ScaleGuardCallback(output_dir=folder / "runs", summary=False, **options)
    defaults = {
        "per_device_train_batch_size": BATCH,
        "disable_tqdm": True,
        "save_strategy": "no",
        "report_to": "none",
    }
    settings = TrainingArguments(str(folder / "trainer"), use_cpu=True, **defaults | arguments)
    data = {"train_dataset": rows(12), "eval_dataset": rows(2)}
    return Trainer(Network(False), settings, callbacks=[guard, *callbacks], **data), guard


def slowed_until(arrived):
    from transformers import TrainerCallback

    class Slowed(TrainerCallback):
        def on_step_end(self, *_, **__):
            slow_until(arrived)

    return Slowed()


def test_accumulation_evaluation_saving_and_resuming(tmp_path):
    from transformers import TrainerCallback

    class Slow(TrainerCallback):
        def on_step_end(self, *_, **__):
            time.sleep(0.06)

    arguments = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 4}
    arguments |= {"save_strategy": "steps", "save_steps": 4}
    trainer, guard = make_trainer(
        tmp_path, {"sinks": [first := Steps()]}, [Slow()], max_steps=12, **arguments
    )
    trainer.train()
    report, phases = guard.report, guard.report.ranks[0].phases_ms
    assert (report.steps, report.work.accumulation, report.work.batch_size, first.seen[-1]) == (
        24,
        2,
        BATCH,
        12,
    )
    assert min(phases[name] for name in ("data", "to_device", "optimizer", "validation", "checkpoint")) > 0
    assert 15 <= phases["forward"] < 30 and phases["other"] < 10
    [finding] = [finding for finding in report.findings if finding.phase == "callbacks"]
    assert finding.rule == "slow-callback" and "Slow.on_step_end" in finding.message

    trainer, guard = make_trainer(tmp_path, {"sinks": [resumed := Steps()]}, max_steps=16, **arguments)
    trainer.train(resume_from_checkpoint=str(tmp_path / "trainer/checkpoint-8"))
    assert guard.report.steps == 16 and resumed.seen[-1] == 16 and min(filter(None, resumed.seen)) >= 8


def test_brief_steps_keep_their_phases_and_the_trainers_count(tmp_path, monkeypatch):
    make_steps_brief(monkeypatch.setattr)
    options = {"sinks": [steps := Steps()]}
    trainer, guard = make_trainer(tmp_path, options, max_steps=30, eval_strategy="steps", eval_steps=20)
    trainer.train()
    report, phases = guard.report, guard.report.ranks[0].phases_ms
    assert (report.steps, report.work.batch_size, steps.seen[-1]) == (30, BATCH, 30)
    assert report.measured_in_full < 0.5
    assert phases["forward"] >= FORWARD_MS and phases["backward"] >= BACKWARD_MS and phases["validation"] > 0


def test_an_exception_ends_the_run_and_leaves_no_wrapper(tmp_path):
    from transformers import Trainer

    def fail(optimizer, *_):
        if trainer.state.global_step == 7:
            raise OverflowError

    trainer, guard = make_trainer(tmp_path, {"sinks": []}, max_steps=10)
    before = dict(vars(Trainer)), torch.autograd.backward
    trainer.create_optimizer().register_step_pre_hook(fail)
    with pytest.raises(OverflowError):
        trainer.train()
    assert (dict(vars(Trainer)), torch.autograd.backward) == before
    assert guard.report.healthy is not True and guard.report.steps == 7 and len(runs_under(tmp_path)) == 1


def test_another_trackers_callback_gets_the_scalars_and_the_trainers_own_log_does_not(tmp_path):
    from transformers.integrations import AzureMLCallback

    class Tracker(AzureMLCallback):
        """Stands for a service that cannot be reached from a test."""

        def __init__(self):
            self.azureml_run, self.logged = self, []

        def on_init_end(self, *_, **__):
            pass

        def log(self, name, value, description):
            self.logged.append((name, trainer.state.global_step))

        def scalar_steps(self):
            return [step for name, step in self.logged if name == "scaleguard/step/step_ms"]

    callbacks = [tracker := Tracker(), slowed_until(tracker.scalar_steps)]
    trainer, _ = make_trainer(tmp_path, {"sinks": ["loggers"]}, callbacks, max_steps=24, logging_steps=4)
    trainer.train()
    steps = tracker.scalar_steps()
    assert len(steps) > 1 and {step % 4 for step in steps} == {0} and steps[-1] == 24
    assert "scaleguard" not in str(trainer.state.log_history)


def test_what_a_subclass_does_while_it_prepares_its_inputs_is_no_transfer(tmp_path):
    trainer, guard = make_trainer(tmp_path, {"sinks": []}, max_steps=10)

    class Generates(type(trainer)):
        def _prepare_inputs(self, inputs):
            time.sleep(0.04)
            return super()._prepare_inputs(inputs)

    trainer.__class__ = Generates
    trainer.train()
    phases = guard.report.ranks[0].phases_ms
    assert 0 < phases["to_device"] < 20 < 40 <= phases["forward"]

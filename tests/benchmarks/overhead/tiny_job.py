"""An endless job with the shortest steps that a trainer can take: tiny_job.py TRAINER TOOL TENSORS LOG"""

import contextlib
import logging
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[3]))  # TraceML's launcher runs this as a script
from tests.benchmarks.overhead.turns import MAX_STEPS, StepLog


class Network(nn.Module):
    """Of its tensors, each step uses two, so that a cost per tensor would not drown in torch's own."""

    def __init__(self, tensors):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(tensors // 2))

    def forward(self, x):
        return self.layers[0](x)


class Batches(torch.utils.data.Dataset):
    batch = torch.randn(8, 4), torch.randn(8, 4)

    def __len__(self):
        return MAX_STEPS

    def __getitem__(self, _):
        return self.batch


def with_ignite(tool, model, optimizer, loader, log):
    from ignite.engine import Events, create_supervised_trainer
    from ignite.handlers import BasicTimeProfiler

    from scaleguard.integrations.ignite import ScaleGuardHandler

    model.train = lambda: model  # the step would walk every module
    engine = create_supervised_trainer(model, optimizer, nn.functional.mse_loss)
    engine.add_event_handler(Events.ITERATION_COMPLETED, log.note)
    if tool != "none":
        {"scaleguard": ScaleGuardHandler, "profiler": BasicTimeProfiler}[tool]().attach(engine)
    engine.run(loader)


def with_lightning(tool, model, optimizer, loader, log):
    import lightning.pytorch as pl

    from scaleguard.integrations.lightning import ScaleGuardCallback

    class Module(pl.LightningModule):
        def training_step(self, batch, _):
            log.note()
            return nn.functional.mse_loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    # TraceML's launcher adds its own callback.
    callbacks = {"scaleguard": [ScaleGuardCallback], "empty": [pl.Callback]}.get(tool, [])
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=[make() for make in callbacks], **quiet)

    def check_tool(*_):
        assert any("TraceML" in type(each).__name__ for each in trainer.callbacks) == (tool == "traceml")

    module.on_train_start = check_tool
    trainer.fit(module, loader)


def plain(tool, model, optimizer, loader, log):
    """ScaleGuard is switched on from outside, and has to find the steps by itself."""
    step = contextlib.nullcontext
    if tool == "traceml":
        import traceml_ai

        traceml_ai.init(mode="auto")
        step = traceml_ai.trace_step
    for x, y in loader:
        with step(model):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        log.note()


def with_transformers(tool, model, optimizer, loader, log):
    import transformers

    from scaleguard.integrations.transformers import ScaleGuardCallback

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, *_, **__):
            log.note()
            return nn.functional.mse_loss(model(inputs["x"]), inputs["y"])

    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        "trainer",
        use_cpu=True,
        per_device_train_batch_size=1,
        max_grad_norm=0,
        remove_unused_columns=False,
        **quiet,
    )
    Trainer(
        model,
        arguments,
        train_dataset=loader.dataset,
        data_collator=lambda rows: dict(zip("xy", rows[0], strict=True)),
        optimizers=(optimizer, None),
        callbacks=[ScaleGuardCallback()] if tool == "scaleguard" else [],
    ).train()


if __name__ == "__main__":
    trainer, tool, tensors, log = sys.argv[1:]
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    model = Network(int(tensors))
    optimizer = torch.optim.SGD(model.layers[0].parameters(), 0.0)
    loader = torch.utils.data.DataLoader(Batches(), None)
    {"ignite": with_ignite, "lightning": with_lightning, "plain": plain, "transformers": with_transformers}[
        trainer
    ](tool, model, optimizer, loader, StepLog(log))

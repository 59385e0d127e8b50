"""The smallest training in one process, written once for Lightning, Ignite and a plain loop."""

import contextlib
import time
import warnings

import torch

LOOPS = ("lightning", "ignite", "plain")
QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def forward(self, x):
        return self.layer(x)


def fit(
    kind, data, output_dir=None, *, net=None, inputs=lambda batch: batch, after_step=None, epochs=1, **options
):
    """Train `net`, and return it and the guard. Without `output_dir`, ScaleGuard is left out.

    `inputs` takes a batch to the model's input, and `after_step` gets the model as a callback would.
    """
    net = net or Net()
    options = output_dir and {"output_dir": output_dir, "sinks": [], "summary": False, **options}
    optimizer, after_step = torch.optim.SGD(net.parameters(), 0.01), after_step or (lambda net: None)

    def loss_of(batch):
        return net(inputs(batch)).square().mean()

    def step(_, batch):
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()

    if kind == "plain":
        import scaleguard

        with scaleguard.watch(net, **options) if options else contextlib.nullcontext() as guard:
            for _ in range(epochs):
                for batch in guard.steps(data) if guard else data:
                    step(None, batch)
                    after_step(net)
        return net, guard
    if kind == "ignite":
        from ignite.engine import Engine, Events

        from scaleguard.integrations.ignite import ScaleGuardHandler

        engine = Engine(step)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: after_step(net))
        guard = options and ScaleGuardHandler(**options).attach(engine)
        engine.run(data, max_epochs=epochs)
        return net, guard
    import lightning.pytorch as pl

    from scaleguard.integrations.lightning import ScaleGuardCallback

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return loss_of(batch)

        def transfer_batch_to_device(self, batch, *_):
            return batch

        def on_train_batch_end(self, *_):
            after_step(net)

        def train_dataloader(self):
            return data

        def configure_optimizers(self):
            return optimizer

    module, guard = Module(), options and ScaleGuardCallback(**options)
    module.net = net
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pl.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=[guard] if guard else [], **QUIET).fit(
            module
        )
    return net, guard


def slow_until(arrived):
    """Call this in each step, so that a job outlasts the pause between two of ScaleGuard's live updates."""
    if not arrived():
        time.sleep(0.4)


class Batches:
    """A loader that yields these very batches. Lightning would take a list for several loaders."""

    def __init__(self, batches, length=None):
        self.batches, self.length = batches, len(batches) if length is None else length

    def __iter__(self):
        return iter(self.batches)

    def __len__(self):
        return self.length


def ones(steps=10):
    return Batches([torch.ones(4, 8)] * steps)

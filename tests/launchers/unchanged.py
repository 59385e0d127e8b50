"""Training scripts of six kinds that know nothing of ScaleGuard: unchanged.py KIND [slow]

Sleeps stand for computing. With `slow`, rank 1 takes 40 ms longer in each forward pass.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler

STEPS, EPOCHS, BATCH = 12, 2, 4
FORWARD_MS, BACKWARD_MS, VALIDATION_MS, SLOW_MS = 15, 25, 10, 40


class Network(torch.nn.Module):
    def __init__(self, slow):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
        self.ms = FORWARD_MS + SLOW_MS * (slow and os.environ["RANK"] == "1")

    def forward(self, x, labels):
        time.sleep((self.ms if self.training else VALIDATION_MS) / 1000)
        loss = mse_loss(self.layers(x), labels)
        if loss.requires_grad:
            loss.register_hook(lambda _: time.sleep(BACKWARD_MS / 1000))
        return {"loss": loss}


def rows(steps):
    seeded = torch.Generator().manual_seed(steps)
    return [
        {"x": torch.randn(8, generator=seeded), "labels": torch.randn(1, generator=seeded)}
        for _ in range(steps * BATCH * int(os.environ.get("WORLD_SIZE", 1)))
    ]


def loaders(sharded=False):
    return [
        DataLoader(data, BATCH, sampler=DistributedSampler(data, shuffle=False) if sharded else None)
        for data in (rows(STEPS), rows(3))
    ]


def distributed(network):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    return torch.nn.parallel.DistributedDataParallel(network)


def by_hand(model, optimizer, training, validation, backward):
    for _ in range(EPOCHS):
        model.train()
        for batch in training:
            optimizer.zero_grad()
            backward(model(**batch)["loss"])
            optimizer.step()
        model.eval()
        with torch.no_grad():
            for batch in validation:
                model(**batch)


def plain(network):
    model = distributed(network)
    by_hand(model, torch.optim.SGD(model.parameters(), 0.1), *loaders(True), lambda loss: loss.backward())


def accelerate(network):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    prepared = accelerator.prepare(network, torch.optim.SGD(network.parameters(), 0.1), *loaders())
    by_hand(*prepared, accelerator.backward)


def fabric(network):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=int(os.environ["WORLD_SIZE"]), strategy="ddp")
    fabric.launch()
    prepared = fabric.setup(network, torch.optim.SGD(network.parameters(), 0.1))
    by_hand(*prepared, *fabric.setup_dataloaders(*loaders()), fabric.backward)


def ignite(network):
    from ignite.engine import Engine, Events

    model = distributed(network)
    optimizer, (training, validation) = torch.optim.SGD(model.parameters(), 0.1), loaders(True)

    def step(_, batch):
        model.train()
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()

    trainer, evaluator = Engine(step), Engine(torch.no_grad()(lambda _, batch: model.eval()(**batch)))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(validation))
    trainer.run(training, max_epochs=EPOCHS)


def lightning(network):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return self.network(**batch)

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    module.network = network
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    devices = int(os.environ["WORLD_SIZE"])
    pl.Trainer(accelerator="cpu", devices=devices, strategy="ddp", max_epochs=EPOCHS, **quiet).fit(
        module, *loaders()
    )


def transformers(network):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "trainer",
        use_cpu=True,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        eval_strategy="epoch",
        save_strategy="no",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to="none",
    )
    Trainer(network, arguments, train_dataset=rows(STEPS), eval_dataset=rows(3)).train()


KINDS = {kind.__name__: kind for kind in (plain, accelerate, fabric, ignite, lightning, transformers)}


def train(kind, slow=False):
    """Returns the weights."""
    network = Network(slow)
    KINDS[kind](network)
    return [parameter.tolist() for parameter in network.parameters()]


if __name__ == "__main__":
    train(sys.argv[1], "slow" in sys.argv)
    print("trained")
    dist.destroy_process_group()

"""torchvision's ResNet-18 on torchvision's generated images, under Ignite's own trainer and launcher."""

import ignite.distributed as idist
import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import Checkpoint, DiskSaver, ProgressBar
from ignite.metrics import Accuracy
from ignite.utils import manual_seed
from launch import EPOCHS, FIXED, WORLD_SIZE
from torchvision import datasets, models, transforms

BATCH = 4 * WORLD_SIZE


def train(_):
    manual_seed(0)
    augment = transforms.Compose(
        [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    )
    training = datasets.FakeData(20 * BATCH, (3, 32, 32), transform=augment)
    validation = datasets.FakeData(BATCH, (3, 32, 32), transform=transforms.ToTensor(), random_offset=10**6)
    loader = idist.auto_dataloader(training, batch_size=BATCH, shuffle=True)
    validation_loader = idist.auto_dataloader(validation, batch_size=BATCH, shuffle=False)
    model = idist.auto_model(models.resnet18(num_classes=10))
    optimizer = idist.auto_optim(torch.optim.SGD(model.parameters(), 0.01, momentum=0.9))
    trainer = create_supervised_trainer(model, optimizer, torch.nn.CrossEntropyLoss())
    evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(validation_loader))
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, Checkpoint({"model": model}, DiskSaver("saved", require_empty=False))
    )
    if FIXED == "repeated-order":
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: loader.sampler.set_epoch(trainer.state.epoch))
    if idist.get_rank() == 0:
        ProgressBar().attach(trainer)
    trainer.run(loader, max_epochs=EPOCHS)


with idist.Parallel("gloo" if WORLD_SIZE > 1 else None) as parallel:
    parallel.run(train)

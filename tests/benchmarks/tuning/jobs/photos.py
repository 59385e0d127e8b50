"""torchvision's SqueezeNet under Ignite, on one thread, with large images that it crops without workers."""

import torch
from bench import EPOCHS, fixed
from ignite.engine import create_supervised_trainer
from torchvision import datasets, models, transforms

torch.set_num_threads(fixed("threads", 1))
augment = transforms.Compose(
    [transforms.RandomResizedCrop(48), transforms.ColorJitter(0.3, 0.3, 0.3, 0.1), transforms.ToTensor()]
)
images = datasets.FakeData(8000, (3, 256, 256), transform=augment)
loader = torch.utils.data.DataLoader(images, 8, shuffle=True, num_workers=fixed("num_workers", 0))
model = models.squeezenet1_1(num_classes=10)
optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
create_supervised_trainer(model, optimizer, torch.nn.CrossEntropyLoss()).run(loader, max_epochs=EPOCHS)

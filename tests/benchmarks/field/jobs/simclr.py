"""lightly's SimCLR under pytorch_lightning, with two views of each image and negatives from all ranks."""

import pytorch_lightning
import torch
from launch import EPOCHS, LIGHTNING, WORLD_SIZE
from lightly.data import LightlyDataset
from lightly.loss import NTXentLoss
from lightly.models import ResNetGenerator
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from torch import nn
from torchvision.datasets import FakeData

BATCH = 4


class SimClr(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        *layers, _classifier = ResNetGenerator("resnet-18", width=0.5).children()
        self.backbone = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = SimCLRProjectionHead(256, 256, 64)
        self.criterion = NTXentLoss(gather_distributed=WORLD_SIZE > 1)

    def forward(self, images):
        return self.head(self.backbone(images))

    def training_step(self, batch, _index):
        views, _labels, _names = batch
        loss = self.criterion(*map(self, views))
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.06, momentum=0.9)


pytorch_lightning.seed_everything(0)
images = LightlyDataset.from_torch_dataset(
    FakeData(20 * BATCH * WORLD_SIZE, (3, 32, 32)), SimCLRTransform(input_size=32, gaussian_blur=0)
)
loader = torch.utils.data.DataLoader(images, BATCH, shuffle=True, drop_last=True)
pytorch_lightning.Trainer(max_epochs=EPOCHS, **LIGHTNING).fit(SimClr(), loader)

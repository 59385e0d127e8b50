"""A GAN under Lightning, with manual optimization and two optimizers, on scikit-learn's digits."""

import lightning
import torch
from launch import EPOCHS, LIGHTNING, WORLD_SIZE
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate


def mistakes(logits, truth):
    return binary_cross_entropy_with_logits(logits, torch.full_like(logits, truth))


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        up = [
            layer
            for wide, narrow in ((128, 64), (64, 32))
            for layer in (nn.ConvTranspose2d(wide, narrow, 4, 2, 1), nn.BatchNorm2d(narrow), nn.ReLU())
        ]
        self.generator = nn.Sequential(
            nn.ConvTranspose2d(64, 128, 4), *up, nn.ConvTranspose2d(32, 1, 4, 2, 1), nn.Tanh()
        )
        down = [
            layer
            for narrow, wide in ((1, 32), (32, 64), (64, 128))
            for layer in (nn.Conv2d(narrow, wide, 4, 2, 1), nn.LeakyReLU(0.2))
        ]
        self.critic = nn.Sequential(*down, nn.Conv2d(128, 1, 4))

    def training_step(self, images, _index):
        for_generator, for_critic = self.optimizers()
        self.toggle_optimizer(for_generator)
        fakes = self.generator(torch.randn(len(images), 64, 1, 1))
        self.learn("generator", for_generator, mistakes(self.critic(fakes), 1))
        self.toggle_optimizer(for_critic)
        self.learn(
            "critic", for_critic, mistakes(self.critic(images), 1) + mistakes(self.critic(fakes.detach()), 0)
        )

    def learn(self, name, optimizer, loss):
        self.log(name, loss, prog_bar=True)
        self.manual_backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [
            torch.optim.Adam(part.parameters(), 2e-4, (0.5, 0.999)) for part in (self.generator, self.critic)
        ]


lightning.seed_everything(0)
digits = torch.tensor(load_digits().images[: 20 * 16 * WORLD_SIZE], dtype=torch.float32)
loader = torch.utils.data.DataLoader(interpolate(digits[:, None] / 8 - 1, 32), 16, shuffle=True)
strategy = "ddp_find_unused_parameters_true" if WORLD_SIZE > 1 else "auto"
lightning.Trainer(max_epochs=EPOCHS, strategy=strategy, **LIGHTNING).fit(Gan(), loader)

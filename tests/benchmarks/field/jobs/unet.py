"""MONAI's 3-D U-Net on that library's own generated volumes, in a plain loop, with two crops of each."""

import monai
import numpy as np
import torch
from launch import EPOCHS, WORLD_SIZE
from monai import transforms
from torch.nn.parallel import DistributedDataParallel

if WORLD_SIZE > 1:
    torch.distributed.init_process_group("gloo")
monai.utils.set_determinism(0)
KEYS = ["image", "label"]
volumes = [
    dict(
        zip(
            KEYS,
            monai.data.create_test_image_3d(40, 40, 40, 4, 10, 3, num_seg_classes=1, random_state=state),
            strict=True,
        )
    )
    for state in map(np.random.RandomState, range(21 * WORLD_SIZE))
]
prepare = [
    transforms.EnsureChannelFirstd(KEYS, channel_dim="no_channel"),
    transforms.ScaleIntensityd("image"),
]
augment = [
    transforms.RandCropByPosNegLabeld(KEYS, "label", spatial_size=[32, 32, 32], num_samples=2),
    transforms.RandRotate90d(KEYS, prob=0.5),
]
training = monai.data.CacheDataset(volumes[WORLD_SIZE:], transforms.Compose(prepare + augment))
validation = monai.data.Dataset(volumes[:WORLD_SIZE], transforms.Compose(prepare))
sampler = monai.data.DistributedSampler(training) if WORLD_SIZE > 1 else None
loader = monai.data.DataLoader(training, batch_size=1, sampler=sampler, shuffle=sampler is None)
validation_loader = monai.data.DataLoader(
    validation, sampler=monai.data.DistributedSampler(validation, shuffle=False) if sampler else None
)

network = monai.networks.nets.UNet(3, 1, 1, channels=(16, 32, 64), strides=(2, 2), num_res_units=2)
model = DistributedDataParallel(network) if WORLD_SIZE > 1 else network
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
dice_loss, dice = monai.losses.DiceLoss(sigmoid=True), monai.metrics.DiceMetric()
for epoch in range(EPOCHS):
    if sampler:
        sampler.set_epoch(epoch)
    model.train()
    for batch in loader:
        optimizer.zero_grad()
        loss = dice_loss(model(batch["image"]), batch["label"])
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        for batch in validation_loader:
            dice(
                monai.inferers.sliding_window_inference(batch["image"], (40, 40, 40), 1, model) > 0,
                batch["label"],
            )
    print(f"epoch {epoch}: loss {loss.item():.3f}, Dice {dice.aggregate().item():.3f}")
    dice.reset()
if WORLD_SIZE > 1:
    torch.distributed.destroy_process_group()

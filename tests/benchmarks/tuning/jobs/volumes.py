"""MONAI's 3-D U-Net in a plain loop, whose ranks each take as many threads as two hosts have cores."""

import os

import monai
import numpy as np
import torch
from bench import EPOCHS, fixed
from monai import transforms

torch.set_num_threads(fixed("threads", 2 * os.cpu_count()))
torch.distributed.init_process_group("gloo")
monai.utils.set_determinism(0)
KEYS = ["image", "label"]
pairs = (
    monai.data.create_test_image_3d(
        32, 32, 32, 4, 8, 3, num_seg_classes=1, random_state=np.random.RandomState(seed)
    )
    for seed in range(40)
)
steps = [
    transforms.EnsureChannelFirstd(KEYS, channel_dim="no_channel"),
    transforms.RandRotate90d(KEYS, prob=0.5),
]
volumes = monai.data.CacheDataset(
    [dict(zip(KEYS, pair, strict=True)) for pair in pairs], transforms.Compose(steps)
)
sampler = monai.data.DistributedSampler(volumes)
loader = monai.data.DataLoader(volumes, batch_size=2, sampler=sampler)
network = monai.networks.nets.UNet(3, 1, 1, channels=(8, 16, 32), strides=(2, 2), num_res_units=1)
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer, dice = torch.optim.Adam(model.parameters(), 1e-3), monai.losses.DiceLoss(sigmoid=True)
for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for batch in loader:
        optimizer.zero_grad()
        dice(model(batch["image"]), batch["label"]).backward()
        optimizer.step()

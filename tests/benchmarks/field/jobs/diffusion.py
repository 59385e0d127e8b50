"""diffusers' U-Net, which learns to denoise scikit-learn's digits, in a loop under Accelerate."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from launch import EPOCHS, WORLD_SIZE
from sklearn.datasets import load_digits
from torch.nn.functional import interpolate, mse_loss
from tqdm import tqdm

BATCH = 12

accelerator = Accelerator(cpu=True)
set_seed(0, device_specific=True)
digits = torch.tensor(load_digits().images[: 20 * BATCH * WORLD_SIZE], dtype=torch.float32)
loader = torch.utils.data.DataLoader(interpolate(digits[:, None] / 8 - 1, 16), BATCH, shuffle=True)
model = UNet2DModel(
    sample_size=16,
    in_channels=1,
    out_channels=1,
    layers_per_block=1,
    block_out_channels=(32, 64),
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
noising = DDPMScheduler(num_train_timesteps=1000)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
schedule = get_cosine_schedule_with_warmup(optimizer, 10, EPOCHS * len(loader))
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
for epoch in range(EPOCHS):
    progress = tqdm(loader, f"epoch {epoch}", disable=not accelerator.is_local_main_process)
    for images in progress:
        noise = torch.randn_like(images)
        times = torch.randint(noising.config.num_train_timesteps, (len(images),))
        with accelerator.accumulate(model):
            loss = mse_loss(model(noising.add_noise(images, noise, times), times).sample, noise)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        progress.set_postfix(loss=loss.item())
if accelerator.is_main_process:
    DDPMPipeline(accelerator.unwrap_model(model), noising).save_pretrained("saved")
accelerator.end_training()

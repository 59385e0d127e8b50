"""Trains a small ViT on scikit-learn's digits: torchrun --nproc_per_node=2 examples/transformers_digits.py"""

import torch
from sklearn.datasets import load_digits
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification

from scaleguard.integrations.transformers import ScaleGuardCallback

images, labels = load_digits(return_X_y=True)
dataset = [
    {"pixel_values": torch.tensor(image).float().view(1, 8, 8) / 16, "labels": int(label)}
    for image, label in zip(images, labels, strict=True)
]
config = ViTConfig(
    image_size=8,
    patch_size=1,
    num_channels=1,
    num_labels=10,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
)
arguments = TrainingArguments(
    "trainer_output",
    per_device_train_batch_size=64,
    num_train_epochs=3,
    learning_rate=0.003,
    save_strategy="no",
    report_to="none",
    ddp_find_unused_parameters=False,
    use_cpu=not torch.cuda.is_available(),
)
model = ViTForImageClassification(config)
Trainer(model, arguments, train_dataset=dataset, callbacks=[ScaleGuardCallback()]).train()

"""`make demo`: a digits classifier on two ranks, once healthy and once with a slow rank."""

import logging
import os
import sys
import warnings
from pathlib import Path

import lightning as L
import torch
from lightning_digits import Classifier, digits

from scaleguard.integrations.lightning import ScaleGuardCallback


def class_weights(labels: torch.Tensor) -> list[float]:
    """The planted fault: it counts a long list of labels in Python, anew on every step."""
    counts = [0] * 10
    for label in labels.tolist() * 40_000:
        counts[label] += 1
    return [count / sum(counts) for count in counts]


class WithASlowRank(Classifier):
    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        if self.global_rank == 1:
            class_weights(batch[1])
        return super().training_step(batch)


def train(title: str, model: Classifier) -> None:
    print(f"\n=== {title} ===", flush=True)
    # The two runs are meant to differ, so neither is judged against earlier demos.
    callback = ScaleGuardCallback(ignore=["slower-than-before"])
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = L.Trainer(
        accelerator="cpu", devices=2, strategy="ddp_spawn", max_epochs=3, callbacks=[callback], **quiet
    )
    trainer.fit(model, digits())


warnings.simplefilter("ignore")
for name in ("lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)

if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    L.seed_everything(0, verbose=False)
    train("A healthy job", Classifier())
    train("The same job, with a slow function on rank 1", WithASlowRank())
    tensorboard = os.path.relpath(Path(sys.executable).with_name("tensorboard"))
    print(
        f"\nSee both runs in TensorBoard, under its SCALEGUARD tab:\n\n{tensorboard} --logdir scaleguard_logs"
    )

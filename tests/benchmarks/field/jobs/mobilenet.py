"""torchvision's MobileNetV2 on torchvision's generated images, under MMEngine's own Runner."""

import torch
from launch import EPOCHS, WORLD_SIZE
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.runner import Runner, set_random_seed
from torchvision import datasets, models, transforms

BATCH = 8


class Classifier(BaseModel):
    def __init__(self):
        super().__init__()
        self.network = models.mobilenet_v2(num_classes=10)

    def forward(self, images, labels, mode):
        scores = self.network(images)
        if mode == "loss":
            return {"loss": torch.nn.functional.cross_entropy(scores, labels)}
        return scores, labels


class Accuracy(BaseMetric):
    default_prefix = "validation"

    def process(self, _batch, outputs):
        scores, labels = outputs
        self.results += (scores.argmax(1) == labels).tolist()

    def compute_metrics(self, results):
        return {"accuracy": sum(results) / len(results)}


def loader(steps, shuffle, offset=0):
    images = datasets.FakeData(
        steps * BATCH * WORLD_SIZE, (3, 48, 48), 10, transforms.ToTensor(), None, offset
    )
    sampler = {"type": "DefaultSampler", "shuffle": shuffle}
    return {
        "dataset": images,
        "batch_size": BATCH,
        "sampler": sampler,
        "collate_fn": {"type": "default_collate"},
    }


set_random_seed(0)
model = Classifier()
if WORLD_SIZE > 1:  # The Runner would choose a GPU for both of these steps.
    torch.distributed.init_process_group("gloo")
    model = MMDistributedDataParallel(module=model, broadcast_buffers=False)
Runner(
    model,
    "saved",
    train_dataloader=loader(20, shuffle=True),
    train_cfg={"by_epoch": True, "max_epochs": EPOCHS},
    optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.01, "momentum": 0.9}},
    val_dataloader=loader(1, shuffle=False, offset=10**6),
    val_cfg={},
    val_evaluator={"type": Accuracy},
    launcher="pytorch" if WORLD_SIZE > 1 else "none",
    randomness={"seed": 0},
).train()
if WORLD_SIZE > 1:
    torch.distributed.destroy_process_group()

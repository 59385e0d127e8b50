"""chemprop's network under Lightning, with anomaly detection and the search for unused parameters left on."""

import random

import lightning
import numpy as np
from bench import EPOCHS, WORLD_SIZE, fixed
from chemprop import data, models, nn
from lightning.pytorch.strategies import DDPStrategy

GROUPS = ["C", "CC", "C(C)", "C(=O)", "CN", "CO", "c1ccc(cc1)", "C(F)", "CS"]

lightning.seed_everything(0)
texts = ["".join(random.choices(GROUPS, k=random.randint(3, 8))) for _ in range(640)]
molecules = data.MoleculeDataset(
    [data.MoleculeDatapoint.from_smi(text, np.array([len(text) / 20])) for text in texts]
)
molecules.cache = True
model = models.MPNN(nn.BondMessagePassing(), nn.MeanAggregation(), nn.RegressionFFN())
lightning.Trainer(
    accelerator="cpu",
    devices=WORLD_SIZE,
    strategy=DDPStrategy(find_unused_parameters=fixed("find_unused_parameters", True)),
    detect_anomaly=fixed("detect_anomaly", True),
    max_epochs=EPOCHS,
    enable_checkpointing=False,
).fit(model, data.build_dataloader(molecules, 8))

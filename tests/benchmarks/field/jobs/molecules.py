"""chemprop's message-passing network, which learns the lipophilicity of generated molecules."""

import os
import random

import lightning
import numpy as np
from chemprop import data, models, nn
from launch import EPOCHS, FIXED, LIGHTNING, WORLD_SIZE
from rdkit.Chem import Crippen, MolFromSmiles

STEPS, BATCH = int(os.environ.get("FIELD_EPOCH_STEPS", 20)), int(os.environ.get("FIELD_BATCH", 16))
GROUPS = ["C", "CC", "C(C)", "C(=O)", "CN", "CO", "c1ccc(cc1)", "C1CCC(CC1)", "C(F)", "CS"]


def molecules(count):
    texts = ["".join(random.choices(GROUPS, k=random.randint(4, 14))) for _ in range(count)]
    dataset = data.MoleculeDataset(
        [
            data.MoleculeDatapoint.from_smi(text, np.array([Crippen.MolLogP(MolFromSmiles(text))]))
            for text in texts
        ]
    )
    dataset.cache = FIXED == "input-bound"
    return dataset


lightning.seed_everything(0)
training, validation = molecules(STEPS * BATCH * WORLD_SIZE), molecules(BATCH * WORLD_SIZE)
model = models.MPNN(nn.BondMessagePassing(), nn.MeanAggregation(), nn.RegressionFFN(), batch_norm=True)
lightning.Trainer(max_epochs=EPOCHS, **LIGHTNING).fit(
    model, data.build_dataloader(training, BATCH), data.build_dataloader(validation, BATCH, shuffle=False)
)

"""Wasted and wrong work in scripts that know nothing of ScaleGuard, on two ranks."""

import importlib

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset

from scaleguard import read_report
from tests.integrations.test_wasted_work import RULES
from tests.launchers.launching import runs_under
from tests.launchers.unchanged import BATCH, EPOCHS, Network, by_hand, distributed, rows
from tests.support.automatic import switch_on
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.untimed


def plain(network, training, validation, wrong):
    def reshuffle(*_):
        sampler.set_epoch(sampler.epoch + (not wrong))

    sampler, model = DistributedSampler(training), distributed(network)
    (optimizer := torch.optim.SGD(model.parameters(), 0.1)).register_step_post_hook(reshuffle)
    shard = None if wrong else DistributedSampler(validation, shuffle=False)
    loaders = DataLoader(training, BATCH, sampler=sampler), DataLoader(validation, BATCH, sampler=shard)
    by_hand(model, optimizer, *loaders, lambda loss: loss.backward())


def accelerate(network, training, validation, wrong):
    from accelerate import Accelerator

    accelerator, validation = Accelerator(cpu=True), DataLoader(validation, BATCH)
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    prepared = accelerator.prepare(network, optimizer, DataLoader(training, BATCH, shuffle=True))
    by_hand(*prepared, validation if wrong else accelerator.prepare(validation), accelerator.backward)


def fabric(network, training, validation, wrong):
    from lightning.fabric import Fabric

    (fabric := Fabric(accelerator="cpu", devices=2, strategy="ddp")).launch()
    prepared = fabric.setup(network, torch.optim.SGD(network.parameters(), 0.1))
    training = fabric.setup_dataloaders(DataLoader(training, BATCH, shuffle=True))
    validation = fabric.setup_dataloaders(DataLoader(validation, BATCH), use_distributed_sampler=not wrong)
    by_hand(*prepared, training, validation, fabric.backward)


def transformers(network, training, validation, wrong):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "trainer",
        use_cpu=True,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        eval_strategy="epoch",
        save_strategy="no",
        report_to="none",
    )
    optimizers = torch.optim.SGD(network.parameters(), 0.1), None
    Trainer(
        network, arguments, train_dataset=training, eval_dataset=validation, optimizers=optimizers
    ).train()


def sound_and_then_wrong(rank, kind, folder):
    """The wrong job unfreezes a layer once it has validated, and is given data that is split already."""

    def unfreeze(module, _):
        if not module.training:
            module.requires_grad_(True)

    if kind is transformers:  # `scaleguard run` would see this import by itself.
        importlib.import_module("transformers.trainer")
    switch_on(folder)
    for wrong in (False, True):
        network, training = Network(False), rows(12)
        network.layers[0].requires_grad_(not wrong).register_forward_pre_hook(unfreeze)
        kind(network, Subset(training, range(rank, len(training), 2)) if wrong else training, rows(12), wrong)


@pytest.mark.parametrize(
    ("kind", "further"),
    [
        (plain, {"repeated-order", "repeated-validation"}),
        (accelerate, {"repeated-validation"}),
        (fabric, {"repeated-validation"}),
        (transformers, set()),
    ],
)
def test_the_mistakes_are_named_and_the_sound_job_stays_quiet(kind, further, tmp_path):
    run_ranks(sound_and_then_wrong, 2, kind, tmp_path, group=kind is plain, env={"TORCHELASTIC_RUN_ID": "1"})
    found = [RULES & {finding.rule for finding in read_report(run).findings} for run in runs_under(tmp_path)]
    assert found == [set(), {"diverged-weights", "dropped-data"} | further]

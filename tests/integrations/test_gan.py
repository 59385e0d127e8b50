"""The gradient bytes of a GAN, against what a communication hook sees DDP send."""

import lightning
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import scaleguard
from scaleguard.integrations.lightning import ScaleGuardCallback
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.untimed

STEPS = 25
STYLES = ("one fake", "two fakes", "frozen critic", "every fifth step", "lightning")


def train_both(generator, critic, optimizers, real, style, step, backward):
    fake = generator(real[:, :8])
    optimizers[1].zero_grad()
    backward(critic(torch.cat([fake.detach(), real])).mean())
    optimizers[1].step()
    if style != "every fifth step" or step % 5 == 0:
        critic.requires_grad_(style != "frozen critic")
        optimizers[0].zero_grad()
        backward(-critic(generator(real[:, :8]) if style == "two fakes" else fake).mean())
        optimizers[0].step()
        critic.requires_grad_(True)


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(8, 64), nn.Linear(64, 30)

    def configure_optimizers(self):
        return [torch.optim.SGD(model.parameters(), 0.01) for model in (self.generator, self.critic)]

    def training_step(self, real, step):
        train_both(self.generator, self.critic, self.optimizers(), real, "", step, self.manual_backward)


def train(style, output_dir, sent=None):
    """The report. With `sent`, a hook puts the bytes of every bucket there."""

    def counting(_, bucket):
        sent.append(bucket.buffer().nbytes)
        return allreduce_hook(None, bucket)

    gan, shared = Gan(), torch.distributed.is_initialized()
    options = {"output_dir": output_dir, "sinks": [], "summary": False}
    loader = DataLoader(torch.randn(4 * STEPS, 64), 4)
    if style == "lightning":
        guard = ScaleGuardCallback(**options)
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=1 + shared,
            strategy=DDPStrategy(find_unused_parameters=True) if shared else "auto",
            callbacks=[guard],
            max_epochs=1,
            use_distributed_sampler=False,
            **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False),
        )
        if sent is not None:
            gan.on_train_start = lambda: trainer.strategy.model.register_comm_hook(None, counting)
        trainer.fit(gan, loader)
        return guard.report
    models = [DistributedDataParallel(model) if shared else model for model in (gan.generator, gan.critic)]
    for model in models if sent is not None else ():
        model.register_comm_hook(None, counting)
    optimizers = gan.configure_optimizers()
    with scaleguard.watch(models, **options) as guard:
        for step, real in enumerate(guard.steps(loader)):
            train_both(*models, optimizers, real, style, step, torch.Tensor.backward)
    return guard.report


def every_style(rank, output_dir):
    found = {}
    for style in STYLES:
        train(style, output_dir, sent := [])
        report = train(style, output_dir)
        found[style] = sum(sent) / STEPS, report and report.gradient_bytes
    return found


def test_a_run_and_a_forecast_from_one_process_have_the_bytes_that_ddp_sends(tmp_path):
    for style, (sent, reported) in run_ranks(every_style, 2, str(tmp_path / "two"))[0].items():
        alone = train(style, tmp_path / "one")
        forecast = scaleguard.forecast_scaling(alone.run_dir, 2, bandwidth="1Gbit")
        assert (reported, forecast.gradient_bytes) == pytest.approx((sent, sent), rel=0.01), style

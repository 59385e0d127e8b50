"""A model that is split over the ranks, under each way of attaching ScaleGuard that knows the steps."""

import pytest
import torch
import torch.distributed as dist

import scaleguard
from tests.support import split_jobs as jobs
from tests.support.layouts import blamed, mesh_of
from tests.support.ranks import run_ranks
from tests.support.tiny import QUIET

pytestmark = [
    pytest.mark.timed,
    pytest.mark.skipif(torch.__version__ < "2.7", reason="these layouts need a newer torch on CPUs"),
]


def under_watch(layout, options):
    model, batches, passes = layout()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    with scaleguard.watch(model, **options) as guard:
        for batch in guard.steps(batches):
            passes(batch)
            optimizer.step()
    return guard


def watched_pipeline(options):
    return under_watch(jobs.pipeline, options)


def watched_range(options):
    return under_watch(jobs.sampled, options)


def lightning(options):
    import lightning.pytorch as pl
    from lightning.pytorch.strategies import ModelParallelStrategy

    from scaleguard.integrations.lightning import ScaleGuardCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = jobs.language_model(jobs.Layer(30))

        def configure_model(self):
            jobs.split_layer(self.model[1], self.device_mesh["tensor_parallel"])

        def training_step(self, batch):
            return jobs.loss_of(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01, foreach=False)

    guard, strategy = ScaleGuardCallback(**options), ModelParallelStrategy(1, 2)
    trainer = pl.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, callbacks=guard, **QUIET
    )
    trainer.fit(Module(), jobs.loader(0))
    return guard


def trainer(options):
    import transformers

    from scaleguard.integrations.transformers import ScaleGuardCallback

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = jobs.language_model(jobs.split_layer(jobs.Layer(30), mesh_of(tp=2)))

        def forward(self, input_ids):
            return {"loss": jobs.loss_of(self.model(input_ids), input_ids)}

    class TensorParallelTrainer(transformers.Trainer):
        """On CPUs, Accelerate would put DDP around any model and give each rank its own batches."""

        def get_train_dataloader(self):
            self.accelerator.prepare_model = lambda model, **_: model
            return torch.utils.data.DataLoader([{"input_ids": ids} for ids in jobs.text(0)], jobs.BATCH)

    guard = ScaleGuardCallback(**options)
    arguments = transformers.TrainingArguments(
        "trainer",
        use_cpu=True,
        per_device_train_batch_size=jobs.BATCH,
        num_train_epochs=1,
        optim="sgd",
        max_grad_norm=0,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    TensorParallelTrainer(Model(), arguments, callbacks=[guard]).train()
    return guard


def with_a_slow_rank(rank, fit, folder):
    torch.manual_seed(0)
    jobs.planted.slow_ms = 40 * (rank == dist.get_world_size() - 1)
    return fit({"output_dir": folder, "sinks": [], "summary": False}).report


@pytest.mark.parametrize(
    ("fit", "sizes", "batches", "rule"),
    [
        (watched_pipeline, {"data": 1, "pipeline": 2}, 1, "unbalanced-stages"),
        (watched_range, {"data": 2}, 4, "straggler"),
        (lightning, {"data": 1, "tensor": 2}, 1, "straggler"),
        (trainer, {"data": 1, "tensor": 2}, 1, "straggler"),
    ],
)
def test_the_slow_rank_is_named_and_tokens_count_once(fit, sizes, batches, rule, tmp_path):
    report, _ = run_ranks(with_a_slow_rank, 2, fit, tmp_path)
    assert blamed(report) == [(rule, [1])] and report.mesh.sizes == sizes
    assert report.findings[0].code[0].function == "look_something_up"
    tokens = report.tokens_per_s * report.step_ms / 1000
    assert tokens == pytest.approx(batches * jobs.BATCH * jobs.LENGTH, rel=0.05)

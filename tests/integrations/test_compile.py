"""torch.compile makes the same graphs with ScaleGuard as without."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from tests.support.ranks import run_ranks

pytestmark = pytest.mark.untimed


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, x):
        return self.layers(x)


def compiled(function, fullgraph=False):
    return torch.compile(function, backend="aot_eager", fullgraph=fullgraph)


def batches():
    return [torch.randn(8, 4) for _ in range(8)]


def with_ignite(way, options):
    from ignite.engine import Engine

    from scaleguard.integrations.ignite import ScaleGuardHandler

    model = DistributedDataParallel(compiled(Network(), fullgraph=True) if way == "inside" else Network())
    model = compiled(model) if way == "outside" else model
    plain = Network()
    optimizer = torch.optim.SGD([*model.parameters(), *plain.parameters()], 0.01)
    loss_of = compiled(lambda batch: plain(batch).mean(), fullgraph=True)

    def step(engine, batch):
        optimizer.zero_grad()
        (loss_of(batch) if way == "function" else model(batch).mean()).backward()
        optimizer.step()

    whole = compiled(step)
    engine = Engine((lambda engine, batch: whole(None, batch)) if way == "step" else step)
    guard = options and ScaleGuardHandler(**options).attach(engine)
    engine.run(batches())
    return guard


def with_lightning(way, options):
    import lightning.pytorch as pl

    from scaleguard.integrations.lightning import ScaleGuardCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = compiled(Network(), fullgraph=True) if way == "inside" else Network()

        def training_step(self, batch):
            return self.network(batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    guard = options and ScaleGuardCallback(**options)
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        max_epochs=1,
        use_distributed_sampler=False,
        callbacks=[guard] if guard else [],
        **quiet,
    )
    trainer.fit(compiled(Module()) if way == "outside" else Module(), DataLoader(batches(), None))
    return guard


def count_graphs(rank, train, ways, output_dir):
    from torch._dynamo.utils import counters

    found = {}
    for way in ways:
        counts = []
        for options in (None, {"output_dir": output_dir, "sinks": [], "warmup_steps": 2}):
            torch._dynamo.reset()
            counters.clear()
            guard = train(way, options)
            counts.append(
                (
                    counters["stats"]["unique_graphs"],
                    sum(counters["graph_break"].values()),
                    counters["frames"]["total"],  # the first run also meets library frames, and skips them
                )
            )
        found[way] = counts, guard.report
    return found


@pytest.mark.parametrize(
    ("train", "ways"),
    [(with_ignite, ["inside", "outside", "function", "step"]), (with_lightning, ["inside", "outside"])],
)
def test_no_extra_graph_break_or_compilation(train, ways, tmp_path):
    for way, ((without, with_), report) in run_ranks(count_graphs, 2, train, ways, tmp_path)[0].items():
        assert without[0] > 0 and with_[:2] == without[:2] and with_[2] <= without[2], way
        phases = report.ranks[0].phases_ms
        assert report.steps == 8 and phases["backward"] > 0, way
        if way in ("inside", "outside"):
            assert phases["forward"] > 0 and phases["comm"] > 0 and report.efficiency is not None, way

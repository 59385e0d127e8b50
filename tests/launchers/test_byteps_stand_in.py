"""The path for Horovod and BytePS, on a stand-in with BytePS's names."""

import sys
import time
from types import ModuleType

import pytest
import torch
import torch.distributed as dist

from tests.launchers.launching import assert_blames, on_machines, only_report, runs_under
from tests.launchers.slow_job import DELAY_S, FORWARD_S, STEPS, own_disk
from tests.support.ranks import free_port

pytestmark = pytest.mark.timed


def train(rank, meeting, store):
    from ignite.engine import Engine

    from scaleguard.integrations.ignite import ScaleGuardHandler

    # Made by hand, so that torch knows of no process group.
    gloo = dist.ProcessGroupGloo(dist.FileStore(str(meeting), 2), rank, 2)
    bps = sys.modules["byteps.torch"] = ModuleType("byteps.torch")
    bps.rank, bps.size, bps.synchronize = lambda: rank, lambda: 2, lambda handle: handle.wait()

    class DistributedOptimizer(torch.optim.SGD):
        def synchronize(self):
            for handle in [gloo.allreduce([p.grad]) for p in self.param_groups[0]["params"]]:
                bps.synchronize(handle)

        def step(self):
            self.synchronize()
            super().step()

    def step(_, batch):
        loss = model(batch).mean()
        time.sleep(FORWARD_S + DELAY_S * rank)
        loss.backward()
        optimizer.step()

    if store:
        own_disk(".", rank)
    model = torch.nn.Linear(4, 1)
    optimizer = DistributedOptimizer(model.parameters(), lr=0.01)
    trainer = Engine(step)
    ScaleGuardHandler(sinks=[], store=store).attach(trainer)
    trainer.run(torch.randn(STEPS, 8, 4, generator=torch.Generator().manual_seed(rank)))


@pytest.mark.parametrize("named_store", [False, True])
def test_the_wait_is_found_in_synchronize(named_store, tmp_path):
    store = f"127.0.0.1:{free_port()}" if named_store else None
    on_machines(train, [{}, {}], tmp_path, tmp_path / "meeting", store)
    report = only_report(tmp_path)
    assert_blames(report, 1)
    assert report.ranks[0].phases_ms["wait"] == pytest.approx(1000 * DELAY_S, abs=10)
    assert report.gradient_bytes == 4 * 5
    [run] = runs_under(tmp_path)
    assert list(run.parent.iterdir()) == [run]

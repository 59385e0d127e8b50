"""Each setting, applied to a real process, does what the line in the script would."""

import gc
import os

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, get_worker_info

from scaleguard.autostart import applied
from scaleguard.measure.loop import Setting
from scaleguard.tune.notes import read_notes
from tests.tune.support import in_processes

pytestmark = pytest.mark.untimed


class Where(Dataset):
    offset = 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + self.offset, os.getpid() * bool(get_worker_info())


class Other(Where):
    pass


def workers_of(loader):
    return {pid for _, pids in loader for pid in pids.tolist()} - {0}


def test_only_the_training_loaders_of_the_tried_data_sets_get_workers():
    def job(rank):
        with torch.no_grad():
            validating = workers_of(DataLoader(Where()))
        assert not applied.in_effect
        return [
            len(found)
            for found in (validating, workers_of(DataLoader(Other())), workers_of(DataLoader(Where())))
        ]

    assert in_processes(job, {"num_workers": 2}, datasets=["Where"]) == [[0, 0, 2]]


def test_no_workers_also_drops_the_options_that_need_them():
    def job(rank):
        return workers_of(
            DataLoader(Where(), num_workers=2, persistent_workers=True, prefetch_factor=4, timeout=9)
        )

    assert in_processes(job, {"num_workers": 0}) == [set()]


def test_persistent_workers_keep_the_shuffle_and_restart_for_a_changed_data_set():
    def job(rank):
        torch.manual_seed(0)
        loader, orders, pids = DataLoader(Where(), 4, shuffle=True, num_workers=1), [], []
        for epoch in range(4):
            loader.dataset.offset = 100 * (epoch >= 2)
            batches = list(loader)
            orders.append([indices.tolist() for indices, _ in batches])
            pids.append(int(batches[0][1][0]))
        return orders, [pids.index(pid) for pid in pids]

    ((orders, started),) = in_processes(job, {})
    assert started == [0, 1, 2, 3]
    assert in_processes(job, {"persistent_workers": True}) == [(orders, [0, 0, 2, 2])]


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.rare = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, inputs, both):
        return self.shared(inputs) + (self.rare(inputs) if both else 0)


@pytest.mark.parametrize("how", ["plain", "clipped", "unused", "closure"])
def test_skipped_reductions_give_the_same_weights_even_where_an_update_comes_early(how):
    def job(rank):
        torch.manual_seed(0)
        model = DistributedDataParallel(Branches(), find_unused_parameters=how == "unused")
        optimizer, reductions = torch.optim.SGD(model.parameters(), 0.1), []
        torch.manual_seed(rank)

        def backward():
            model(torch.randn(2, 4), how != "unused" or rank == 0).square().sum().backward()
            reductions.append(model.require_forward_param_sync)

        for passes in (3, 3, 2, 1, 5, 3):
            for _ in range(passes - (how == "closure")):
                backward()
            if how == "clipped":
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(backward if how == "closure" else None)
            optimizer.zero_grad()
        return torch.cat([one.flatten() for one in model.parameters()]).tolist(), sum(reductions)

    (plain, before), _ = in_processes(job, {}, 2)
    (first, after), (second, _) = in_processes(job, {"reduce_every": 3}, 2)
    assert first == second == pytest.approx(plain, rel=1e-4, abs=1e-5)
    assert (before, after) == (17, 10 if how == "closure" else 8)


def test_a_trial_counts_the_usual_passes_to_an_update_exactly(tmp_path):
    def job(rank):
        from scaleguard.tune.job import applying

        model = DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(31):
            model(torch.ones(1)).sum().backward()
            with torch.no_grad():
                model(torch.ones(1))
            if step % 8 == 0:
                optimizer.step()
        applying.run_begins(Setting(trainer="torch", models=[model]))
        applying.run_ends()

    in_processes(job, {}, 2, notes=tmp_path)
    assert [rank.passes_an_update for rank in read_notes(tmp_path, 2).ranks] == [8, 8]


def test_ddp_gets_its_options_however_the_script_passes_its_own():
    settings = {
        "find_unused_parameters": False,
        "broadcast_buffers": False,
        "bucket_cap_mb": 2,
        "gradient_as_bucket_view": True,
        "compressed_gradients": True,
    }

    def job(rank):
        model = DistributedDataParallel(
            torch.nn.Linear(1, 1), None, None, 0, True, find_unused_parameters=True
        )
        model(torch.tensor([1 / 3])).sum().backward()
        options = model.find_unused_parameters, model.broadcast_buffers, model.gradient_as_bucket_view
        return options, model.bucket_bytes_cap, model.module.weight.grad.item(), set(applied.in_effect)

    in_16_bits = torch.tensor(1 / 3).half().item()
    assert in_processes(job, settings, 2) == [((False, False, True), 2**21, in_16_bits, set(settings))] * 2


def test_garbage_is_collected_at_updates_and_workers_collect_as_usual():
    def job(rank):
        usual, generations = gc.get_threshold(), []
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
        optimizer.step()
        gc.callbacks.append(lambda phase, info: phase == "start" and generations.append(info["generation"]))
        for _ in range(6):
            [[] for _ in range(5000)]
            optimizer.step()
        in_training = generations[:]
        (in_worker,) = DataLoader([0], num_workers=1, collate_fn=lambda _: gc.get_threshold())
        return in_training, tuple(in_worker) == usual

    assert in_processes(job, {"gc_every": 3}) == [([1, 1, 2, 1, 1, 2], True)]


def test_changes_to_a_single_step():
    settings = {
        "anomaly_detection": False,
        "fused_optimizer": True,
        "gradient_checkpointing": False,
        "mixed_precision": True,
    }

    def job(rank):
        from torch.utils.checkpoint import checkpoint

        model, inside = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()), []
        model[1].register_forward_hook(lambda _, inputs, output: inside.append(output.dtype))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        with torch.autograd.set_detect_anomaly(True):
            detects = torch.is_anomaly_enabled()
            output = checkpoint(model, torch.ones(2, requires_grad=True), use_reentrant=True)
            output.sum().backward()
        optimizer.step()
        return detects, bool(optimizer.defaults["fused"]), inside, output.dtype

    assert in_processes(job, {}) == [(True, False, [torch.float32] * 2, torch.float32)]
    assert in_processes(job, settings) == [(False, True, [torch.bfloat16], torch.float32)]


def test_only_the_whole_model_is_compiled():
    def job(rank):
        compiled = []
        torch.compile = lambda call: compiled.append(call.__self__) or call
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        for _ in range(2):
            torch.nn.MSELoss()(model(torch.ones(2)), torch.ones(2)).backward()
        return compiled == [model]

    assert in_processes(job, {"compile": True}) == [True]

"""Which evidence leads to which proposal, and what each trainer's user is told to write."""

from pathlib import Path

import pytest

from scaleguard.records.facts import Device, Loader, Machine
from scaleguard.records.splitting import FP32, Flops
from scaleguard.tune.agenda import Agenda
from scaleguard.tune.change import DDP, LOADER, all_changes
from scaleguard.tune.edits import edits_for
from tests.support.simulated import Job
from tests.tune.test_search import seen, starved

pytestmark = pytest.mark.untimed

SLOW_LINK = {"comm_ms": 60, "gradient_bytes": 80 * 2**20}


def proposed(job, **notes):
    agenda = Agenda(())
    agenda.learn_from(seen(job, **notes), {})
    return {name: value for one in agenda.waiting for name, value in one.settings.items()}, set(
        agenda.promising
    )


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (Job(2), {}),
        (starved(), {"num_workers": 3}),
        (starved().facts(machine=Machine(host_cores=2)).computing(), {"num_workers": 2}),
        (
            Job(2, epoch_steps=10).add("data", 300, steps=slice(0, None, 10)).facts(loader=Loader(workers=2)),
            {"persistent_workers": True},
        ),
        (Job(2).counters(anomaly_detection=True), {"anomaly_detection": False}),
        (
            Job(2).collect_garbage(90, [0], slice(0, None, 7)).collect_garbage(90, [1], slice(3, None, 7)),
            {"gc_every": 100},
        ),
        (
            Job(2, comm_ms=20, accumulate=4, reduce_every=1),
            {"reduce_every": 4, "gradient_as_bucket_view": True},
        ),
        (
            Job(2, **SLOW_LINK).counters(bucket_bytes=(2**20,) * 80),
            {"bucket_cap_mb": 10, "gradient_as_bucket_view": True},
        ),
        (Job(2, **SLOW_LINK).counters(bucket_bytes=(10 * 2**20,) * 8), {"gradient_as_bucket_view": True}),
    ],
)
def test_the_diagnosis_chooses_the_changes(job, expected):
    assert proposed(job, passes_an_update=4)[0] == expected


def test_a_gpu_has_changes_of_its_own():
    job = Job(1, phases_ms={"to_device": 10}).facts(device=Device(kind="cuda"), loader=Loader(workers=2))
    job.counters(flops=Flops(own=1e9, precision=FP32))
    assert proposed(job) == ({"pin_memory": True}, {"mixed_precision", "tf32", "compile"})
    assert proposed(job, pins_memory=True)[0] == {}


@pytest.mark.parametrize(
    ("trainer", "name", "text", "line"),
    [
        (
            "torch",
            "find_unused_parameters",
            "DistributedDataParallel(model, find_unused_parameters=False)",
            3,
        ),
        (
            "lightning",
            "find_unused_parameters",
            "Trainer(strategy=DDPStrategy(find_unused_parameters=False))",
            2,
        ),
        ("lightning", "persistent_workers", "persistent_workers=False on the DataLoader", 3),
        ("transformers", "persistent_workers", "dataloader_persistent_workers=False in TrainingArguments", 1),
    ],
)
def test_an_edit_points_at_the_call_that_takes_the_option(tmp_path, monkeypatch, trainer, name, text, line):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "train.py"
    script.write_text("arguments = Seq2SeqTrainingArguments()\ntrainer = L.Trainer()\ntrainer.fit()\n")
    places = dict.fromkeys((DDP, LOADER), (str(script), 3))
    (edit,) = edits_for({name: False}, seen(Job(2).facts(trainer=trainer), places=places))
    assert (edit.text, edit.place) == (text, f"train.py:{line}")


def test_the_manual_lists_every_change():
    manual = (Path(__file__).parents[2] / "docs" / "tuning.md").read_text()
    assert [name for name in all_changes() if f"| `{name}`" not in manual] == []

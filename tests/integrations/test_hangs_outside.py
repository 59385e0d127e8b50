"""Real jobs that hang before training or after it, and those that only look so."""

import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from scaleguard import read_report
from tests.support.automatic import switch_on
from tests.support.guilty import Guilty
from tests.support.jobs import EVERY_LOOP, Delay, Job, hang_in, run_job, started
from tests.support.leftovers import leftovers
from tests.support.ranks import Ranks, free_port
from tests.support.trainers import build

TIMEOUT_S = 1


def job(trainer, **fields):
    return Job(
        trainer,
        **{"steps": 6, "forward_ms": 1, "backward_ms": 1, "options": {"hang_timeout": TIMEOUT_S}} | fields,
    )


def wait_for_download(*_, **__):
    time.sleep(600)


def assert_names_the_line(hang, output):
    line = wait_for_download.__code__.co_firstlineno + 1
    assert f"wait_for_download (test_hangs_outside.py:{line})" in hang["message"]
    assert hang["code"][0] == hang["code"][0] | {
        "function": "wait_for_download",
        "file": __file__,
        "line": line,
    }
    assert output.count("critical [hang]") == 1


def hang_of(ranks, folder):
    def output():
        return "".join(ranks.output(rank) for rank in range(len(ranks.processes)))

    hang = ranks.wait_for(lambda: hang_in(folder))
    ranks.wait_for(lambda: "[hang]" in output())
    assert all(process.is_alive() for process in ranks.processes)
    return hang, output()


def lightning_stuck_in(rank, job, output_dir, hook, call, culprit):
    training = build(job, rank, output_dir)
    module, batches = training.module, torch.utils.data.DataLoader(range(2))
    for name in ("validation_step", "test_step", "predict_step"):
        setattr(type(module), name, lambda *_: None)
    setattr(type(module), hook, wait_for_download if rank == culprit else lambda *_, **__: None)
    training.arguments |= {"limit_val_batches": 2, "num_sanity_val_steps": 2 * (call == "sanity")}
    if call in ("fit", "sanity"):
        training.fit()
    else:
        getattr(training.pl.Trainer(**training.arguments), call)(module, batches)
    dist.barrier()


@pytest.mark.parametrize(
    ("hook", "call", "culprit", "stage"),
    [
        ("setup", "fit", 1, "setup"),
        ("prepare_data", "fit", 0, "prepare_data"),
        ("validation_step", "sanity", 1, "the sanity check"),
        ("validation_step", "validate", 0, "validate"),
        ("test_step", "test", 1, "test"),
        ("predict_step", "predict", 1, "predict"),
        ("on_train_end", "fit", 1, "the code after training"),
    ],
)
def test_lightning(hook, call, culprit, stage, tmp_path):
    with started(job("lightning"), tmp_path, lightning_stuck_in, hook, call, culprit) as ranks:
        hang, output = hang_of(ranks, tmp_path)
    assert (hang["ranks"], hang["evidence"]["kind"], hang["evidence"]["stage"]) == (
        [culprit],
        "stuck-rank",
        stage,
    )
    assert_names_the_line(hang, output)
    assert read_report(tmp_path).findings[0].message == hang["message"]


def stuck_around_training(rank, job, output_dir, when):
    from ignite.engine import Engine, Events

    training = build(job, rank, output_dir)
    stuck = wait_for_download if rank == job.world_size - 1 else lambda *_: None
    if when in ("STARTED", "COMPLETED"):
        training.engine.add_event_handler(Events[when], stuck)
    training.fit()
    Engine(stuck).run([0]) if when == "evaluator" else stuck()
    dist.barrier()


@pytest.mark.parametrize(
    ("trainer", "size", "when"),
    [
        ("ignite", 2, "STARTED"),
        ("ignite", 1, "COMPLETED"),
        ("ignite", 2, "evaluator"),
        ("plain", 2, "afterwards"),
    ],
)
def test_ignite_and_a_plain_loop(trainer, size, when, tmp_path):
    with started(job(trainer, world_size=size), tmp_path, stuck_around_training, when) as ranks:
        hang, output = hang_of(ranks, tmp_path)
    assert hang["ranks"] == [1] * (size - 1)
    assert_names_the_line(hang, output)


def meeting(rank, trainer, folder):
    if trainer == "lightning":
        build(job(trainer), rank, folder).fit()
    elif trainer == "ignite":
        from scaleguard.integrations.ignite import ScaleGuardHandler

        _handler = ScaleGuardHandler(output_dir=folder, hang_timeout=TIMEOUT_S)
    else:
        switch_on(folder, hang_timeout=TIMEOUT_S)
    dist.init_process_group("gloo")


def alone(**variables):
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "RANK": 0, "WORLD_SIZE": 2} | variables


@pytest.mark.parametrize(
    ("trainer", "size", "variables", "missing", "said"),
    [
        ("plain", 2, {"WORLD_SIZE": 3}, [2], "the launcher has started 2 processes"),
        ("ignite", 1, {"RANK": 1, "NODE_RANK": 1}, [0], "no rank 0"),
        (
            "lightning",
            1,
            {
                "SLURM_JOB_ID": 7,
                "SLURM_NTASKS": 2,
                "SLURM_NTASKS_PER_NODE": 1,
                "SLURM_PROCID": 0,
                "SLURM_LOCALID": 0,
                "SLURM_NODEID": 0,
                "LOCAL_WORLD_SIZE": 1,
            },
            [1],
            "not started by srun",
        ),
    ],
)
def test_the_rendezvous(trainer, size, variables, missing, said, tmp_path):
    with Ranks(
        meeting, size, trainer, tmp_path, group=False, env=variables if size > 1 else alone(**variables)
    ) as ranks:
        hang, output = hang_of(ranks, tmp_path)
    assert (hang["evidence"]["kind"], hang["ranks"]) == ("rendezvous", missing)
    assert said in hang["message"] and ".py:" in hang["message"] and output.count("critical [hang]") == 1


def quiet_around_training(rank, job, output_dir):
    """Idles before and after it downloads, evaluates and computes alone while the other rank waits."""
    from ignite.engine import Engine

    training = build(job, rank, output_dir)
    time.sleep(2 * TIMEOUT_S)
    for _ in range(50 * (rank == 0)):
        with open("download", "ab") as file:
            file.write(bytes(50_000))
        time.sleep(0.05)
    dist.barrier()
    training.fit()
    if rank == 0:
        Engine(lambda *_: time.sleep(0.05)).run(range(50))
        Guilty("rebuild_mask", 3000)()
    dist.barrier()
    time.sleep(2.5 * TIMEOUT_S)


@pytest.mark.serial
def test_idling_and_other_work_are_no_hang(tmp_path):
    result = run_job(job("ignite"), tmp_path, quiet_around_training)
    assert "[hang]" not in "".join(result.output) and len(list(tmp_path.iterdir())) == 1


def slow_setup(rank, job, output_dir):
    training = build(job, rank, output_dir)
    type(training.module).setup = lambda *_, **__: time.sleep(3.5 * TIMEOUT_S * rank)
    return training.run()


def test_a_hang_that_ends_leaves_only_the_real_run(tmp_path):
    result = run_job(job("lightning"), tmp_path, slow_setup)
    began, ended = (text for rank in (0, 1) for text in result.warnings(rank) if "[hang]" in text)
    assert "Rank 1" in began and "Progress resumed" in ended and len(list(tmp_path.iterdir())) == 1
    assert result.report.wall_time_s["setup"] > 3.5 * TIMEOUT_S


@pytest.mark.parametrize("trainer", EVERY_LOOP)
def test_a_rank_that_is_stuck_on_its_loader_shows_the_workers_stack(trainer, tmp_path):
    delay = Delay("data", ranks=(1,), start=4, action=wait_for_download)
    with started(job(trainer, workers=1, delays=(delay,)), tmp_path) as ranks:
        hang, output = hang_of(ranks, tmp_path)
    assert (hang["ranks"], hang["phase"]) == ([1], "data") and "Stack of a loader worker of rank 1" in output
    assert_names_the_line(hang, output)


class SlowSamples(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        Guilty("query_database", 350 * (24 <= index < 32))()
        return super().__getitem__(index)


def slow_loader(rank, job, output_dir):
    training = build(job, rank, output_dir)
    data, collate = SlowSamples(*training.loader.dataset.tensors), training.loader.collate_fn
    training.loader = torch.utils.data.DataLoader(data, 8, collate_fn=collate, num_workers=job.workers)
    return training.run()


@pytest.mark.parametrize(("trainer", "workers"), [("lightning", 1), ("ignite", 0)])
def test_a_loader_that_still_yields_is_not_hung(trainer, workers, tmp_path):
    result = run_job(replace(job(trainer), world_size=1, workers=workers), tmp_path, slow_loader)
    assert result.report.steps == 6 and "[hang]" not in result.output[0]


def threads_after_the_group(rank, job, output_dir):
    build(job, rank, output_dir).run()
    time.sleep(TIMEOUT_S)
    dist.barrier()
    dist.destroy_process_group()
    deadline = time.monotonic() + 20
    while leftovers() and time.monotonic() < deadline:
        time.sleep(0.1)
    return leftovers()


def test_the_lookout_ends_with_the_process_group(tmp_path):
    assert run_job(job("ignite"), tmp_path, threads_after_the_group).ranks == [[], []]

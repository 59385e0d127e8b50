"""The job computes the same with ScaleGuard as without, and nothing of ScaleGuard outlives the run."""

import copy
import io
import json
import os
import pickle
import random
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from scaleguard import read_report
from tests.support.jobs import TRAINERS, Delay, Job, run_job
from tests.support.leftovers import leftovers
from tests.support.ranks import run_ranks
from tests.support.trainers import build

both_trainers = pytest.mark.parametrize("trainer", TRAINERS)
QUICK = {"steps": 12, "forward_ms": 1, "backward_ms": 1}


def collectives():
    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace_json", None)
    entries = json.loads(dump()).get("entries", []) if dump else []
    return [(entry["profiling_name"], entry["input_sizes"]) for entry in entries]


def train_with_and_without(rank, job, output_dir):
    outcomes = []
    for guarded in ((), None):
        random.seed(0), np.random.seed(0)
        before = len(collectives())
        trained = build(replace(job, guarded=guarded), rank, output_dir).run()
        states = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        outcomes.append((trained.weights, states, collectives()[before:]))
    return outcomes, leftovers(), trained.report


@both_trainers
def test_weights_random_state_and_collectives_are_the_same(trainer, tmp_path):
    job = Job(
        trainer, epochs=2, batch_norm=True, synced_bytes=4, data="shuffled", options={"sinks": None}, **QUICK
    )
    results = run_ranks(train_with_and_without, 2, job, tmp_path, env={"TORCH_FR_BUFFER_SIZE": 4000})
    for (without, with_), left, _ in results:
        assert with_ == without
        assert len(without[2]) >= 48 or not hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json")
        assert left == ["scaleguard-lookout"]  # It watches for a hang for as long as the process group lives.
    assert results[0][2].steps == 24


def copy_midway(rank, job, output_dir):
    seen = {}

    def save():
        model = training.model if job.trainer == "ignite" else training.network
        plan, training.network.plan = training.network.plan, None
        saved = io.BytesIO()
        torch.save(model, saved)
        seen["copy"] = copy.deepcopy(model)
        training.network.plan = plan
        seen["saved"] = saved.getvalue()
        pickle.dumps(training.guard.__getstate__() | {"log": None, "log_dict": None})
        seen["installed"] = leftovers()

    training = build(
        replace(job, delays=(Delay("callbacks", start=6, stop=7, action=save),)), rank, output_dir
    )
    report = training.run().report
    hooks = [module._forward_hooks | module._forward_pre_hooks for module in seen["copy"].modules()]
    return b"scaleguard" in seen["saved"], any(hooks), seen["installed"], report


@both_trainers
def test_the_model_saves_and_copies_during_the_run(trainer, tmp_path):
    mentioned, hooked, installed, report = run_ranks(copy_midway, 2, Job(trainer, **QUICK), tmp_path)[0]
    assert not mentioned and not hooked and report.steps == 12
    assert (
        "backward" in installed and "scaleguard-watch" in installed
    )  # so an empty `leftovers()` means something


def resume(rank, job, output_dir):
    first = build(job, rank, output_dir)
    first.fit()
    second = build(replace(job, epochs=3), rank, output_dir)
    if job.trainer == "ignite":
        second.engine.load_state_dict(first.engine.state_dict())
        second.fit()
    else:
        first.trainer.save_checkpoint(output_dir / "last.ckpt")
        second.fit(ckpt_path=output_dir / "last.ckpt")
    return first.guard.report, second.guard.report


@both_trainers
def test_a_second_fit_from_a_checkpoint_starts_clean(trainer, tmp_path):
    first, second = run_ranks(resume, 2, Job(trainer, **QUICK), tmp_path)[0]
    assert (first.steps, second.steps) == (12, 24) and first.run_dir != second.run_dir
    assert [rank.steps for rank in second.ranks] == [24, 24]


class UsersError(Exception):
    pass


def raise_it():
    raise UsersError("mine")


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def fail(rank, job, output_dir):
    outcomes = []
    for guarded in ((), None):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            build(replace(job, guarded=guarded), rank, output_dir).fit()
            outcomes.append(None)
        except BaseException as error:
            outcomes.append((type(error), error.args))
        dist.barrier()
    return outcomes, leftovers()


@both_trainers
@pytest.mark.parametrize(("action", "phase"), [(raise_it, "forward"), (press_ctrl_c, "callbacks")])
def test_an_exception_comes_through_and_the_steps_before_it_are_kept(trainer, action, phase, tmp_path):
    job = Job(trainer, delays=(Delay(phase, 20, start=9, action=action),), **QUICK)
    for (without, with_), left in run_ranks(fail, 2, job, tmp_path):
        assert with_ == without and left == []
        assert without or action is press_ctrl_c  # which older versions of Lightning swallow themselves
    report = read_report(tmp_path)
    assert [rank.steps for rank in report.ranks] == [9, 9]
    assert "Ended in an exception on " in report.verdict


@pytest.mark.timed
@pytest.mark.parametrize(("trainer", "rank"), [("lightning", 0), ("ignite", 1)])
def test_on_one_rank_only_it_says_so_and_blames_nobody(trainer, rank, tmp_path):
    job = Job(trainer, steps=12, guarded=(rank,), delays=(Delay("data", 30, ranks=(1 - rank,)),))
    result = run_job(job, tmp_path)
    [warning] = result.warnings(rank)
    assert "[missing-ranks]" in warning and f"from rank {1 - rank} " in warning
    assert result.ranks[rank].returned_at - result.ranks[rank].ended_at < 5
    if rank == 0:
        assert [finding.rule for finding in result.report.findings] == ["missing-ranks"]
        assert result.report.ranks[0].phases_ms["wait"] is None and result.report.steps == 12

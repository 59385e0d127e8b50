"""Which simulated runs are one job, and which never are."""

import pytest

from scaleguard import read_goodput
from scaleguard.measure.facts.program import command_checksum
from tests.goodput.support import START, attempt, ended

pytestmark = pytest.mark.untimed

FINISHED = {"ending": {}}


def under(**variables):
    return {"change": lambda job: job.facts(launcher=variables)}


def pod(name):
    return {"change": lambda job: job.facts([0], host=name).facts(launcher={"KUBERNETES": "1"})}


def torchrun(restarts):
    return under(TORCHELASTIC_RUN_ID="none", TORCHELASTIC_RESTART_COUNT=str(restarts))


def slurm(job, **more):
    return under(SLURM_JOB_ID=str(job), **more)


# Each gives the steps and the options of an earlier run, and of a later one.
ONE_JOB = {
    "resumed by hand with other arguments": ((0, 50), {}, (40, 90), {"command": 2}),
    "resumed without a count": ((0, 50), {"has_count": False}, (40, 90), {"has_count": False, "command": 2}),
    "resumed from a checkpoint that was not seen": ((0, 50), {"save_every": 99}, (40, 90), {}),
    "resumed from a save at its very end": ((0, 40), {"has_marks": False}, (40, 90), {"command": 2}),
    "the same without a count": (
        (0, 40),
        {"has_marks": False, "has_count": False},
        (40, 90),
        {"has_count": False},
    ),
    "resumed with other shards": ((0, 50), {}, (40, 90), {"world_size": 4, "lineage": {"first_weights": 5}}),
    "continued after its time was up": ((0, 45), FINISHED, (40, 90), {}),
    "requeued without a count after it left in order": (
        *((0, 45), slurm(7) | FINISHED | {"has_count": False, "has_marks": False}),
        *((40, 90), slurm(7, SLURM_RESTART_COUNT="1") | {"has_count": False}),
    ),
    "rolled back": ((0, 70), {}, (20, 90), {}),
    "restarted by torchrun": ((0, 15), torchrun(0), (0, 50), torchrun(1) | {"seed": 1}),
    "restarted by an agent that did not count it": (
        *((0, 15), torchrun(0) | {"lineage": {"launched": START}}),
        *((0, 50), torchrun(0) | {"lineage": {"launched": START}, "seed": 1}),
    ),
    "requeued": ((0, 15), slurm(7), (0, 50), slurm(7, SLURM_RESTART_COUNT="1") | {"seed": 1}),
    "in a new pod": ((0, 15), pod("train-0-x7k2p"), (0, 50), pod("train-0-b9m4q") | {"seed": 1}),
    "the same computation again": ((0, 15), {}, (0, 50), {}),
    "killed before its first step": ((0, 0), {}, (0, 50), {"seed": 1}),
}
TWO_JOBS = {
    "run twice": ((0, 50), FINISHED, (0, 50), {}),
    "begun anew beside a checkpoint": ((0, 50), {}, (0, 50), {}),
    "another seed": ((0, 15), {}, (0, 50), {"seed": 1}),
    "other arguments": ((0, 15), {}, (0, 50), {"command": 2}),
    "another learning rate": ((0, 15), {}, (0, 50), {"lineage": {"first_rate": 0.1}}),
    "stopped by Ctrl-C": ((0, 15), {"ending": ended("KeyboardInterrupt", 0, 1)}, (0, 50), {}),
    "another script": ((0, 50), {}, (40, 90), {"script": "other.py"}),
    "another name": ((0, 50), {}, (40, 90), {"name": "other"}),
    "another model": ((0, 50), {}, (40, 90), {"change": lambda job: job.facts(model={"parameters": 7})}),
    "another job's checkpoint": ((0, 50), {}, (40, 90), {"training": "b"}),
    "a step that it never reached": ((0, 50), {}, (500, 550), {}),
    "a branch off a finished job": ((0, 100), FINISHED, (40, 90), {}),
    "a branch with other arguments": ((0, 70), {}, (20, 90), {"command": 2}),
    "fine-tuned": ((0, 40), FINISHED, (40, 90), {"lineage": {"first_count": 0}}),
    "fine-tuned without a count": (
        (0, 40),
        FINISHED | {"has_count": False},
        (40, 90),
        {"has_count": False, "command": 2},
    ),
    "two pods of an indexed sweep": ((0, 15), pod("sweep-0"), (0, 50), pod("sweep-1") | {"seed": 1}),
    "two pods of a queue": (
        (0, 15),
        pod("q-x7k2p"),
        (0, 50),
        pod("q-b9m4q") | {"lineage": {"first_rate": 0.1}},
    ),
    "no count, another seed": ((0, 50), {"has_count": False}, (0, 50), {"has_count": False, "seed": 1}),
    "two steps of one allocation": ((0, 15), slurm(7), (0, 50), slurm(7) | {"seed": 1}),
    "two launches of torchrun": ((0, 15), torchrun(0), (0, 50), torchrun(0) | {"seed": 1}),
    "another command that torchrun restarted": ((0, 15), torchrun(0), (0, 50), torchrun(1) | {"command": 2}),
    "both begun with a warm-up update": ((1, 15), {}, (1, 50), {"training": "b"}),
    "side by side": ((0, 300), {}, (40, 90), {}),
}


@pytest.mark.parametrize("case", ONE_JOB | TWO_JOBS)
def test_two_runs(case, tmp_path):
    steps, options, later_steps, later_options = (ONE_JOB | TWO_JOBS)[case]
    attempt(tmp_path, 0, *steps, **options)
    later = attempt(tmp_path, 200, *later_steps, **later_options)
    job = read_goodput(tmp_path)
    assert len(job.attempts) == 1 + (case in ONE_JOB) and job.attempts[-1].run_dir == str(later)
    assert any("1 other run" in note for note in job.notes) == (case in TWO_JOBS)


@pytest.mark.parametrize("told_apart_by", ["weights", "command"])
def test_a_sweep_whose_jobs_take_turns(told_apart_by, tmp_path):
    runs = {"a": [], "b": []}
    for at, (name, first) in enumerate([("a", 0), ("b", 0), ("a", 40), ("b", 40), ("b", 80), ("a", 80)]):
        options = {"has_marks": False, "command": ord(name)} if told_apart_by == "command" else {}
        runs[name].append(str(attempt(tmp_path, 100 * at, first, first + 50, training=name, **options)))
    assert [one.run_dir for one in read_goodput(tmp_path).attempts] == runs["a"]
    assert [one.run_dir for one in read_goodput(runs["b"][0]).attempts] == runs["b"]


def test_the_newest_job_is_found_by_its_start_and_not_by_its_folders_name(tmp_path):
    attempt(tmp_path, 0, 0, 30, ending={})
    attempt(tmp_path, 100, 0, 50).rename(tmp_path / "best")
    assert read_goodput(tmp_path).attempts[0].steps == 50


@pytest.mark.parametrize(
    ("arguments", "is_same"),
    [
        ("--lr 0.1 --resume", True),
        ("--resume last.pt --lr 0.1", True),
        ("--lr 0.1 --resume_from_checkpoint=out/checkpoint-500", True),
        ("--lr 0.1 --ckpt_path last", True),
        ("--lr 0.1 +trainer.resume=true", True),
        ("--lr 0.2", False),
        ("--lr 0.1 --resume seed=2", False),
        ("--lr 0.1 --data resumes.csv", False),
    ],
)
def test_a_command_is_the_same_when_it_asks_to_resume(arguments, is_same):
    assert (command_checksum(arguments.split()) == command_checksum(["--lr", "0.1"])) == is_same

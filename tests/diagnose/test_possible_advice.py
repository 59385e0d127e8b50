"""A fix names only what this job can set, in its own trainer's words, and nothing that is in force."""

import re

import pytest

from scaleguard.present.view import run_words
from scaleguard.records.facts import DataParallelUse
from scaleguard.records.phases import PHASES
from scaleguard.records.stacks import Frame, Period, Profile, StackTime
from tests.support.simulated import Job

pytestmark = pytest.mark.quick

WORDS = {
    "lightning": ("Trainer(", "Lightning"),
    "transformers": ("TrainingArguments",),
    "ignite": ("idist.", "Ignite"),
    "accelerate": ("Accelerator(", "accelerator.", "accelerate launch", "ParallelKwargs"),
    "fabric": ("Fabric", "fabric."),
    "torch": (),
}
JOBS = {
    "communication-bound": lambda: Job(2, comm_ms=30),
    "redundant-sync": lambda: Job(2, accumulate=4, reduce_every=1),
    "no-gradient-sync": lambda: Job(2, reduce_every=0).facts(model={"parallelism": "none"}),
    "unused-parameter-search": lambda: (
        Job(2).facts(model={"find_unused_parameters": True}).counters(unused_parameters=False)
    ),
    "extra-collectives": lambda: Job(2).collective("DDP's buffer broadcast", 20, "data"),
    "data-parallel": lambda: Job(1).facts(model={"data_parallel": (DataParallelUse(devices=4),)}),
    "idle-devices": lambda: Job(1).facts(device={"visible_gpus": 4}),
    "worker-restart": lambda: (
        Job(2, epoch_steps=10).add("data", 400, steps=slice(0, None, 10)).facts(loader={"workers": 2})
    ),
    "fixed-step-budget": lambda: Job(2).facts(step_budget=1000),
    "debug-mode": lambda: Job(2).counters(anomaly_detection=True),
    "uneven-load": lambda: in_turns(40, 40),
}


def in_turns(*ms):
    job = Job(len(ms))
    for rank, own_ms in enumerate(ms):
        job.add("forward", own_ms, ranks=[rank], steps=slice(rank, None, len(ms)))
    return job


def fix(job, rule):
    return next(finding.fix for finding in job.report().findings if finding.rule == rule)


@pytest.mark.parametrize("rule", JOBS)
def test_a_fix_names_no_other_trainers_setting(rule):
    fixes = {trainer: fix(JOBS[rule]().facts(trainer=trainer), rule) for trainer in WORDS}
    for trainer, text in fixes.items():
        assert not [w for other, words in WORDS.items() for w in words if other != trainer and w in text]
    assert len(set(fixes.values())) > 1


@pytest.mark.parametrize(
    ("trainer", "setting"),
    [
        ("lightning", "Trainer(accumulate_grad_batches=6)"),
        ("transformers", "TrainingArguments(gradient_accumulation_steps=6)"),
        ("torch", "model.no_sync()"),
    ],
)
def test_accumulation_is_advised_as_the_trainer_has_it(trainer, setting):
    assert setting in fix(Job(2, comm_ms=30).facts(trainer=trainer), "communication-bound")


@pytest.mark.parametrize("rule", ["communication-bound", "uneven-load", "redundant-sync"])
def test_no_accumulation_under_manual_optimization(rule):
    assert "accumul" in fix(JOBS[rule](), rule)
    assert "accumul" not in fix(JOBS[rule]().facts(batching={"manual_optimization": True}), rule)


def test_no_accumulation_for_a_rank_that_is_mostly_the_late_one():
    assert "accumul" not in fix(in_turns(20, 70), "uneven-load")


def test_advised_work_fits_an_epoch_and_is_more_than_is_in_force():
    assert "out of reach" in fix(Job(2, comm_ms=90, epoch_steps=10), "communication-bound")
    assert "out of reach" in fix(Job(2, comm_ms=5000), "communication-bound")
    assert "over 8 steps" in fix(Job(2, comm_ms=30, accumulate=4), "communication-bound")


@pytest.mark.parametrize("model", [{"gradient_bytes": 8_000_000}, {"parameters": 2_000_000}])
def test_gradients_that_travel_in_16_bits_are_not_to_be_halved(model):
    assert "16-bit" in fix(Job(2, comm_ms=30), "communication-bound")
    assert "16-bit" not in fix(Job(2, comm_ms=30).facts(model=model), "communication-bound")


def test_threads_and_workers_are_advised_to_fit_the_cores():
    job = Job(2, ranks_per_host=2).facts(machine={"cores": "0-3", "threads": 4}, loader={"workers": 8})
    job.counters(cpu_s=10.0, run_queue_s=4.0, worker_cpu_s=10.0)
    assert "OMP_NUM_THREADS=1 " in (text := fix(job, "cpu-oversubscribed")) and "num_workers=1 " in text
    text = fix(job.facts(environment={"OMP_NUM_THREADS": "1"}), "cpu-oversubscribed")
    assert "torch.set_num_threads(1)" in text and "OMP_NUM_THREADS=1" not in text


def test_no_hook_is_advised_where_the_gradients_have_16_bits_or_ddp_has_a_hook():
    for job in (
        Job(2, comm_ms=30).counters(gradient_bits=16),
        Job(2, comm_ms=30).facts(model={"has_comm_hook": True}),
    ):
        assert "hook" not in fix(job, "communication-bound")
    assert "hook" in fix(Job(2, comm_ms=30).counters(gradient_bits=32), "communication-bound")


def of_varying_length(padding):
    job = Job(2, 200).facts(trainer="transformers")
    lengths = job.random.uniform(10, 100, (200, 2))
    job.input_size[:] = 32 * lengths
    return (
        job.add("forward", lengths).column("padded_tokens", lengths).column("tokens", lengths * (1 - padding))
    )


def test_grouping_by_length_is_advised_only_where_it_is_off():
    under_accelerate = {"sampler": "BatchSamplerShard", "samplers": ("BatchSampler", "LengthGroupedSampler")}
    assert "group_by_length" in fix(of_varying_length(0.4), "uneven-load")
    assert "by length" not in fix(of_varying_length(0.4).facts(loader=under_accelerate), "uneven-load")
    assert "by length" not in fix(of_varying_length(0.03), "uneven-load")


def test_the_share_of_padding_is_given_and_much_of_it_gets_advice():
    much, little = of_varying_length(0.4).report(), of_varying_length(0.03).report()
    lines = [run_words(Job(2).run(), report).figures_line for report in (much, little)]
    assert "40% padding" in lines[0] and "3% padding" in lines[1]
    assert [sum("are padding" in note for note in report.notes) for report in (much, little)] == [1, 0]
    assert Job(2).report().work.padding is None


@pytest.mark.parametrize("cores", [1, 2, 3, 4])
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("cpu_s", [5.0, 9.5])
def test_the_workers_that_one_fix_asks_for_are_not_taken_back_by_the_next(cores, threads, cpu_s):
    def job(workers):
        machine = {"host_cores": cores, "cores": f"0-{cores - 1}", "threads": threads}
        return (
            Job(1).facts(machine=machine, loader={"workers": workers}).add("data", 40).counters(cpu_s=cpu_s)
        )

    asked = re.match(r"Set num_workers=(\d+)", first := fix(job(0), "input-bound"))
    if not asked:
        assert first.startswith("Make each sample cheaper") and cores <= threads
        return
    crowded = job(workers := int(asked[1])).counters(
        run_queue_s=3.0, worker_cpu_s=10.0 * workers, worker_samples=5
    )
    handed_over = job(workers).counters(workers_ahead=1.0)
    assert not [
        one for job in (crowded, handed_over) for one in job.report().findings if "workers=0" in one.fix
    ]


def sampled(job, phase, *frames):
    """The job with every sample of that phase blocked in one stack."""
    stack = StackTime(PHASES.index(phase), tuple(range(len(frames))), 4000, 100, 0, 0, 0, 4)
    return job.set(profiles=dict.fromkeys(range(2), Profile(frames, (Period(6, 55, (stack,)),))))


def test_a_fix_never_starts_in_a_library():
    select, mine = Frame("select", "selectors.py", 415, own=False), Frame("upload", "train.py", 7)
    waits_for_workers = sampled(Job(2).add("data", 80).facts(loader={"workers": 2}), "data", select)
    assert "select" not in fix(waits_for_workers, "input-bound")
    assert "Start at" not in fix(sampled(Job(2).add("checkpoint", 80), "checkpoint", select), "slow-callback")
    in_mine = sampled(Job(2).add("checkpoint", 80), "checkpoint", mine, select)
    assert fix(in_mine, "slow-callback").startswith("Start at upload (train.py:7)")


def test_the_function_behind_a_large_other_is_named_even_in_a_library():
    job = sampled(Job(2).add("other", 80), "other", Frame("log", "site-packages/tracker.py", 9, own=False))
    assert job.report().verdict.endswith("is in `other`, 100% of that in log (tracker.py:9).")

"""`slow-start` on simulated launches. Real ones are in `integrations/test_endings.py`."""

import pytest

from scaleguard.analyse.analysis import Analysis
from scaleguard.diagnose.report import make_report
from scaleguard.diagnose.rules.setup.slow_start import FIXES
from scaleguard.records.launch import Launch, StackSeconds
from scaleguard.records.phases import FORWARD
from scaleguard.records.stacks import Frame, Period, Profile, StackTime
from tests.support.simulated import Job

pytestmark = pytest.mark.quick


def slow_start(first, second=None, steps=100, **meta):
    job = Job(2, steps).set(launches={0: first, 1: second or first}, **meta)
    analysis = Analysis(2, job.meta.warmup_steps)
    for block in job.blocks(50):
        analysis.add(block)
    report = make_report(analysis.run(job.meta))
    return report, next((finding for finding in report.findings if finding.rule == "slow-start"), None)


@pytest.mark.parametrize(
    ("launch", "fields"),
    [
        (Launch(setup_s=9), {}),
        (Launch(setup_s=12), {"steps": 1000}),
        (Launch(setup_s=60), {"state": "running"}),
        (Launch(setup_s=60, cut_short=True), {}),
    ],
)
def test_a_start_that_is_short_or_of_a_job_of_unknown_length_is_no_finding(launch, fields):
    assert slow_start(launch, **fields)[1] is None


def test_ordinary_imports_and_the_wait_for_them_are_only_information():
    report, finding = slow_start(Launch(imports_s=11, rendezvous_s=12), Launch(imports_s=11))
    assert finding.severity == "info" and report.healthy


@pytest.mark.parametrize(
    ("launch", "fix"),
    [
        (Launch(imports_s=40, blocked_imports_s=33), "local disk"),
        (Launch(compiling_s=40), "TORCHINDUCTOR_CACHE_DIR"),
        (Launch(imports_s=4, rendezvous_s=40), "at the same time"),
    ],
)
def test_the_fix_is_that_of_the_largest_part(launch, fix):
    _, finding = slow_start(launch)
    assert finding.severity == "critical" and not finding.ranks and fix in finding.fix


def test_a_price_far_below_the_share_of_start_up_is_explained():
    _, finding = slow_start(Launch(imports_s=30, blocked_imports_s=12))
    assert "Up to 12.0 s of that can be saved" in finding.message


def in_function(name, seconds):
    return StackSeconds(frames=(Frame(name, "/code/train.py", 7),), seconds=seconds)


@pytest.mark.parametrize("blocked_s", [0, 25])
def test_the_warm_up_steps_are_not_blamed_for_the_imports(blocked_s):
    launch = Launch(
        imports_s=30, blocked_imports_s=blocked_s, setup_s=0.2, stacks=(in_function("training_step", 8),)
    )
    _, finding = slow_start(launch)
    assert finding.fix == FIXES["imports"] and not finding.code and "training_step" not in finding.message


def test_a_function_is_named_for_what_it_takes_beyond_a_usual_step():
    step = StackTime(
        FORWARD, (0,), ms=95 * 3000, samples=95, in_python=0, interrupted=0, running=4, blocked=0
    )
    profile = Profile((Frame("training_step", "/code/train.py", 9),), (Period(6, 95, (step,)),))
    launch = Launch(setup_s=12, stacks=(in_function("training_step", 15), in_function("build_index", 11)))
    _, finding = slow_start(launch, profiles={0: profile})
    assert [code.function for code in finding.code] == ["build_index"]
    assert finding.fix.startswith("Start at build_index (train.py:7).")


def test_two_large_parts_get_both_fixes_with_the_larger_first():
    launch = Launch(imports_s=40, blocked_imports_s=33, setup_s=20, stacks=(in_function("build_index", 19),))
    assert slow_start(launch)[1].fix.startswith(f"{FIXES['imports']} Start at build_index")


def test_a_rank_that_is_late_for_its_imports_gets_the_fix_for_imports():
    _, finding = slow_start(Launch(imports_s=4, rendezvous_s=40), Launch(imports_s=44, blocked_imports_s=40))
    assert (finding.ranks, finding.fix) == ([1], FIXES["imports"])

"""`slow-start` on simulated launches. Real ones are in `integrations/test_endings.py`."""

import pytest

from scaleguard.analyse.analysis import Analysis
from scaleguard.diagnose.report import make_report
from scaleguard.records.launch import Launch
from tests.support.simulated import Job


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

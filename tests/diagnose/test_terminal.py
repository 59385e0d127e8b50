"""Reports as they are printed."""

import io

import pytest

from scaleguard.live.stalls import stall_alone
from scaleguard.present.console import Console
from scaleguard.present.terminal import print_report
from scaleguard.records.packet import Status
from tests.support.simulated import Job

pytestmark = pytest.mark.quick


def printed(job, width=None):
    file = io.StringIO()
    print_report(Console(file, width), job.run(), job.report())
    return file.getvalue()


def test_verdict_comes_first_and_a_log_keeps_each_message_on_one_line():
    job = Job().add("backward", 40, [1])
    lines = printed(job).splitlines()
    assert lines[0].startswith("ScaleGuard: Critical: straggler on rank 1")
    assert f"  {job.report().findings[0].message}" in lines


@pytest.mark.parametrize("width", [60, 80, 200])
def test_no_figure_is_cut_short_in_a_narrow_terminal(width):
    text = printed(Job(noise=0).add("backward", 1000, [1]), width)
    assert "*1,030.0" in text and max(map(len, text.splitlines())) <= width


def test_a_thousand_ranks_fit_a_screen():
    assert len(printed(Job(1024, 12, ranks_per_host=8).add("data", 40, [700])).splitlines()) < 40


def test_names_stay_text():
    assert r"[red]a\x1b[2J" in printed(Job(1).facts(host="[red]a\x1b[2J"))


def test_stored_hang_shows_its_stacks():
    stall = stall_alone(1, Status(stack=("train.py:3 in step",)), "the store is gone", blames_rank_0=False)
    assert "train.py:3 in step" in printed(Job().set(stalls=(stall,)))

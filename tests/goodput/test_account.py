"""Where the wall time of simulated attempts goes, to the second."""

import json
import math
import shlex
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from scaleguard import ScaleGuardError, read_goodput
from scaleguard.analyse.progress import MAX_POINTS, advanced, working_s_until
from scaleguard.cli import app
from scaleguard.goodput.checkpoints import best_interval_s
from scaleguard.records.launch import DIED, LOST_PEER, SIGTERM, Ending, Launch
from scaleguard.records.lineage import Progress
from tests.goodput.support import START, attempt, ended, stall, three_attempts
from tests.support.browser import MARKUP, WIDTHS, chromium, visit
from tests.support.simulated import Job

SAMPLES = Path(__file__).parents[1] / "storage" / "samples"


def cli(*arguments):
    result = CliRunner().invoke(app, ["goodput", *map(str, arguments)], catch_exceptions=False)
    return result.stdout


@pytest.mark.parametrize("summed_steps", [None, 10, 0])
def test_every_second_has_one_owner_however_old_the_sums_in_the_metadata_are(summed_steps, tmp_path):
    three_attempts(tmp_path, summed_steps=summed_steps)
    job = json.loads(cli(tmp_path, "--json"))
    assert [one["state"] for one in job["attempts"]] == ["killed", "hung", "finished"]
    assert [one["repeated_steps"] for one in job["attempts"]] == [10, 15, 0] and job["repeated_steps"] == 25
    lost = {"repeated": 25, "start_up": 60, "checkpoints": 20, "hangs": 120, "findings": 0, "gaps": 43}
    assert job["lost_s"] == pytest.approx(lost, abs=0.1)
    assert (job["wall_s"], job["goodput"]) == pytest.approx((368, 100 / 368), rel=1e-3)
    assert job["suspect_hosts"] == ["node1"]


def test_without_a_count_the_repeats_are_unknown_and_goodput_is_a_bound(tmp_path):
    three_attempts(tmp_path, has_count=False)
    job = read_goodput(tmp_path)
    assert (len(job.attempts), job.repeated_steps, job.lost_s["repeated"]) == (3, None, None)
    assert "Goodput is at most 34%" in cli(tmp_path)


def test_a_count_that_the_checkpoint_did_not_restore_does_not_make_every_step_a_repeat(tmp_path):
    attempt(tmp_path, 0, 0, 50)
    attempt(tmp_path, 100, 40, 100, lineage={"first_count": 0})
    job = read_goodput(tmp_path)
    assert (len(job.attempts), job.repeated_steps) == (2, None)


@pytest.mark.parametrize(("save_every", "repeated"), [(20, 15), (999, None)])
def test_a_new_start_with_other_weights_is_known_only_if_the_jobs_checkpoints_show(
    save_every, repeated, tmp_path
):
    for at, last in enumerate((15, 50)):
        requeued = partial(Job.facts, launcher={"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(at)})
        attempt(tmp_path, 100 * at, 0, last, seed=at, save_every=save_every, change=requeued)
    assert read_goodput(tmp_path).repeated_steps == repeated


def test_going_back_behind_several_attempts_repeats_steps_of_each(tmp_path):
    for at, first, last in ((0, 0, 50), (100, 40, 70), (200, 20, 90)):
        attempt(tmp_path, at, first, last)
    assert [one.repeated_steps for one in read_goodput(tmp_path).attempts] == [30, 30, 0]


def test_repeated_steps_are_priced_at_their_own_pace(tmp_path):
    attempt(
        tmp_path, 0, 0, 59, ignore=("slowdown",), change=lambda j: j.add("forward", 2000, steps=slice(40, 59))
    )
    attempt(tmp_path, 200, 40, 60)
    assert read_goodput(tmp_path).lost_s["repeated"] == pytest.approx(57, abs=0.1)


def test_steps_that_a_kill_left_unrecorded_count_where_a_checkpoint_or_a_peer_shows_them(tmp_path):
    attempt(tmp_path / "saved", 0, 0, 37)
    attempt(tmp_path / "saved", 100, 40, 60)
    job = read_goodput(tmp_path / "saved")
    assert (job.repeated_steps, job.useful_s) == (0, pytest.approx(60, abs=0.1))
    attempt(tmp_path / "seen", 0, 0, 45, endings=(Ending(how=DIED, ranks=(1,), step=49),))
    attempt(tmp_path / "seen", 100, 40, 60)
    job = read_goodput(tmp_path / "seen")
    assert (job.repeated_steps, job.lost_s["repeated"]) == (8, pytest.approx(8, abs=0.1))


def test_a_straggler_costs_findings_time_and_a_slow_checkpoint_or_start_is_not_counted_twice(tmp_path):
    attempt(tmp_path, 0, 0, 200, ending={}, save_every=5, change=lambda job: job.add("forward", 500, [1]))
    job = read_goodput(tmp_path)
    assert (job.useful_s, job.lost_s["checkpoints"]) == pytest.approx((200, 160), rel=0.03)
    assert job.lost_s["findings"] == pytest.approx(100, rel=0.05)
    attempt(tmp_path, 1000, 0, 15, ending={}, launches={0: Launch(setup_s=20)})
    assert read_goodput(tmp_path).useful_s == pytest.approx(15, abs=0.1)


def test_a_hang_that_ended_by_itself_is_counted_once(tmp_path):
    stuck = {"stalls": stall(1, resumed_after_s=300), "stalled_s": 300}
    attempt(tmp_path, 0, 0, 99, ending={}, **stuck, change=lambda job: job.add("forward", 3e5, [1], [50]))
    job = read_goodput(tmp_path)
    assert (job.useful_s, job.lost_s["hangs"]) == pytest.approx((99, 300), abs=1)


def test_the_launchers_own_start_counts_once(tmp_path):
    for at, first in ((0, 0), (100, 40)):
        attempt(tmp_path, at, first, first + 50, lineage={"launched": START - 7})
    assert [one.seconds["start_up"] for one in read_goodput(tmp_path).attempts] == [27, 20]


SURVIVORS = (Ending(how=DIED, ranks=(1,), step=1), Ending(how=LOST_PEER, ranks=(2, 3), step=1))
FAULTS = {
    "dies": ({"ending": ended(DIED, 3)}, ["node3"]),
    "hangs": ({"stalls": stall(2, 4)}, ["node2"]),
    "has a CUDA error": ({"ending": ended("a CUDA error", 1)}, ["node1"]),
    "is slow": ({"change": lambda job: job.add("backward", 600, [2])}, ["node2"]),
    "is a pod's": ({"ending": ended(DIED, 3), "change": lambda job: job.facts([3], node="rack7")}, ["rack7"]),
    "is outlived": ({"endings": SURVIVORS, "change": lambda job: job.facts([1], host="node0")}, ["node0"]),
    "may have been ended by its launcher": (
        {"ending": ended(DIED, 1), "change": lambda job: job.facts([1], host="node0")},
        [],
    ),
    "is preempted": ({"ending": ended(SIGTERM, 0, 1)}, []),
    "has a bug": ({"ending": ended("KeyError", 0)}, []),
    "fails with all others": ({"ending": ended("RuntimeError", 0, 1, 2, 3)}, []),
    "is slow on the only host": (
        {"change": lambda job: job.add("backward", 600, [2]).facts(host="node0")},
        [],
    ),
    "hangs on the only host": ({"stalls": stall(2, 4), "change": lambda job: job.facts(host="node0")}, []),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_host_is_a_suspect_only_once_it_has_been_at_fault_twice(fault, tmp_path):
    options, suspects = FAULTS[fault]
    attempt(tmp_path, 0, 0, 50, world_size=4, **options)
    assert read_goodput(tmp_path).suspect_hosts == []
    attempt(tmp_path, 200, 40, 90, world_size=4, **options)
    assert read_goodput(tmp_path).suspect_hosts == suspects


def test_a_crash_that_comes_back_at_the_same_step_blames_no_host(tmp_path):
    for at, first in ((0, 0), (100, 40)):
        attempt(tmp_path, at, first, 50, ending=ended("RuntimeError", 1))
    assert read_goodput(tmp_path).suspect_hosts == []


@pytest.mark.parametrize(("save_s", "between_s"), [(5, 86_400), (60, 3600), (600, 3600)])
def test_no_other_interval_loses_less(save_s, between_s):
    def wall_time(interval_s):  # for a second of work, where failures come at random
        return between_s * np.expm1((interval_s + save_s) / between_s) / interval_s

    best = wall_time(np.geomspace(1, between_s, 10_000)).min()
    assert wall_time(best_interval_s(save_s, between_s)) == pytest.approx(best, rel=1e-4)


def test_the_interval_comes_from_the_jobs_own_saves_and_failures(tmp_path):
    three_attempts(tmp_path)
    advice = read_goodput(tmp_path).checkpoints
    assert (advice.save_s, advice.between_failures_s) == pytest.approx((4, 145 / 2), abs=0.1)
    assert advice.best_interval_steps == pytest.approx(math.sqrt(2 * 4 * 72.5) - 3, abs=1)
    attempt(tmp_path, 1000, 0, 50, ending={}, command=2)
    assert read_goodput(tmp_path).checkpoints is None


def test_the_sums_stay_small_and_exact_enough_in_a_long_run():
    progress = Progress()
    for block in Job(1, 20_000, noise=0).add("data", 49, steps=slice(15_000, None)).blocks(40):
        progress = advanced(progress, block)
    assert len(progress.points) <= MAX_POINTS
    assert progress.working_s - working_s_until(progress, 18_000) == pytest.approx(2000 * 0.098, rel=0.01)


def test_a_damaged_attempt_is_named_and_the_rest_is_read(tmp_path):
    three_attempts(tmp_path)
    first = min(tmp_path.iterdir())
    (first / "run.json").write_text("{")
    job = read_goodput(tmp_path)
    assert len(job.attempts) == 2 and str(first) in job.notes[0] and "from step 40" in job.notes[-1]
    (tmp_path / "empty").mkdir()
    with pytest.raises(ScaleGuardError, match="holds no ScaleGuard run"):
        read_goodput(tmp_path / "empty")


@pytest.mark.parametrize(
    "sample", sorted(path.parent for path in SAMPLES.rglob("run.json")), ids=lambda path: path.name
)
def test_the_runs_of_released_versions_have_a_goodput(sample):
    job = read_goodput(sample)
    assert 0 <= job.goodput <= 1 and job.useful_s + sum(filter(None, job.lost_s.values())) == pytest.approx(
        job.wall_s, abs=0.01
    )


def test_the_page_and_the_command_keep_a_hosts_name_as_text(tmp_path):
    three_attempts(tmp_path / "runs", host=MARKUP, name=MARKUP)
    text = cli(tmp_path / "runs", "--html", tmp_path / "page.html")
    assert shlex.split(text.partition("out: ")[2].splitlines()[0]) == ["sbatch", f"--exclude={MARKUP}"]
    with chromium() as browser:
        for viewport, scheme in zip(WIDTHS.values(), ("light", "dark"), strict=True):
            with visit(
                browser, (tmp_path / "page.html").as_uri(), viewport=viewport, color_scheme=scheme
            ) as seen:
                seen.page.wait_for_selector("#attempts .bars")
                assert "2: hung" in seen.page.locator("#attempts .ytick").all_text_contents()
                assert MARKUP in seen.page.inner_text("article") and not (seen.errors or seen.outside)
                assert seen.page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]

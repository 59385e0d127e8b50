import time

import pytest
from msgspec.structs import replace

from scaleguard import read_report
from scaleguard.diagnose.hangs import explain
from scaleguard.live.announcer import Announcer
from scaleguard.live.stalls import Stalls, stall_alone, stall_of
from scaleguard.present.terminal import finding_text
from scaleguard.records.packet import Status
from scaleguard.records.stacks import Frame
from tests.support.simulated import Job
from tests.support.updates import hung

pytestmark = pytest.mark.quick

HOSTS = {rank: f"node{rank // 2}" for rank in range(4)}


def status(**changes):
    usual = {
        "step": 12,
        "phase": "backward",
        "collective": "all_reduce",
        "idle_s": 30.0,
        "stack": ("loop", "backward"),
    }
    return Status(**usual | changes)


def explain_hang(statuses, silent, hosts, absent=()):
    return explain(stall_of(statuses, silent, absent), hosts)


def hang(changed, silent=(), world_size=4, **usual):
    statuses = {rank: changed.get(rank, status(**usual)) for rank in range(world_size) if rank not in silent}
    return explain_hang(statuses, silent, HOSTS)


def kind_and_ranks(finding):
    return finding.evidence["kind"], finding.ranks


@pytest.mark.parametrize("rank", [0, 3])
def test_rank_stuck_in_its_loader(rank):
    finding = hang({rank: status(phase="data", collective=None, stack=("loop", "read_shard"))})
    assert (*kind_and_ranks(finding), finding.phase) == ("stuck-rank", [rank], "data")
    assert f"Rank {rank} ({HOSTS[rank]}) is stuck in its own loader" in finding.message
    assert "wait in all_reduce, during backward, at step 12" in finding.message
    assert [len(stack["ranks"]) for stack in finding.evidence["stacks"]] == [1, 3]
    assert f"Stack of rank {rank}, innermost last:\n  loop\n  read_shard" in finding_text(finding)


def test_on_gpus_the_rank_whose_device_has_nothing_left_is_the_stuck_one():
    on_its_host = status(phase="forward", collective=None, runs_ahead=True)
    for waiting in ({"enqueued": 42}, {"collective": None, "device_stuck": True}):
        assert kind_and_ranks(hang({2: on_its_host}, runs_ahead=True, **waiting)) == ("stuck-rank", [2])


def test_gpus_in_one_collective_blame_nobody_however_far_their_hosts_have_run():
    ahead = status(runs_ahead=True, epoch=1)
    assert kind_and_ranks(hang({2: ahead}, runs_ahead=True)) == ("same-collective", [])


def test_a_gpu_that_is_stuck_in_a_kernel_is_the_culprit():
    finding = hang({1: status(collective=None, runs_ahead=True, device_stuck=True)}, runs_ahead=True)
    assert kind_and_ranks(finding) == ("stuck-rank", [1]) and "GPU kernel" in finding.message


def test_different_collectives_blame_only_a_minority():
    assert kind_and_ranks(hang({0: status(collective="barrier")})) == ("different-collectives", [0])
    assert kind_and_ranks(hang({0: status(collective="barrier")}, world_size=2)) == (
        "different-collectives",
        [],
    )


@pytest.mark.parametrize("short", [status(epoch=1, step=11, collective="barrier"), status(finished=True)])
def test_different_batch_counts(short):
    assert kind_and_ranks(hang({1: short})) == ("batch-counts", [1])


def test_rank_stuck_after_the_others_finished_is_no_matter_of_batch_counts():
    finding = hang({0: status(phase="checkpoint", collective=None)}, finished=True)
    assert kind_and_ranks(finding) == ("stuck-rank", [0])


def test_dead_rank():
    assert kind_and_ranks(hang({}, silent=[2])) == ("silent", [2])


def test_rank_that_raised():
    finding = explain_hang({0: status(), 1: status(finished=True, failed=True)}, [1], HOSTS)
    assert kind_and_ranks(finding) == ("silent", [1]) and "with an exception" in finding.message


@pytest.mark.parametrize("collective", ["all_reduce", None])
def test_ranks_that_cannot_be_seen_rule_out_any_guess(collective):
    finding = explain_hang({0: status(collective=collective)}, [], HOSTS, absent=[1, 2, 3])
    assert kind_and_ranks(finding) == ("unseen-ranks", [])
    assert "ranks 1-3" in finding.message and "network" not in finding.message


def test_all_in_one_collective_points_at_the_network():
    finding = hang({})
    assert kind_and_ranks(finding) == ("same-collective", []) and "network" in finding.message


def test_nobody_waiting_blames_nobody():
    assert kind_and_ranks(hang({}, phase="data", collective=None)) == ("stuck-everywhere", [])
    assert "stuck in its own loader" in hang({}, world_size=1, phase="data", collective=None).message


def test_a_thousand_different_stacks_stay_short_with_the_culprit_first():
    statuses = {rank: status(step=rank, stack=(f"line {rank}",)) for rank in range(1024)}
    finding = explain_hang(statuses | {900: status(collective=None, stack=("mine",))}, [], {})
    assert finding.evidence["stacks"][0] == {"ranks": [900], "frames": ["mine"]}
    assert len(finding_text(finding)) < 2000


def test_survivor_without_rank_0():
    finding = explain(stall_alone(2, status(), "rank 0 does not answer", blames_rank_0=True), {})
    assert finding.ranks == [0] and "Rank 2 waits in all_reduce" in finding.message


def test_hang_leads_the_report_until_progress_resumes():
    job, stuck = Job().add("data", 40, [1]), stall_of(dict.fromkeys(range(4), status()))
    assert [f.rule for f in job.set(stalls=(stuck,)).report().findings] == ["hang", "straggler"]
    report = Job().set(stalls=(replace(stuck, resumed_after_s=45),)).report()
    assert report.healthy and report.findings[0].message.startswith("Progress resumed after 45 s")


def test_a_harmless_skip_is_not_blamed_when_another_rank_runs_out_of_batches():
    ran_out = Status(step=32, epoch=1, collective="barrier")
    skipped = Status(step=33, phase="backward", collective="all_reduce", skipped=1, last_skipped=((0, 9),))
    finding = explain_hang({0: ran_out, 1: skipped}, (), HOSTS)
    assert (finding.ranks, finding.evidence["kind"]) == ([0], "batch-counts")


STUCK = {"phase": "data", "collective": None, "place": Frame("read", "/code/data.py", 9)}


@pytest.mark.parametrize(
    ("finding", "headline"),
    [
        (hang({3: status(**STUCK)}), "hang on rank 3 (node1), in data, at read (data.py:9)"),
        (hang({}, world_size=1, **STUCK), "hang of the whole job (node0), in data, at read (data.py:9)"),
        (hang({}, silent=[2], place=Frame("step", "/code/train.py", 4)), "hang on rank 2 (node1)"),
        (explain(stall_alone(1, status(), "no other rank can be seen", False), HOSTS), "hang"),
    ],
)
def test_the_headline_has_the_host_and_the_line_only_of_those_that_it_is_about(finding, headline):
    assert finding.headline == headline


def test_a_hang_that_goes_on_has_its_time_so_far_and_is_said_once(caplog):
    stalls, announcer, shown = Stalls(), Announcer([]), []
    stalls.begin(stall_of({0: status(), 1: status(**STUCK)}), began=100.0)
    for now in (130.0, 160.0, 1900.0):
        job = Job(2).set(state="running", stalls=stalls.as_of(now))
        announcer.announce(report := job.report(), job.run(), now, final=False)
        shown.append(report.findings[0].message.partition(".")[0])
    assert shown == ["No progress for 30 s", "No progress for 60 s", "No progress for 30 min"]
    assert caplog.text.count("[hang]") == 1


@pytest.mark.parametrize(("silent_s", "least_s", "most_s"), [(20, 80, 120), (3600, 60, 60)])
def test_a_reader_counts_on_from_the_last_record_only_while_the_job_lives(
    tmp_path, silent_s, least_s, most_s
):
    report = read_report(hung().set(heard_at=time.time() - silent_s).write(tmp_path))
    [finding] = (one for one in report.findings if one.is_hang)
    assert least_s <= finding.evidence["idle_s"] <= most_s

import io
import itertools
import json
from collections import defaultdict

import pytest

from scaleguard import ScaleGuardError
from scaleguard.present.trace import last_steps, select_steps, write_trace
from scaleguard.storage.reader import RunFolder
from tests.support.simulated import Job

pytestmark = pytest.mark.untimed


def trace_of(meta, blocks, steps):
    """The metadata, and by rank the steps, each with its phases."""
    file = io.BytesIO()
    write_trace(meta, select_steps(blocks, steps), file)
    events = json.loads(file.getvalue())["traceEvents"]
    ranks = defaultdict(list)
    for event in events:
        if event.get("cat") == "step":
            ranks[event["pid"]].append(event | {"phases": []})
        elif event["ph"] == "X":
            ranks[event["pid"]][-1]["phases"].append(event)
    return [event for event in events if event["ph"] == "M"], ranks


def end(event):
    return event["ts"] + event["dur"]


@pytest.mark.parametrize("accumulate", [1, 4])
def test_phases_tile_their_step_and_ranks_leave_a_reduction_together(accumulate):
    job = Job(3, 40, accumulate=accumulate, noise=0.2).add("callbacks", 25, ranks=[2], name="Plotter")
    _, ranks = trace_of(job.meta, job.blocks(7), range(10, 31))
    for steps in ranks.values():
        assert [step["args"]["step"] for step in steps] == list(range(10, 31))
        for step, following in itertools.pairwise(steps):
            assert end(step) <= following["ts"]
            edges = [step["ts"], *map(end, step["phases"])]
            assert [*(phase["ts"] for phase in step["phases"]), end(step)] == edges
    meetings = [
        [end(p) for step in steps for p in step["phases"] if p["name"] == "comm"] for steps in ranks.values()
    ]
    assert meetings[0] and meetings[0] == meetings[1] == meetings[2]
    assert ranks[2][0]["args"]["Plotter ms"] == 25


def test_the_victim_waits_while_the_culprit_works():
    job = Job(2, 20).add("backward", 40, ranks=[1]).facts([1], host='"<b>\n')
    names, ranks = trace_of(job.meta, job.blocks(), range(10, 11))
    victim, culprit = ({phase["name"]: phase for phase in ranks[rank][0]["phases"]} for rank in (0, 1))
    assert list(victim)[:7] == ["data", "to_device", "forward", "backward", "wait", "comm", "optimizer"]
    assert victim["wait"]["dur"] == pytest.approx(40_000, abs=1500)
    assert end(victim["wait"]) == pytest.approx(end(culprit["backward"]), abs=20)
    assert {"name": 'rank 1 ("<b>\n)'} in [event["args"] for event in names]


def test_a_rank_without_records_has_an_empty_track():
    job = Job(3, 20).set(absent=(1,))
    names, ranks = trace_of(job.meta, job.blocks(), range(1, 21))
    assert sorted(ranks) == [0, 2]
    assert {"name": "rank 1 (no records)"} in [event["args"] for event in names]


@pytest.mark.parametrize(
    ("world_size", "steps", "expected"), [(2, 30, (1, 30)), (2, 250, (151, 250)), (1024, 24, (6, 24))]
)
def test_the_default_range_is_bounded(world_size, steps, expected):
    chosen = last_steps(Job(world_size, steps).blocks(), world_size)
    assert (chosen[0], chosen[-1]) == expected


def test_thinned_steps_leave_gaps_and_cannot_be_asked_for(tmp_path):
    folder = RunFolder(Job(2, 2000).write(tmp_path, cap_bytes=60_000))
    _, ranks = trace_of(folder.meta, folder.blocks(), range(1, 2001))
    kept = {step["args"]["step"] for step in ranks[0]}
    assert len(kept) < 1500
    assert end(ranks[0][-1]) == pytest.approx(2000 * 50_000, rel=0.03)
    lost = min(set(range(1, 2001)) - kept)
    with pytest.raises(ScaleGuardError, match="thinned"):
        list(select_steps(folder.blocks(), range(lost, lost + 1)))

import json
import shutil

import pytest

from scaleguard import read_report
from scaleguard.storage import frames
from scaleguard.storage.documents import compact_json, json_by_rank
from scaleguard.storage.segments import segment_paths
from scaleguard.storage.writer import RunWriter, new_folder
from tests.support.simulated import Job

pytestmark = pytest.mark.quick


def stored_bytes(folder):
    return sum(path.stat().st_size for path in segment_paths(folder))


def test_a_large_jobs_noisy_steps_and_its_report_are_read_back_whole(tmp_path):
    job = Job(256, 40, noise=0.5).add("backward", 40, [7])
    for block in job.blocks():
        raw = frames.encode(block)
        read = frames.decode(frames.read_header(raw), raw[frames.HEADER_BYTES :], 256, block.rows.dtype)
        assert read.rows.tobytes() == block.rows.tobytes() and read.syncs.tobytes() == block.syncs.tobytes()
    for document in (job.meta, job.report()):
        assert json.loads(json_by_rank(document)) == json.loads(compact_json(document))


def test_nothing_is_overwritten(tmp_path):
    assert [new_folder(tmp_path / "logs", "run").name for _ in range(3)] == ["run", "run-2", "run-3"]


@pytest.mark.parametrize("world_size", [1, 2, 64])
def test_under_100_bytes_for_each_rank_and_step(tmp_path, world_size):
    job = Job(world_size, 100, noise=0.5).collective("flag", 0.1)
    for phase, name in (("callbacks", "A"), ("callbacks", "B"), ("validation", None), ("checkpoint", None)):
        job.add(phase, job.random.random(job.samples.shape), name=name)
    assert stored_bytes(job.write(tmp_path)) < 100 * world_size * 100


@pytest.mark.parametrize("accumulate", [1, 4])
def test_old_steps_are_thinned_past_the_cap(tmp_path, accumulate):
    job = Job(2, 6000, accumulate=accumulate).add("backward", 40, [1]).add("forward", 5000, steps=[0])
    folder = job.write(tmp_path, cap_bytes=100_000)
    report, whole = read_report(folder), job.report()
    assert 50_000 < stored_bytes(folder) <= 100_000
    assert (report.steps, report.warmup_steps) == (6000, 5) and "thinned" in report.notes[0]
    assert report.step_ms == pytest.approx(whole.step_ms, rel=0.01)
    assert [(f.ranks, f.cost) for f in report.findings] == [
        ([1], pytest.approx(whole.findings[0].cost, abs=0.01))
    ]


def test_kill_in_the_middle_of_thinning_counts_no_step_twice(tmp_path):
    job = Job(2, 3000)
    writer = RunWriter(new_folder(tmp_path, "run"), 100_000)
    writer.write_meta(job.meta)
    for block in job.blocks():
        before = {path: path.read_bytes() for path in segment_paths(writer.folder)}
        writer.append(block)
        if merged := [path for path in before if not path.exists()]:
            killed = shutil.copytree(writer.folder, tmp_path / "killed")
            (killed / merged[0].name).write_bytes(before[merged[0]])
            assert read_report(killed).steps == block.first_step + len(block.rows)
            return
    pytest.fail("nothing was thinned")


def test_record_that_a_full_disk_cut_short_is_not_buried(tmp_path):
    job = Job(2)
    first, lost, last = job.blocks()
    writer = RunWriter(new_folder(tmp_path, "run"), 2**28)
    writer.write_meta(job.meta)
    writer.append(first)
    with segment_paths(writer.folder)[0].open("ab") as file:
        file.write(frames.encode(lost)[:100])
    writer.append(last)
    report = read_report(writer.folder)
    assert report.steps == 40 and "no records of 20" in report.notes[0]

"""Run folders as kills, disks, editors and users leave them."""

import json
import os
import random
import shutil
from pathlib import Path

import msgspec
import pytest

from scaleguard import ScaleGuardError, read_report
from scaleguard.records.report import Report
from scaleguard.storage import frames
from scaleguard.storage.documents import MAX_JSON_BYTES, read_document
from scaleguard.storage.listing import runs_in
from scaleguard.storage.reader import RunFolder
from scaleguard.storage.segments import read_frames
from tests.support.random_jobs import faulty_job
from tests.support.simulated import Job

pytestmark = pytest.mark.quick

SAMPLE = Path(__file__).parent / "samples" / "format-1"
STEPS = "steps-000001.bin"


@pytest.fixture
def folder(tmp_path):
    return Job(2).add("backward", 40, [1]).facts(host="nœud").write(tmp_path, steps_per_packet=10)


def figures(report):
    return msgspec.structs.replace(report, run_dir=None)


def offsets(path):
    return [offset for offset, _, _ in read_frames(path, None)]


def test_sample_of_format_1_opens_whole():
    report, stored = read_report(SAMPLE), read_document(SAMPLE / "report.json", Report)
    assert (report.steps, report.notes, report.ranks, report.work) == (
        stored.steps,
        [],
        stored.ranks,
        stored.work,
    )
    assert [(f.rule, f.ranks, f.phase) for f in report.findings] == [
        ("straggler", [1], "callbacks"),
        ("slower-than-before", [1], "callbacks"),
        ("extra-collectives", [], "comm"),
    ]
    assert report.findings[0].evidence["callback"] == "Plot"
    # No field of the stored metadata is dropped on reading.
    written = json.loads((SAMPLE / "run.json").read_bytes())
    kept = json.loads(msgspec.json.encode(RunFolder(SAMPLE).meta))
    assert as_far_as_in(kept, written) == written


def as_far_as_in(new, old):
    """`new` without the keys that `old` did not have."""
    if isinstance(old, dict):
        return {name: as_far_as_in(new[name], value) for name, value in old.items()}
    return list(map(as_far_as_in, new, old)) + new[len(old) :] if isinstance(old, list) else new


@pytest.mark.parametrize("seed", range(15))
def test_folder_gives_the_diagnosis_that_the_live_run_gave(tmp_path, seed):
    job = faulty_job(seed)[0]
    live, stored = job.report(), read_report(job.write(tmp_path, steps_per_packet=1 + 3 * seed))
    assert (stored.steps, stored.step_ms) == (live.steps, pytest.approx(live.step_ms))
    assert [(f.rule, f.ranks, f.cost) for f in stored.findings] == [
        (f.rule, f.ranks, pytest.approx(f.cost, abs=0.002)) for f in live.findings
    ]


def test_kill_at_any_byte_loses_only_the_last_record(folder):
    whole, starts = (folder / STEPS).read_bytes(), offsets(folder / STEPS)
    (folder / "report.json").unlink()
    near_edges = {start + shift for start in starts[1:3] for shift in (-1, 0, 1, frames.HEADER_BYTES)}
    for length in {0, *near_edges, *random.Random(0).sample(range(len(whole)), 40)}:
        (folder / STEPS).write_bytes(whole[:length])
        report = read_report(folder)
        assert report.steps == 10 * sum(start <= length for start in starts[1:])
        assert any("cut short" in note for note in report.notes) == (length not in starts)


@pytest.mark.parametrize("kept", [0, 30])
def test_zeros_after_a_power_cut_are_a_torn_end(folder, kept):
    whole, last = (folder / STEPS).read_bytes(), offsets(folder / STEPS)[-1]
    (folder / STEPS).write_bytes(whole[: last + kept] + bytes(4096))
    report = read_report(folder)
    assert report.steps == 50 and "cut short" in report.notes[0]


def test_any_changed_byte_is_named_by_file_and_place(folder):
    whole, starts = (folder / STEPS).read_bytes(), offsets(folder / STEPS)
    chance = random.Random(0)
    for at in [*range(starts[2], starts[2] + frames.HEADER_BYTES), *chance.sample(range(starts[-1]), 100)]:
        (folder / STEPS).write_bytes(
            whole[:at] + bytes([whole[at] ^ chance.randrange(1, 256)]) + whole[at + 1 :]
        )
        place = max(start for start in starts if start <= at)
        with pytest.raises(ScaleGuardError, match=f"{STEPS} is damaged at byte {place}:"):
            read_report(folder)


def test_random_contents_behind_a_valid_checksum_never_give_a_traceback(folder):
    (block, *_), chance = Job(2).add("callbacks", 5, name="Plot").blocks(60), random.Random(0)
    for _ in range(60):
        rows, syncs = block.rows.copy(), block.syncs.copy()
        raw = chance.choice([rows, syncs]).reshape(-1).view("u1")
        for _ in range(6):
            raw[chance.randrange(len(raw))] = chance.choice([0x7F, 0xFF, chance.randrange(256)])
        (folder / STEPS).write_bytes(frames.encode(type(block)(0, rows, syncs, 60)))
        try:
            assert read_report(folder).steps == 60
        except ScaleGuardError as error:
            assert STEPS in str(error)


def test_any_value_anywhere_in_the_metadata_gives_a_report_or_a_message(tmp_path):
    folder = Path(shutil.copytree(SAMPLE, tmp_path / "run"))
    text, chance = (folder / "run.json").read_text("utf-8"), random.Random(0)
    for _ in range(250):
        node = document = json.loads(text)
        while True:
            key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not isinstance(node[key], dict | list) or not node[key] or chance.random() < 0.1:
                break
            node = node[key]
        node[key] = chance.choice([None, 0, -1, 3, 10**30, 1e308, "", "x", [], {}, [0, 0], [[]], True])
        (folder / "run.json").write_text(json.dumps(document))
        try:
            assert read_report(folder).steps == 40
        except ScaleGuardError as error:
            assert "run.json" in str(error)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_saved_again_on_windows_reads_the_same(folder, encoding):
    before = read_report(folder)
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    assert read_report(folder) == before


def test_spaces_accents_and_brackets_in_the_path(folder, tmp_path):
    moved = shutil.copytree(folder, tmp_path / "mes expériences [2]" / "é *")
    assert figures(read_report(moved)) == figures(read_report(moved.parent)) == figures(read_report(folder))


def test_path_that_is_not_utf_8(tmp_path):
    assert read_report(Job().write(tmp_path / os.fsdecode(b"caf\xe9"))).steps == 60


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b'{\n "format": 1,\n "world_size": 2,,\n}', "line 3"),
        (b'{"format": 1, "world_size": 2', "truncated"),
        (b'{"format": 1, "world_size": "two"}', "world_size"),
        (b'{"format": 1, "world_size": 1000000000}', "65536"),
        (b'{"format": 1, "world_size": 3}', "3 ranks"),
        (b'{"format": 1, "world_size": 2, "absent": [2]}', "rank 2"),
        (b'{"format": 1, "world_size": 2, "state": "Finished"}', "state"),
        (b'{"format": 2, "world": {}}', "upgrade"),
        (b'{"format": 1, "world_size": 2, "script": "\xe9"}', "UTF-8"),
        (b'{"x": ' + b"[" * 100_000, "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_metadata(folder, content, cause):
    (folder / "run.json").write_bytes(content)
    with pytest.raises(ScaleGuardError, match=rf"(?s)(?=.*run\.json).*{cause}"):
        read_report(folder)


def test_files_past_the_limits_are_refused_unread(folder):
    header = frames.Header(0, first_step=0, steps=65_535, stands_for=65_535, syncs=2**31)
    (folder / STEPS).write_bytes(frames.frame(header, b""))
    with pytest.raises(ScaleGuardError, match="the limit is"):
        read_report(folder)
    os.truncate(folder / "run.json", MAX_JSON_BYTES + 1)
    with pytest.raises(ScaleGuardError, match="the limit is"):
        read_report(folder)


@pytest.mark.parametrize("name", ["run.json", STEPS])
def test_pipe_in_a_files_place_does_not_block(folder, name):
    (folder / name).unlink()
    os.mkfifo(folder / name)
    with pytest.raises(ScaleGuardError, match="not a plain file"):
        read_report(folder)


def test_what_is_not_a_run(folder, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").touch()
    for name, cause in (
        ("gone", "does not exist"),
        ("empty", "holds no"),
        ("notes.txt", "is a file"),
        ("a\0", "exist"),
    ):
        with pytest.raises(ScaleGuardError, match=cause):
            read_report(tmp_path / name)
    (folder / STEPS).unlink()
    with pytest.raises(ScaleGuardError, match="no step records"):
        read_report(folder)
    (folder / "run.json").unlink()
    with pytest.raises(ScaleGuardError, match=r"run\.json is missing"):
        read_report(folder)


def test_run_without_steps_and_killed_run(tmp_path):
    assert read_report(Job(steps=0).write(tmp_path)).verdict.startswith("Too short")
    assert "was killed" in read_report(Job().set(state="running").write(tmp_path)).notes[0]


def test_damaged_report_and_stray_files_do_not_matter(folder):
    before = read_report(folder)
    (folder / "report.json").write_text("{")
    (folder / "steps-000001 (copy).bin").write_text("x")
    assert read_report(folder) == before


def test_parent_gives_its_newest_run_and_a_file_its_own(tmp_path):
    folders = [Job(1, 1).write(tmp_path) for _ in range(11)]
    chosen = RunFolder(tmp_path)
    assert chosen.path == folders[-1] and "11 runs" in chosen.notices[0]
    assert RunFolder(folders[0] / "report.json").path == folders[0]


@pytest.mark.parametrize("new_name", ["four-hosts", "0001", "2019-baseline", "20270231-999999", "zz"])
@pytest.mark.parametrize("renamed", [0, 1, 2])
def test_runs_are_in_the_order_of_their_start_whichever_is_renamed(tmp_path, new_name, renamed):
    runs = [
        Job(1, 1)
        .set(started="2025-01-01T00:00:00Z", began_at=1735689600 + ms / 1000)
        .write(tmp_path, f"20250101-000000-{ms}abc")
        for ms in (100, 500, 900)
    ]
    runs[renamed] = runs[renamed].rename(tmp_path / new_name)
    assert runs_in(tmp_path) == runs and RunFolder(tmp_path).path == runs[-1]


def test_a_renamed_run_whose_start_cannot_be_read_is_pointed_out(tmp_path):
    good = Job(1, 1).write(tmp_path)
    (Job(1, 1).write(tmp_path, "best") / "run.json").write_text("{")
    chosen = RunFolder(tmp_path)
    assert chosen.path == good and "The start of best cannot be read" in chosen.notices[1]


def test_lost_and_cut_files_before_the_last(tmp_path):
    folder = Job(2, 200).write(tmp_path, cap_bytes=32 * 1500)
    second = folder / "steps-000002.bin"
    os.truncate(second, 100)
    with pytest.raises(
        ScaleGuardError, match=r"steps-000002\.bin is damaged at byte 0: a record is cut short"
    ):
        read_report(folder)
    second.unlink()
    assert "no records of" in read_report(folder).notes[0]


def test_what_format_2_inferred_about_weights_and_data_is_still_reported():
    sample = SAMPLE.with_name("format-2-wrong-training")

    def facts(report):
        return [
            (one.rule, one.severity, one.since_step, one.evidence.get("parameters"))
            for one in report.findings
        ]

    stored = facts(read_document(sample / "report.json", Report))
    assert facts(read_report(sample)) == stored and len(stored) == 3

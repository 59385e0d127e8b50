"""The file of settings, as `tune` writes it and as people edit it."""

import pytest

from scaleguard import ScaleGuardError
from scaleguard.records.tuning import Edit, Tuning
from scaleguard.tune.settings_file import Saved, file_text, read_settings

pytestmark = pytest.mark.untimed

WANTED = Saved({"num_workers": 4, "find_unused_parameters": False}, ["Images"])
CLEAN = 'num_workers = 4\nfind_unused_parameters = false\ndatasets = "Images"\n'


def read(tmp_path, content):
    (path := tmp_path / "tuned.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_settings(path)


def test_what_is_saved_is_read_back_whatever_the_users_names_hold(tmp_path):
    edits = [Edit(change="", text="write this", place="a\nthreads = 9\u2028threads = 8\x1b.py:3")] * 2
    tuning = Tuning(
        verdict="Faster.",
        world_size=1,
        steps=9,
        step_ms=1,
        settings=WANTED.settings,
        datasets=["Images"],
        edits=edits,
    )
    assert read(tmp_path, file_text(tuning)) == WANTED


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "  Num-Workers: '4'  # was 8\n\n\tfind_unused_parameters=False,\n    datasets = ['Images']",
        CLEAN.replace("= 4", "= 4.0#was 8").replace("false", "off").replace('"', "\u201d"),
        CLEAN + "anomaly_detection = true\nfused_optimizer = no\n",
    ],
)
def test_a_file_as_people_type_it_means_the_same(tmp_path, content):
    assert read(tmp_path, content) == WANTED


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("num_worker = 4", "Did you mean num_workers?"),
        ("num_workers = 2.5", "whole number from 0 to 1024, not '2.5'"),
        ("num_workers = nan", "whole number"),
        ("bucket_cap_mb = 1,5", "must be a number"),
        ("pin_memory =", "true or false"),
        ("threads = 1\nTHREADS = 2", "sets threads twice"),
        ("# Mine\nthreads 2", "line 2: expected `name = value`"),
        ("[loader]\nnum_workers = 2", "has a [section]"),
        (b"# caf\xe9\nthreads = 2", "not UTF-8"),
        ("#" * 70_000, "at most 65,536"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_file_is_refused_with_the_cause(tmp_path, content, words):
    with pytest.raises(ScaleGuardError) as refusal:
        read(tmp_path, content)
    assert words in str(refusal.value)

"""What was written against the first release, or by it, still works."""

import json
from pathlib import Path

import msgspec
import pytest

from scaleguard import compare_runs, forecast_scaling, read_report
from scaleguard.storage.reader import RunFolder
from tests.launchers.launching import command
from tests.released.interface import interface
from tests.support.ranks import free_port

HERE = Path(__file__).parent
SAMPLES = HERE.parent / "storage" / "samples"


def test_every_released_name_argument_and_flag_is_still_there():
    assert set((HERE / "interface.txt").read_text().splitlines()) - set(interface()) == set()


def test_a_released_program_runs_unchanged(tmp_path):
    torchrun = "-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}"
    assert "The program works." in command(*torchrun, HERE / "program.py", tmp_path / "logs", cwd=tmp_path)


def holds(kept, written):
    if isinstance(written, dict):
        return all(name in kept and holds(kept[name], value) for name, value in written.items())
    if isinstance(written, list):
        return len(kept) == len(written) and all(map(holds, kept, written))
    return kept == written


@pytest.mark.parametrize("name", ["format-1-ignite", "format-2"])
def test_a_stored_run_opens_whole(name):
    report, stored = read_report(SAMPLES / name), json.loads((SAMPLES / name / "report.json").read_bytes())
    again = msgspec.json.decode(msgspec.json.encode(report))
    for key in ("steps", "step_ms", "samples_per_s", "ranks", "work", "gradient_bytes", "notes", "healthy"):
        assert holds(again[key], stored[key]), key
    for found, was in zip(again["findings"], stored["findings"], strict=True):
        assert all(found[key] == was[key] for key in ("rule", "severity", "ranks", "phase"))
        assert was["cost"] is None or found["cost_low"] <= was["cost"] <= found["cost_high"]
        assert found["cost"] == pytest.approx(was["cost"], abs=0.02)
    meta = msgspec.json.decode(msgspec.json.encode(RunFolder(SAMPLES / name).meta))
    assert holds(meta, json.loads((SAMPLES / name / "run.json").read_bytes()))
    assert forecast_scaling(SAMPLES / name, ranks=[4])


def test_the_two_formats_can_be_compared():
    comparison = compare_runs([SAMPLES / "format-1-ignite", SAMPLES / "format-2"])
    assert [run.world_size for run in comparison.runs] == [2, 2]

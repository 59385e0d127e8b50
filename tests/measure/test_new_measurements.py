"""A new column or sampler is one file: those that the manual shows reach a rule and the run folder."""

import re
from pathlib import Path

import numpy as np

from scaleguard.analyse.series import MAX_READINGS, SeriesBuilder
from scaleguard.diagnose.stored import diagnose_folder
from scaleguard.storage.reader import RunFolder
from tests.support.jobs import Job, run_job, train
from tests.support.tiny import Net, ones

MANUAL = Path(__file__).parents[2] / "docs" / "architecture.md"


def snippet(holding):
    snippets = re.findall(r"^```python\n(.*?)^```", MANUAL.read_text(), re.DOTALL | re.MULTILINE)
    return next(text for text in snippets if holding in text)


def with_the_manuals_files(rank, job, folder):
    from scaleguard.measure import columns, samplers

    for package, base in ((columns, "(StepColumn)"), (samplers, "(Sampler)")):
        (place := Path(f"{package.__name__}-{rank}")).mkdir()
        (place / "new.py").write_text(snippet(base))
        package.__path__.append(str(place.resolve()))
    return train(rank, job, folder)


def test_the_manuals_column_and_sampler_are_stored_with_the_run(tmp_path):
    result = run_job(Job("plain", steps=20), tmp_path, with_the_manuals_files)
    run, _ = diagnose_folder(RunFolder(tmp_path))
    assert not result.faults() and "page_faults" in [column.name for column in run.meta.columns]
    assert run.column("page_faults").shape == (2,) and run.column("page_faults").max() < 10_000
    assert run.series["open_files"].shape[1] == 2 and run.series["open_files"][-1].min() >= 3


def test_a_series_stays_bounded_and_keeps_its_start_and_its_present():
    builder = SeriesBuilder(2)
    for second in range(5000):
        builder.latest = {
            rank: {"seconds": second, "step": second, "bytes": rank * second} for rank in (0, 1)
        }
        builder.keep(second)
    seconds = builder.series()["seconds"][:, 0]
    assert len(seconds) == MAX_READINGS and (seconds[0], seconds[-1]) == (0, 4999)
    assert np.diff(seconds)[-3:].max() <= 5 and np.diff(seconds).max() < 250


def test_the_manuals_trainer_is_measured(tmp_path):
    exec(snippet("(Guard)"), names := {})
    guard, net = names["Measured"](output_dir=tmp_path, sinks=[], summary=False), Net()
    guard.on_start(net, loader := ones(12))
    for batch in loader:
        guard.before_fetch()
        guard.on_batch(batch)
        net(batch).mean().backward()
    guard.on_end(failed=False)
    phases = guard.report.ranks[0].phases_ms
    assert guard.report.steps == 12 and min(phases["forward"], phases["backward"]) > 0

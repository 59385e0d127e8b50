"""Feeds traces of real jobs to the analysis: `python -m tests.benchmarks.traces PATH...`.

A trace is a CSV file, and a folder stands for the files in it. Exits with 1 where a known trace gets another
diagnosis. Other files are only diagnosed.

A straggler trace has the columns step, rank, forward_s and backward_s. The three known ones come from the
sample traces of ByteDance Seed's "Understanding Stragglers in Large Model Training Using What-if Analysis"
(OSDI 2025), one pipeline stage each.

A GPU's timeline has the columns of `tests.support.timelines.Entry`. The two known ones come from the test
data of Meta's HolisticTraceAnalysis.
"""

import argparse
import csv
import sys
from pathlib import Path

import numpy as np

from scaleguard.records.phases import BACKWARD, FORWARD
from scaleguard.records.report import Report
from tests.support.simulated import Job
from tests.support.timelines import Entry, replay

# The warnings that each trace must get, as (rule, ranks).
EXPECTED = {
    "slow-worker.csv": [("straggler", [0])],
    "balanced.csv": [],
    "uneven-sequences.csv": [("uneven-load", [])],
    "a100-two-ranks.csv": [("host-bound", [])],
    "v100-one-rank.csv": [],
}


def diagnose_trace(path: Path) -> Report:
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    return diagnose_timeline(rows) if rows and "stream" in rows[0] else diagnose_ranks(rows)


def diagnose_timeline(rows: list[dict[str, str]]) -> Report:
    timeline = [
        Entry(**{name: float(text or 0) if name.endswith("_us") else text for name, text in row.items()})
        for row in rows
    ]
    return replay(timeline, with_nvml=True)


def diagnose_ranks(rows: list[dict[str, str]]) -> Report:
    """The traces hold compute alone. The ranks are taken to meet after each step's backward."""
    steps, ranks = (
        np.unique([int(row[key]) for row in rows], return_inverse=True)[1] for key in ("step", "rank")
    )
    job = Job(int(ranks.max()) + 1, int(steps.max()) + 1, comm_ms=0)
    if len(set(zip(steps, ranks, strict=True))) != job.steps * job.world_size:
        raise ValueError("not every rank has a row for every step")
    job.own_ms[:] = 0
    for phase, column in ((FORWARD, "forward_s"), (BACKWARD, "backward_s")):
        job.own_ms[steps, ranks, phase] = [1000 * float(row[column]) for row in rows]
    return job.report()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="CSV files, or folders of them")
    given = parser.parse_args().paths
    paths = [file for path in given for file in (sorted(path.glob("*.csv")) if path.is_dir() else [path])]
    if not paths:
        parser.error("there is no CSV file there")
    wrong = 0
    for path in paths:
        try:
            report = diagnose_trace(path)
        except KeyError as error:
            parser.error(f"{path} has no column {error}")
        except (OSError, TypeError, ValueError) as error:
            parser.error(f"cannot use {path}: {error}")
        found = [(finding.rule, finding.ranks) for finding in report.findings if finding.severity != "info"]
        right = found == EXPECTED.get(path.name, found)
        wrong += not right
        mark = "no known cause" if path.name not in EXPECTED else "as expected" if right else "WRONG"
        print(f"{path.name} ({report.world_size} ranks, {report.steps} steps; {mark}): {report.verdict}")
        if report.device_busy is not None:
            print(f"  device_busy is {report.device_busy:.1%}.")
        for finding in report.findings:
            print(f"  {finding.message}")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())

"""Looks for the earlier runs of this job, once and in the background."""

from concurrent.futures import Future
from functools import partial
from pathlib import Path

from ..background import Worker, done_within
from ..records.meta import Baseline, RunMeta
from ..scaling.history import find_baseline
from .faults import Faults
from .options import Options


class History:
    def __init__(self, own_name: str, options: Options, faults: Faults) -> None:
        self._find = partial(
            find_baseline, options.output_dir, named=options.baseline, own_folder=Path(own_name)
        )
        self._warn = partial(faults.warn, "cannot compare this run with earlier ones")
        self._found: Future[Baseline | None] | None = None

    def baseline(self, meta: RunMeta, wait_s: float) -> Baseline | None:
        """The first call starts the search. The result is None until that has found something."""
        if self._found is None:
            worker = Worker("history", self._warn)
            self._found = worker.submit(lambda: self._find(meta))
            worker.stop()
        return (
            self._found.result() if done_within(self._found, wait_s) and not self._found.exception() else None
        )

"""Finds a job's attempts in a folder of runs."""

import itertools
import os
from pathlib import Path

from ..errors import ScaleGuardError
from ..paths import local_path
from ..records import wording
from ..records.goodput import Goodput
from ..records.meta import RunMeta
from ..storage.listing import newest_first, runs_in
from ..storage.reader import RunFolder
from ..storage.writer import META_FILE
from .account import account
from .attempt import Attempt, began_at, read_attempt
from .joining import is_same_program, jobs_of

# During training, the search for earlier attempts ends at the first of these limits.
MAX_FOLDERS, MAX_BYTES = 500, 64 * 2**20


def read_goodput(folder: str | os.PathLike[str]) -> Goodput:
    """The goodput of the newest job in a folder of runs, or of the job that one run is an attempt of."""
    path = local_path(folder)
    is_parent = path.is_dir() and not (path / META_FILE).exists() and runs_in(path)
    named = None if is_parent else RunFolder(path)
    parent = Path(os.path.abspath(named.path)).parent if named else path
    runs, folders, errors = runs_in(parent), {}, []
    for run in runs:
        try:
            opened = RunFolder(run)
            folders[opened] = began_at(opened.meta, run)
        except ScaleGuardError as error:
            errors.append(error)
    if not folders:
        raise errors[0]
    chosen = named or max(folders, key=folders.__getitem__)
    name, attempts = Path(os.path.abspath(chosen.path)).name, []
    for opened in (one for one in folders if is_same_program(one.meta, chosen.meta)):
        try:
            attempts.append(read_attempt(opened))
        except ScaleGuardError as error:
            if opened.path.name == name:
                raise
            errors.append(error)
    jobs = [job for job in jobs_of(attempts) if any(attempt.path.name == name for attempt in job)]
    if not jobs:
        raise errors[0]
    notes = [f"A run cannot be read, and is left out: {error}." for error in errors[: wording.MAX_LISTED]]
    paths = {attempt.path for attempt in jobs[0]}
    notes += [f"{one.path.name}: {notice}" for one in folders if one.path in paths for notice in one.notices]
    if others := len(runs) - len(paths) - len(errors):
        notes.append(
            f"{wording.count(others, 'other run')} in the folder {'is' if others == 1 else 'are'} left out: "
            "no checkpoint, step count or launcher links such a run to this job."
        )
    return account(jobs[0], notes)


def earlier_attempts(own: Attempt, output_dir: Path) -> list[Attempt]:
    """The earlier attempts of the job that `own` belongs to. Folders that cannot be read are skipped."""
    attempts, left_bytes = [own], MAX_BYTES
    for path in itertools.islice(newest_first(output_dir), MAX_FOLDERS):
        try:
            if (
                path.name != own.path.name
                and (left_bytes := left_bytes - (path / META_FILE).stat().st_size) > 0
            ):
                attempts += _if_earlier(RunFolder(path), own.meta)
        except (OSError, ScaleGuardError):
            continue
    return next(job[:-1] for job in jobs_of(attempts) if job[-1] is own)


def _if_earlier(folder: RunFolder, own: RunMeta) -> list[Attempt]:
    is_earlier = is_same_program(folder.meta, own) and began_at(folder.meta, folder.path) < own.began_at
    return [read_attempt(folder)] if is_earlier else []

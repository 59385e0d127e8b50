"""Runs a function in real processes that have settings applied, as those of a command would."""

import multiprocessing

import cloudpickle

from scaleguard.autostart.environment import APPLY, CHECKED, NOTES
from scaleguard.tune.settings_file import Saved
from tests.support.ranks import run_ranks


def in_processes(job, settings, world_size=1, datasets=(), notes=None):
    env = {APPLY: Saved(settings, list(datasets)).to_json()} | ({NOTES: notes, CHECKED: 1} if notes else {})
    return run_ranks(_main, world_size, cloudpickle.dumps(job), env=env)


def _main(rank, job):
    from scaleguard.tune.job import applying

    multiprocessing.current_process().name = "MainProcess"  # A trial's seeds depend on this.
    applying.imported("torch")
    return cloudpickle.loads(job)(rank)

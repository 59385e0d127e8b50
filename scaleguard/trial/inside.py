"""What each Python process of a trial does as it starts, wherever a launcher has put it."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

from ..autostart.environment import TRIAL, UNHELD
from . import remote
from .audit import Audit
from .journal import Journal
from .syscalls import are_changes_held

KEEPER = str(Path(__file__).with_name("keeper.py"))


def protect() -> dict[str, Callable[[ModuleType], None]]:
    """Guards this process's writes, and returns the functions to call on some modules after their import."""
    journal = Journal(Path(os.environ[TRIAL]))
    guards: dict[str, Callable[[ModuleType], None]] = {
        "fsspec.spec": partial(remote.into_fsspec, journal=journal),
        "botocore.client": partial(remote.into_botocore, journal=journal),
        "huggingface_hub.hf_api": partial(remote.into_hub, journal=journal),
    }
    if are_changes_held():
        return guards
    if UNHELD not in os.environ:  # A scheduler's daemon has started this process, so it needs its own keeper.
        del os.environ[TRIAL]
        os.execv(
            sys.executable,
            [sys.executable, KEEPER, str(journal.folder), "-", sys.executable, *sys.orig_argv[1:]],
        )
    (audit := Audit(journal)).install()
    return guards | {"torch": audit.into_torch, "safetensors._safetensors_rust": audit.into_safetensors}

"""Runs as each Python process under `scaleguard run` starts, and waits for it to import torch or a trainer.

That Python may be another one than ScaleGuard's, so this file relies on the standard library alone.
"""

import atexit
import errno
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType

MEASURED = {"torch", "accelerate.data_loader", "transformers.trainer"}
AWAITED = set(MEASURED)
GUARDS: "dict[str, Callable[[ModuleType], None]]" = {}  # in a trial run, by module


def _tell(name: str) -> None:
    if name in GUARDS:
        GUARDS[name](sys.modules[name])
    if name not in MEASURED:
        return
    try:
        importlib.import_module("scaleguard.integrations.automatic").imported(name)
    except Exception as error:
        MEASURED.clear()
        print(
            f"ScaleGuard stays off in {sys.executable}: {error}. Training is not affected.", file=sys.stderr
        )


class _AfterImport:
    """An import hook that finds nothing itself. It calls `_tell` once an awaited module has been run."""

    def find_spec(self, name: str, *_: object) -> "importlib.machinery.ModuleSpec | None":
        if name not in AWAITED:
            return None
        AWAITED.remove(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            AWAITED.add(name)
        if spec is None or spec.loader is None:
            return spec
        loader, run = spec.loader, spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            run(module)
            if getattr(module, "__name__", None) == name and name in AWAITED:
                AWAITED.remove(name)
                vars(loader).pop("exec_module", None)
                _tell(name)

        vars(loader)["exec_module"] = exec_module
        return spec


def _at_exit() -> None:
    if os.environ.get("SCALEGUARD_FIRST_PROCESS") == str(os.getpid()) and importlib.util.find_spec(
        "scaleguard"
    ):
        importlib.import_module("scaleguard.autostart.marker").say_if_nothing_trained()


def _run_the_users_own() -> None:
    """Imports the user's own `sitecustomize`, since Python runs only the first one on its path."""
    here = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _protect_files() -> None:
    """Guards the user's files in a trial run.

    Without ScaleGuard, the process exits unless the kernel does it.
    """
    try:
        GUARDS.update(importlib.import_module("scaleguard.trial.inside").protect())
    except Exception as error:
        try:  # This repeats `trial.syscalls.are_changes_held`, which cannot be imported here.
            os.rmdir("/proc/scaleguard-trial")
        except OSError as answer:
            if answer.errno != errno.EALREADY:
                print(f"ScaleGuard cannot protect your files from {sys.executable}: {error}", file=sys.stderr)
                os._exit(1)
    AWAITED.update(GUARDS)


if __name__ == "sitecustomize":
    if "SCALEGUARD_TRIAL" in os.environ:
        _protect_files()
    sys.meta_path.insert(0, _AfterImport())
    atexit.register(_at_exit)
    _run_the_users_own()

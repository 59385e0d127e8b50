"""The variables that switch ScaleGuard on in a command, and what its processes read back from them."""

import os
from collections.abc import Mapping
from pathlib import Path

# This folder holds nothing but a `sitecustomize`, which Python runs as it starts.
BOOT = str(Path(__file__).with_name("boot"))
STOP_AFTER = "SCALEGUARD_STOP_AFTER"
# In a trial run, this names the journal that preserves the user's files.
TRIAL = "SCALEGUARD_TRIAL"
# This is set in a trial run if the kernel cannot intercept the command's system calls.
UNHELD = "SCALEGUARD_UNHELD"
# This holds the settings to apply, as JSON.
APPLY = "SCALEGUARD_APPLIED"
# In a trial of `tune`, NOTES names the folder for the ranks' notes. CHECKED asks them to record what is
# needed to tell whether two runs train alike.
NOTES, CHECKED = "SCALEGUARD_TRIAL_NOTES", "SCALEGUARD_TRIAL_CHECKED"
OF_TUNE = (APPLY, NOTES, CHECKED)


def switched_on(environ: Mapping[str, str], stop_after_steps: int | None = None) -> dict[str, str]:
    """`environ` for a command in which every process that trains is measured.

    With `stop_after_steps`, each rank ends its run after that many steps past warm-up, and exits with 0.
    """
    others = [path for path in environ.get("PYTHONPATH", "").split(os.pathsep) if path != BOOT]
    paths = [BOOT, *others] if any(others) else [BOOT]
    stop = {} if stop_after_steps is None else {STOP_AFTER: str(stop_after_steps)}
    kept = {name: value for name, value in environ.items() if name not in OF_TUNE}
    return {**kept, "SCALEGUARD": "1", "PYTHONPATH": os.pathsep.join(paths), **stop}


def is_tuned() -> bool:
    """Whether this process has settings to apply, or is part of a trial of `tune`."""
    return APPLY in os.environ


def steps_to_stop_after() -> int | None:
    text = os.environ.get(STOP_AFTER, "")
    return int(text) if text.isdecimal() else None

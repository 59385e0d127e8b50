"""Measures scripts that do not mention ScaleGuard. `scaleguard run` and Fabric's entry point lead here."""

import sys

from scaleguard.autostart.environment import is_tuned

__all__: list[str] = []


def imported(name: str) -> None:
    """Take note that the program has imported a module. Doing so again changes nothing."""
    from . import hooks

    install = {
        "torch": hooks.into_torch,
        "accelerate.data_loader": hooks.into_accelerate,
        "transformers.trainer": hooks.into_transformers,
    }
    if name in sys.modules:
        install[name]()
        if is_tuned():
            from scaleguard.tune.job import applying

            applying.imported(name)

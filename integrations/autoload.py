"""Lightning's entry points. They run for every Trainer in the environment, so this imports nothing heavy."""

import logging
import os


def lightning_callbacks() -> list[object]:
    """The callback, where SCALEGUARD=1 asks for it."""
    if not os.environ.get("SCALEGUARD"):
        return []
    try:
        from scaleguard.live.options import switched

        if not switched():
            return []
        from .lightning.callback import automatic_callback

        return [automatic_callback()]
    except Exception as error:  # it would stop every Trainer from being built
        logging.getLogger("scaleguard").warning("SCALEGUARD is set, but ScaleGuard stays off: %s", error)
        return []

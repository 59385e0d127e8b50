"""Lightning's entry points. They run for every Trainer in the environment, so this imports nothing heavy."""

import logging
import os
import sys


def lightning_callbacks() -> list[object]:
    """The callback, where SCALEGUARD=1 asks for it."""
    if not os.environ.get("SCALEGUARD"):
        return []
    log = logging.getLogger("scaleguard")
    try:
        from scaleguard.live.options import switched, unread_variables

        if not switched():
            for text in unread_variables():
                log.warning("%s", text)
            return []
        from .lightning.callback import automatic_callbacks

        return [*automatic_callbacks(_given_callbacks())]
    except Exception as error:  # it would stop every Trainer from being built
        log.warning("SCALEGUARD is set, but ScaleGuard stays off: %s", error)
        return []


def _given_callbacks() -> list[object]:
    """Those of the Trainer that is being built. Lightning passes a factory nothing, so ask its caller."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name != "on_trainer_init":
        frame = frame.f_back
    trainer = getattr(frame.f_locals.get("self"), "trainer", None)
    return list(getattr(trainer, "callbacks", ()))

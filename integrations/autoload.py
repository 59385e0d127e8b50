"""Lightning's entry points. They run for every Trainer and Fabric, so this imports nothing heavy."""

import logging
import os
import sys


def lightning_callbacks() -> list[object]:
    """The callback, where SCALEGUARD=1 asks for it."""
    try:
        if not _is_switched_on():
            return []
        from .lightning.callback import automatic_callbacks

        return [*automatic_callbacks(_given_callbacks())]
    except Exception as error:  # An exception from here would stop every Trainer from being built.
        _stay_off(error)
        return []


def _given_callbacks() -> list[object]:
    """The callbacks of the Trainer being built, from the call stack: Lightning passes a factory nothing."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name != "on_trainer_init":
        frame = frame.f_back
    trainer = getattr(frame.f_locals.get("self"), "trainer", None)
    return list(getattr(trainer, "callbacks", ()))


def fabric_callbacks() -> list[object]:
    """Under SCALEGUARD=1, a callback that finds the loop as `scaleguard run` does. Fabric runs no loop."""
    return [_FindsTheLoop()] if _is_switched_on() else []


class _FindsTheLoop:
    def __init__(self) -> None:
        try:
            from .automatic import hooks

            hooks.into_torch()
            hooks.expect_training()
        except Exception as error:
            _stay_off(error)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Unpickling calls `__init__` again, so a spawned rank that gets a pickled Fabric is measured too."""
        return _FindsTheLoop, ()


def _is_switched_on() -> bool:
    if not os.environ.get("SCALEGUARD"):
        return False
    from scaleguard.live.options import switched
    from scaleguard.live.unread import unread_variables

    if not switched():
        for text in unread_variables():
            logging.getLogger("scaleguard").warning("%s", text)
    return bool(switched())


def _stay_off(error: Exception) -> None:
    logging.getLogger("scaleguard").warning("SCALEGUARD is set, but ScaleGuard stays off: %s", error)

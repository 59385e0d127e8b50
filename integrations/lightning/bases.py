"""The `Callback` classes of Lightning's two packages. Ours inherits from each one that the program uses."""

import sys

from ..versions import installed, require

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def require_package_of(trainer: object) -> None:
    """Raises if the package of `trainer` is too old. Its Trainer may accept the callback all the same."""
    for name in PACKAGES:
        if any(kind.__module__.startswith(f"{name}.") for kind in type(trainer).__mro__):
            require(name)


def callback_bases() -> tuple[type, ...]:
    """The `Callback` classes of the imported packages, or else of the installed ones.

    Importing takes seconds.
    """
    names = [name for name in PACKAGES if sys.modules.get(name)]
    names = names or [name for name in PACKAGES if installed(name.partition(".")[0])]
    bases, too_old = [], None
    for name in names or PACKAGES[:1]:
        try:
            bases.append(require(name).Callback)
        except ImportError as error:
            too_old = error
    if too_old and not bases:
        raise too_old
    require("torch")
    return tuple(bases)

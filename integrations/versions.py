"""The oldest libraries that ScaleGuard has been run with, and the messages for missing or older ones."""

import importlib.util
import re
from types import ModuleType

# By import name: the oldest version, the distribution, and our extra.
FLOORS = {
    "torch": ((2, 4), "torch", None),
    "lightning.pytorch": ((2, 2), "lightning", "lightning"),
    "pytorch_lightning": ((2, 2), "pytorch-lightning", "pytorch-lightning"),
    "ignite": ((0, 5, 1), "pytorch-ignite", "ignite"),
    "transformers": ((4, 46), "transformers", "transformers"),
}


def require(name: str) -> ModuleType:
    """Import a library, or raise an ImportError that says what to install."""
    floor, distribution, extra = FLOORS[name]
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in (name, name.partition(".")[0]):
            raise
        package = f"'scaleguard[{extra}]'" if extra else distribution
        raise ModuleNotFoundError(
            f"this integration needs {distribution}: pip install {package}", name=error.name
        ) from None
    version = str(getattr(module, "__version__", ""))
    found = tuple(map(int, re.findall(r"\d+", version)[: len(floor)]))
    if found and found < floor:
        oldest = ".".join(map(str, floor))
        raise ImportError(
            f"ScaleGuard needs {distribution} {oldest} or newer, and this is {version}: "
            f"pip install --upgrade '{distribution}>={oldest}'"
        )
    return module


def installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except (ImportError, ValueError):
        return False

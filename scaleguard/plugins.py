"""Finds the rules, columns and samplers, each of which is a file of its own in one folder."""

import importlib
import pkgutil
from types import ModuleType
from typing import Any


def subclasses_in(package: ModuleType, base: type) -> list[Any]:
    """The subclasses of `base` that the modules of `package` and of its packages define."""
    found = []
    for entry in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        module = importlib.import_module(entry.name)
        for value in vars(module).values():
            # Python 3.10 takes `list[int]` for a class, and `issubclass` then raises.
            if isinstance(value, type) and base in value.__mro__ and value.__module__ == module.__name__:
                found.append(value)
    return found

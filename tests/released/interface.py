"""Lists the public names, arguments and flags. `interface.txt` holds those that a released manual shows."""

import importlib
import inspect
import re
import subprocess
import sys

MODULES = [
    "scaleguard",
    *(f"scaleguard.integrations.{name}" for name in ["lightning", "ignite", "tensorboard", "clearml"]),
]


def arguments(path, function):
    for at, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"{path}({name}=)"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{path}({name} at {at})"
        if parameter.default is not parameter.empty:
            yield f"{path}({name} is optional)"


def interface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield (path := f"{module.__name__}.{name}")
            value = getattr(module, name)
            if callable(value) and not name.endswith("Error") and name != "Run":
                yield from arguments(path, value)
            if isinstance(value, type) and not name.endswith("Error"):
                members = {*dir(value), *getattr(value, "__annotations__", ())}
                inherited = [dir(base) for base in value.__mro__ if "scaleguard" not in base.__module__]
                yield from (
                    f"{path}.{member}" for member in members.difference(*inherited) if member[0] != "_"
                )
    for command in ("report", "compare", "forecast", "probe", "explain"):
        text = subprocess.check_output(
            [sys.executable, "-m", "scaleguard", command, "--help"], text=True, timeout=60
        )
        yield from (f"scaleguard {command} {flag}" for flag in re.findall(r"(?m)^\W{1,6}(--[a-z-]+)", text))


if __name__ == "__main__":
    print(*sorted(set(interface())), sep="\n")

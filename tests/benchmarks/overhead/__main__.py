"""Runs the parts of the overhead benchmark that are named, or all of them."""

import argparse
import importlib
import platform
from importlib.metadata import version

import psutil

PARTS = ("steps", "ddp", "collectives", "samplers", "memory", "scale", "commands", "short_fit", "cuda")
# A module named cuda would hide the real one from the scripts beside it.
MODULES = {"cuda": "on_gpu"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS))
    parts = parser.parse_args().parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "pytorch-ignite"))
    print(f"{psutil.cpu_count()} cores, Python {platform.python_version()}, {libraries}")
    for part in parts:
        print(f"\n== {part}", flush=True)
        importlib.import_module(f"{__package__}.{MODULES.get(part, part)}").main()

"""TensorBoard's own `RecordWriter`, loaded without importing its parent packages.

It needs nothing from them. A plain import would run them all the same, and so load every plugin, TensorFlow's
graph formats, absl, and fsspec and boto3 where they are installed. That is 4 MB even without boto3.
"""

import builtins
import importlib
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import tensorboard


def _load_alone(name: str, **given: object) -> ModuleType:
    """Run one of TensorBoard's modules. What it imports from the others is `given`, or else None."""

    def import_(wanted: str, _globals: object, _locals: object, names: Any, level: int) -> object:
        if level or wanted.startswith("tensorboard."):
            return SimpleNamespace(**{one: given.get(one) for one in names})
        return importlib.import_module(wanted)

    module = ModuleType(name)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_}
    SourceFileLoader(name, str(Path(tensorboard.__file__).parent / f"{name}.py")).exec_module(module)
    return module


_CHECKSUM = _load_alone("compat/tensorflow_stub/pywrap_tensorflow").masked_crc32c
RecordWriter = _load_alone("summary/writer/record_writer", masked_crc32c=_CHECKSUM).RecordWriter

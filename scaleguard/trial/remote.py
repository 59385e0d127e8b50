"""Forbids a trial's writes to object stores and model hubs, which no journal could undo."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .journal import Journal

Function = Callable[..., Any]
# Files of these protocols are local, or lead to another file system that is guarded in its turn.
LOCAL_PROTOCOLS = {"file", "local", "memory", "dir", "zip", "tar", "simplecache", "filecache", "blockcache"}
FSSPEC_WRITES = "rm rm_file rmdir mv copy cp_file put put_file pipe pipe_file touch"
S3_READS = ("Get", "Head", "List", "Select", "CreateSession")
HUB_WRITES = (
    "create_commit create_repo create_branch create_tag delete_repo upload_folder upload_large_folder"
)


def into_fsspec(module: ModuleType, journal: Journal) -> None:
    """Forbids writes through fsspec, which Lightning, TensorBoard and distributed checkpoints use."""
    make = module._Cached.__call__

    def make_guarded(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        system = make(kind, *args, **kwargs)
        protocols = (system.protocol,) if isinstance(system.protocol, str) else system.protocol
        if not LOCAL_PROTOCOLS.intersection(protocols) and "open" not in vars(system):
            store = f"{protocols[0]}://"
            for name in FSSPEC_WRITES.split():
                setattr(system, name, _forbidden(journal, store))
            system.open = _for_reading(system.open, _forbidden(journal, store))
        return system

    module._Cached.__call__ = make_guarded


def into_botocore(module: ModuleType, journal: Journal) -> None:
    call = module.BaseClient._make_api_call

    @functools.wraps(call)
    def call_unless_it_writes(client: Any, operation: str, parameters: dict[str, Any]) -> Any:
        if client.meta.service_model.service_name == "s3" and not operation.startswith(S3_READS):
            _forbidden(journal, "s3://")()
        return call(client, operation, parameters)

    module.BaseClient._make_api_call = call_unless_it_writes


def into_hub(module: ModuleType, journal: Journal) -> None:
    """Forbids writes to the Hub.

    The module's functions are replaced too, as they are already bound methods.
    """
    for name in HUB_WRITES.split():
        if hasattr(module.HfApi, name):
            setattr(module.HfApi, name, _forbidden(journal, "the Hugging Face Hub"))
            setattr(module, name, _forbidden(journal, "the Hugging Face Hub"))


def _forbidden(journal: Journal, where: str) -> Function:
    def refuse(*_: Any, **__: Any) -> None:
        raise journal.refuse(f"a write to {where} cannot be undone: have the job save to a local folder")

    return refuse


def _for_reading(original: Function, refuse: Function) -> Function:
    def open_for_reading(path: Any, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
        return (refuse if set(mode) & set("wax+") else original)(path, mode, *args, **kwargs)

    return open_for_reading

"""`scaleguard probe`."""

import importlib.util
import os
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from ..errors import ScaleGuardError


class Backend(str, Enum):
    gloo = "gloo"
    nccl = "nccl"


def probe(
    output: Annotated[
        str | None, typer.Option(metavar="FILE", help="Rank 0 saves the result here, for `forecast --probe`.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    backend: Annotated[Backend | None, typer.Option(help="By default nccl, if every rank has a GPU.")] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for a rank.")] = 60.0,
) -> None:
    """Measure the links between hosts, and name a slow one. Start it on every rank, like a training script:

    \b
    torchrun --nnodes 2 --node-rank 0 --master-addr HOST -m scaleguard probe
    srun scaleguard probe
    """
    if importlib.util.find_spec("torch") is None:
        raise ScaleGuardError("the probe needs PyTorch: install the torch that your job uses")
    from ..present.probe_table import print_probe
    from ..present.terminal import open_console
    from ..probe.launch import read_launch
    from ..probe.run import probe_links
    from ..storage.documents import to_json

    result = probe_links(
        backend=backend.value if backend else None,
        timeout=timeout,
        progress=lambda stage: print(f"scaleguard probe: {stage}", file=sys.stderr, flush=True),
    )
    if read_launch(os.environ).rank != 0:
        return
    failure = None if output is None else _save(output, to_json(result))
    if not json:
        print_probe(open_console(sys.stdout), result)
    if json or failure:
        sys.stdout.flush()
        sys.stdout.buffer.write(to_json(result))
    if failure:
        raise ScaleGuardError(f"cannot write {output}: {failure}. The result is on standard output instead")


def _save(output: str, content: bytes) -> str | None:
    """Returns why it failed, if it did."""
    from ..storage.documents import replace_file

    try:
        path = Path(output).expanduser()
        if path.exists() and not path.is_file():  # a pipe or a device must be written to, never replaced
            path.write_bytes(content)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path.resolve(), content)
    except (OSError, RuntimeError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None

"""`scaleguard probe`."""

import importlib.util
import os
import sys

import click

from ..errors import ScaleGuardError


@click.command()
@click.option("--output", metavar="FILE", help="Rank 0 saves the result here, for `forecast --probe`.")
@click.option("--json", is_flag=True, help="Print the result as JSON.")
@click.option(
    "--backend", type=click.Choice(["gloo", "nccl"]), help="By default nccl, if every rank has a GPU."
)
@click.option(
    "--timeout", metavar="SECONDS", default=60.0, show_default=True, help="How long to wait for a rank."
)
def probe(output: str | None, json: bool, backend: str | None, timeout: float) -> None:
    """Measure the links between hosts, and name a slow one. Start it on every rank, like a training script:

    \b
    torchrun --nnodes 2 --node-rank 0 --master-addr HOST -m scaleguard probe
    srun scaleguard probe
    """
    if importlib.util.find_spec("torch") is None:
        raise ScaleGuardError("the probe needs PyTorch: install the torch that your job uses")
    from ..present.console import Console
    from ..present.probe_table import print_probe
    from ..probe.launch import read_launch
    from ..probe.run import probe_links
    from ..storage.documents import to_json
    from .outputs import open_output, output_path

    path = None if output is None else output_path(output, holds_probe=True)
    result = probe_links(
        backend=backend,
        timeout=timeout,
        progress=lambda stage: print(f"scaleguard probe: {stage}", file=sys.stderr, flush=True),
    )
    if read_launch(os.environ).rank != 0:
        return
    failure = None
    try:
        if path:
            with open_output(path) as file:
                file.write(to_json(result))
    except ScaleGuardError as error:
        failure = error
    if not json:
        print_probe(Console(sys.stdout), result)
    if json or failure:
        sys.stdout.flush()
        sys.stdout.buffer.write(to_json(result))
    if failure:
        raise ScaleGuardError(f"{failure}. The result is on standard output instead")

"""Does in a forked rank, which has imported torch already, what `scaleguard run` does as a process starts."""

import os


def switch_on(output_dir, **options):
    from scaleguard.integrations import automatic

    options = {"output_dir": output_dir, "sinks": "none"} | options
    os.environ["SCALEGUARD"] = "1"
    os.environ.update({f"SCALEGUARD_{name.upper()}": str(value) for name, value in options.items()})
    for name in ("torch", "accelerate.data_loader", "transformers.trainer"):
        automatic.imported(name)

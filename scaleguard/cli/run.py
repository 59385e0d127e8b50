"""`scaleguard run`."""

import os
import sys

import click

from ..errors import ScaleGuardError
from ..records.wording import printable

# A shell gives these statuses for a command that it cannot run, or cannot find.
CANNOT_RUN, NOT_FOUND = 126, 127


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--apply", metavar="FILE", help="Run it with the settings that `scaleguard tune` has saved.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def run(apply: str | None, command: tuple[str, ...]) -> None:
    """Run COMMAND with ScaleGuard on in each process that trains.

    \b
        scaleguard run -- python train.py
        scaleguard run -- torchrun --nproc_per_node=4 train.py

    Options come from variables such as SCALEGUARD_OUTPUT_DIR. Signals, standard output and the exit status
    are the command's own.
    """
    from ..autostart.command import become
    from ..autostart.marker import remove_marker
    from ..live.options import read_options, switched
    from ..live.unread import SAID, unread_variables
    from ..trial.undo import undo_abandoned

    if not command or not command[0]:
        raise ScaleGuardError("run needs a command, as in: scaleguard run -- python train.py")
    options = read_options({})  # A wrong variable is refused now, and not by each rank.
    settings = None if apply is None else _settings(apply)
    unread = list(unread_variables())
    for text in (*unread, *undo_abandoned(options.output_dir)):
        print(printable(f"scaleguard run: {text}"), file=sys.stderr, flush=True)
    if unread:
        os.environ[SAID] = "\n".join(unread)
    if switched() is False:
        idle = "measured or applied" if settings else "measured"
        print(f"scaleguard run: SCALEGUARD=0 is set, so nothing is {idle}.", file=sys.stderr, flush=True)
    try:
        become(command, measured=switched() is not False, settings=settings)
    except OSError as error:
        remove_marker()
        hint = f" Try: scaleguard run -- python {command[0]}" if command[0].endswith(".py") else ""
        print(printable(f"scaleguard run: cannot run {command[0]}: {error.strerror}.{hint}"), file=sys.stderr)
        sys.exit(NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN)


def _settings(file: str) -> str | None:
    """The settings in `file` as JSON, or None where it has none."""
    from ..paths import local_path
    from ..records.tuning import settings_text
    from ..tune.agenda import changes_numbers
    from ..tune.settings_file import read_settings

    saved = read_settings(local_path(file))
    said = f"applying {settings_text(saved.settings)}" if saved.settings else f"{file} changes nothing"
    numbers = ", which changes the numbers" * changes_numbers(saved.settings)
    print(printable(f"scaleguard run: {said}{numbers}."), file=sys.stderr, flush=True)
    return saved.to_json() if saved.settings else None

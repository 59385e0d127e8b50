"""The files that a command writes. None of them may replace a record."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeVar

from ..errors import ScaleGuardError
from ..paths import local_path
from ..present.console import Console
from ..records.links import ProbeResult
from ..storage.documents import read_document, replacing, to_json
from ..storage.reader import is_record

if TYPE_CHECKING:
    from ..present.view import View

Result = TypeVar("Result")


def output_path(text: str, inputs: Iterable[str | Path] = (), holds_probe: bool = False) -> Path:
    """Where the output named `text` goes. Raises ScaleGuardError where that would destroy a measurement.

    `inputs` are the other files that the command uses. A probe's result may replace an earlier one.
    """
    path = local_path(text)
    target = Path(os.path.realpath(path))
    if is_record(target) or is_record(path):
        raise ScaleGuardError(f"{path} is one of the run's own files: choose another name")
    if any(target == Path(os.path.realpath(local_path(other))) for other in inputs):
        raise ScaleGuardError(f"{path} is named twice in this command: choose another name for the output")
    if not holds_probe and _is_probe_result(target):
        raise ScaleGuardError(f"{path} holds the result of a probe: choose another name")
    return path


@contextlib.contextmanager
def open_output(path: Path) -> Iterator[IO[bytes]]:
    """Opens `path` for writing. An existing file is replaced only once the new one is complete."""
    try:
        if path.exists() and not path.is_file():  # A pipe or a device is written to, and never replaced.
            with path.open("wb") as file:
                yield file
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(Path(os.path.realpath(path))) as file:
                yield file
    except OSError as error:
        raise ScaleGuardError(f"cannot write {path}: {error.strerror}") from None


def show(
    result: Result,
    print_text: Callable[[Console, Result], None],
    view: Callable[[Result], "View"],
    json: bool,
    page: Path | None,
) -> None:
    """Prints the result, and then writes its page, so that a failed write does not lose the result."""
    if json:
        sys.stdout.buffer.write(to_json(result))
    else:
        print_text(Console(sys.stdout), result)
    if page:
        from ..present.page import write_page

        with open_output(page) as file:
            write_page(view(result), file)


def _is_probe_result(path: Path) -> bool:
    try:
        read_document(path, ProbeResult)
    except ScaleGuardError:
        return False
    return True

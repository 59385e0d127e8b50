"""JSON files: replaced atomically, and read with errors that name the file and the place."""

import contextlib
import json
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeVar

import msgspec

from ..errors import ScaleGuardError
from ..records.links import PROBE_FORMAT, ProbeResult
from ..records.report import FORMAT

# About ten times the metadata of 4,096 ranks.
MAX_JSON_BYTES = 64 * 2**20

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format: int


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it has been written whole."""
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def replace_file(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def to_json(document: object) -> bytes:
    return msgspec.json.format(compact_json(document), indent=1) + b"\n"


def compact_json(document: object) -> bytes:
    try:
        return msgspec.json.encode(document)
    except UnicodeEncodeError:  # a path or a host name in bytes that are not UTF-8
        text = json.dumps(msgspec.to_builtins(document, str_keys=True), ensure_ascii=False)
        return text.encode(errors="replace")


def json_by_rank(document: msgspec.Struct) -> bytes:
    """Like `compact_json`, but other threads can take the GIL between one rank's item and the next."""

    def encoded(value: object) -> msgspec.Raw:
        return msgspec.Raw(compact_json(value))

    def by_item(value: object) -> object:
        if isinstance(value, dict) and all(isinstance(key, int) for key in value):
            return {key: encoded(item) for key, item in value.items()}
        return list(map(encoded, value)) if isinstance(value, list) else encoded(value)

    return msgspec.json.encode({name: by_item(one) for name, one in msgspec.structs.asdict(document).items()})


def require_plain_file(path: Path) -> int:
    """Returns the file's size. A pipe or a device is refused, since reading it could block for ever."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ScaleGuardError(f"{path} is not a plain file")
    return status.st_size


def read_text(path: Path, max_bytes: int, limit: str) -> str:
    """A file's text, in any encoding that an editor may use. `limit` ends the error for a file too large."""
    try:
        if (size := require_plain_file(path)) > max_bytes:
            raise ScaleGuardError(f"{path} has {size} bytes; {limit}")
        raw = path.read_bytes()
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise ScaleGuardError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ScaleGuardError(f"{path} is not UTF-8 at byte {error.start}: save it as UTF-8") from None


def read_document(path: Path, kind: type[T]) -> T:
    """Read a JSON file with a `format` number."""
    text = read_text(path, MAX_JSON_BYTES, f"the limit is {MAX_JSON_BYTES}")
    if not text.strip():
        raise ScaleGuardError(f"{path} is empty")
    newest = PROBE_FORMAT if kind is ProbeResult else FORMAT
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).format) > newest:
            raise ScaleGuardError(
                f"{path} has format {version}, and this ScaleGuard reads up to {newest}: upgrade ScaleGuard"
            )
        if version < 1:
            raise ScaleGuardError(f"{path} is damaged: there is no format {version}")
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeEncodeError, RecursionError) as error:
        raise ScaleGuardError(f"{path} is damaged{_line(text, error)}: {error}") from None


def _line(text: str, error: Exception) -> str:
    """Turns the byte offset that msgspec gives for a syntax error into a line, as editors count."""
    if found := re.search(r"\(byte (\d+)\)$", str(error)):
        line = text.encode().count(b"\n", 0, int(found[1])) + 1
        return f" in line {line}"
    return " at its end" if "truncated" in str(error) else ""

"""JSON files: replaced atomically, and read with errors that name the file and the place."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from ..errors import ScaleGuardError
from ..records.report import FORMAT

# About ten times the metadata of 4,096 ranks.
MAX_JSON_BYTES = 64 * 2**20

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format: int


def replace_file(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def to_json(document: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"


def read_document(path: Path, kind: type[T]) -> T:
    """Read a JSON file with a `format` number, in any encoding that an editor may have saved it in."""
    try:
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise ScaleGuardError(f"{path} has {size} bytes; the limit is {MAX_JSON_BYTES}")
        raw = path.read_bytes()
        if not raw.strip():
            raise ScaleGuardError(f"{path} is empty")
        text = raw.decode(json.detect_encoding(raw))
        if (version := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise ScaleGuardError(
                f"{path} has format {version}, and this ScaleGuard reads up to {FORMAT}: upgrade ScaleGuard"
            )
        return msgspec.json.decode(text, type=kind)
    except OSError as error:
        raise ScaleGuardError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ScaleGuardError(f"{path} is not UTF-8 at byte {error.start}: save it as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ScaleGuardError(f"{path} is damaged: {error}") from None

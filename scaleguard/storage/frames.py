"""The binary form of a block: a header with a checksum, then the rows, compressed."""

import struct
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..analyse.words import are_sound
from ..records.steps import SYNC, Array, Block

MAGIC = b"SG"
# Magic, payload bytes, first step, steps, steps it stands for, SYNC rows; then a CRC-32 of all.
_FIELDS = struct.Struct("<2sIIHII")
HEADER_BYTES = _FIELDS.size + 4
# No block that ScaleGuard writes comes near this, packed or unpacked.
MAX_FRAME_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Header:
    payload_bytes: int
    first_step: int
    steps: int
    stands_for: int
    syncs: int


def encode(block: Block) -> bytes:
    # The same byte of every row lies together, since those are alike; bytes that are always 0 are left out.
    planes = _planes(block.rows)
    used = planes.any(axis=1)
    body = np.packbits(used).tobytes() + planes[used].tobytes() + _planes(block.syncs).tobytes()
    packer = zlib.compressobj(1, wbits=-15, strategy=zlib.Z_RLE)
    payload = packer.compress(body) + packer.flush()
    header = Header(len(payload), block.first_step, len(block.rows), block.stands_for, len(block.syncs))
    return frame(header, payload)


def frame(header: Header, payload: bytes) -> bytes:
    fields = _FIELDS.pack(
        MAGIC, len(payload), header.first_step, header.steps, header.stands_for, header.syncs
    )
    return fields + zlib.crc32(payload, zlib.crc32(fields)).to_bytes(4, "little") + payload


def read_header(raw: bytes) -> Header:
    """Raises ValueError, saying what is wrong."""
    magic, *fields = _FIELDS.unpack_from(raw)
    header = Header(*fields)
    if magic != MAGIC:
        raise ValueError("no record starts here")
    if header.payload_bytes > MAX_FRAME_BYTES:
        raise ValueError(f"a record claims {header.payload_bytes} bytes; the limit is {MAX_FRAME_BYTES}")
    return header


def is_intact(raw_header: bytes, payload: bytes) -> bool:
    checksum = zlib.crc32(payload, zlib.crc32(raw_header[: _FIELDS.size]))
    return checksum == int.from_bytes(raw_header[_FIELDS.size :], "little")


def decode(header: Header, payload: bytes, world_size: int, row: np.dtype[Any]) -> Block:
    """Raises ValueError, saying what is wrong."""
    cells, sync_bytes = header.steps * world_size, header.syncs * SYNC.itemsize
    mask_bytes = (row.itemsize + 7) // 8
    size = mask_bytes + cells * row.itemsize + sync_bytes
    if size > MAX_FRAME_BYTES:
        raise ValueError(f"a record unpacks to {size} bytes; the limit is {MAX_FRAME_BYTES}")
    try:
        body = np.frombuffer(zlib.decompressobj(wbits=-15).decompress(payload, size + 1), np.uint8)
    except zlib.error as error:
        raise ValueError(f"a record does not unpack ({error})") from None
    used = np.flatnonzero(np.unpackbits(body[:mask_bytes])[: row.itemsize])
    end = mask_bytes + len(used) * cells
    if not cells or header.stands_for < header.steps or len(body) != end + sync_bytes:
        raise ValueError(f"a record does not hold the {world_size} ranks that run.json names")
    planes = np.zeros((row.itemsize, cells), np.uint8)
    planes[used] = body[mask_bytes:end].reshape(len(used), cells)
    rows = np.ascontiguousarray(planes.T).view(row).reshape(header.steps, world_size)
    syncs = np.ascontiguousarray(body[end:].reshape(SYNC.itemsize, header.syncs).T).view(SYNC).reshape(-1)
    sums = np.array([syncs[field] for field in ("calls", "bytes", "comm_ms")])
    if not (are_sound(rows) and np.isfinite(sums).all() and (syncs["row"] < header.steps).all()):
        raise ValueError("a record holds an impossible value, such as a negative time")
    return Block(header.first_step, rows, syncs, header.stands_for)


def _planes(rows: Array) -> Array:
    return np.ascontiguousarray(rows.reshape(-1).view(np.uint8).reshape(-1, rows.dtype.itemsize).T)

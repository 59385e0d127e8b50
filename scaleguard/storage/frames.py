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
# So many rows stay in the processor's cache while each of their bytes is gathered.
CACHED_CELLS = 1024
# A plane (one byte position of all rows) would hardly shrink if PROBED_BYTES evenly spaced bytes of it have
# NOISY_BYTES different values or more.
NOISY_BYTES, PROBED_BYTES = 100, 256
# In a plane shorter than this, looking for noise would take longer than compressing it.
MIN_PROBED_CELLS = 1024


@dataclass(frozen=True)
class Header:
    payload_bytes: int
    first_step: int
    steps: int
    stands_for: int
    syncs: int


def encode(block: Block) -> bytes:
    # The same byte of every row lies together, since those are alike; bytes that are always 0 are left out.
    cells = block.rows.reshape(-1).view(np.uint8).reshape(-1, block.rows.dtype.itemsize)
    used = np.bitwise_or.reduce(cells.view(np.uint32), axis=0).view(np.uint8) != 0
    planes = np.empty((np.count_nonzero(used), len(cells)), np.uint8)
    for start in range(0, len(cells), CACHED_CELLS):
        planes[:, start : start + CACHED_CELLS] = cells[start : start + CACHED_CELLS].T[used]
    payload = _deflated(np.packbits(used).tobytes(), planes, _planes(block.syncs).tobytes())
    header = Header(len(payload), block.first_step, len(block.rows), block.stands_for, len(block.syncs))
    return frame(header, payload)


def _deflated(before: bytes, planes: Array, after: bytes) -> bytes:
    """One deflate stream of all three. Planes of noise are slow to compress, and go in as they are."""
    packer = zlib.compressobj(1, wbits=-15, strategy=zlib.Z_RLE)
    if planes.shape[1] < MIN_PROBED_CELLS:
        return packer.compress(before + planes.tobytes() + after) + packer.flush()
    probed = np.sort(planes[:, np.linspace(0, planes.shape[1] - 1, PROBED_BYTES, dtype=int)], kind="stable")
    noisy = (probed[:, 1:] != probed[:, :-1]).sum(axis=1) >= NOISY_BYTES
    copier, parts = zlib.compressobj(0, wbits=-15), [packer.compress(before)]
    for plane, is_noisy in zip(planes, noisy.tolist(), strict=True):
        if is_noisy:
            # After a full flush, the output ends on a whole byte and nothing refers back to it.
            parts += packer.flush(zlib.Z_FULL_FLUSH), copier.compress(plane), copier.flush(zlib.Z_FULL_FLUSH)
        else:
            parts.append(packer.compress(plane))
    return b"".join([*parts, packer.compress(after), packer.flush()])


def frame(header: Header, payload: bytes) -> bytes:
    fields = _FIELDS.pack(
        MAGIC, len(payload), header.first_step, header.steps, header.stands_for, header.syncs
    )
    return fields + zlib.crc32(payload, zlib.crc32(fields)).to_bytes(4, "little") + payload


def read_header(raw: bytes) -> Header:
    """Parses a record's header. Raises ValueError, saying what is wrong."""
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


def decode(
    header: Header, payload: bytes, world_size: int, row: np.dtype[Any], sync: np.dtype[Any] = SYNC
) -> Block:
    """Unpacks a record into a block. Raises ValueError, saying what is wrong."""
    cells, sync_bytes = header.steps * world_size, header.syncs * sync.itemsize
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
    syncs = np.ascontiguousarray(body[end:].reshape(sync.itemsize, header.syncs).T).view(sync).reshape(-1)
    sums = np.array([syncs[field] for field in sync.names or () if sync[field].kind == "f"])
    if not (are_sound(rows) and np.isfinite(sums).all() and (syncs["row"] < header.steps).all()):
        raise ValueError("a record holds an impossible value, such as a negative time")
    return Block(header.first_step, rows, syncs, header.stands_for)


def _planes(rows: Array) -> Array:
    return np.ascontiguousarray(rows.reshape(-1).view(np.uint8).reshape(-1, rows.dtype.itemsize).T)

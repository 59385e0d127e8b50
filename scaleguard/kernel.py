"""Tells whether two processes run on the same kernel."""

import zlib
from pathlib import Path


def kernel_id(root: Path = Path("/")) -> str:
    """A checksum that changes with each boot. It is empty outside Linux."""
    try:
        return f"{zlib.crc32((root / 'proc/sys/kernel/random/boot_id').read_bytes().strip()):08x}"
    except OSError:
        return ""

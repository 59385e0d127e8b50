"""An event file. torch's SummaryWriter is of no use here: ClearML would log all of it a second time."""

import functools
import os
import re
import socket
import time
from collections.abc import Iterable, Mapping

from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2
from tensorboard.plugins.custom_scalar import layout_pb2

LAYOUT_TAG = "custom_scalars__config__"
CASTAGNOLI = 0x82F63B78


class EventFile:
    """TensorBoard's own writers would cost rank 0 a thread and 13 MB of imports, or all of TensorFlow."""

    def __init__(self, folder: str) -> None:
        path = f"{folder}/events.out.tfevents.{int(time.time()):010d}.{socket.gethostname()}.{os.getpid()}"
        if is_remote(folder):
            from tensorboard.compat.tensorflow_stub.io import gfile

            self._file = gfile.GFile(path, "wb")
        else:
            self._file = open(path, "xb")  # noqa: SIM115
        self._append(event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._write(
            step, [summary_pb2.Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        )

    def markdown(self, step: int, tag: str, text: str) -> None:
        self.blob(step, "text", tag, text.encode())

    def layout(self, categories: Mapping[str, Mapping[str, str]]) -> None:
        """Sets up the Custom Scalars tab: by category and title, the start of the tags in each chart."""
        layout = layout_pb2.Layout()
        for name, charts in categories.items():
            category = layout.category.add(title=name)
            for title, prefix in charts.items():
                category.chart.add(title=title).multiline.tag.append(re.escape(prefix) + ".*")
        self.blob(0, "custom_scalars", LAYOUT_TAG, layout.SerializeToString())

    def blob(self, step: int, plugin: str, tag: str, content: bytes) -> None:
        value = summary_pb2.Summary.Value(tag=tag)
        value.metadata.plugin_data.plugin_name = plugin
        value.metadata.data_class = summary_pb2.DATA_CLASS_TENSOR
        value.tensor.dtype = types_pb2.DT_STRING
        value.tensor.string_val.append(content)
        self._write(step, [value])

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _write(self, step: int, values: Iterable[object]) -> None:
        event = event_pb2.Event(wall_time=time.time(), step=step, summary=summary_pb2.Summary(value=values))
        self._append(event.SerializeToString())

    def _append(self, record: bytes) -> None:
        """In the TFRecord format."""
        length = len(record).to_bytes(8, "little")
        self._file.write(length + _checksum(length) + record + _checksum(record))


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [crc >> 1 ^ (CASTAGNOLI if crc & 1 else 0) for crc in table]
    return table


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as TFRecord has it."""
    crc, table = 0xFFFFFFFF, _crc_table()
    for byte in data:
        crc = table[crc & 0xFF ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def is_remote(folder: str) -> bool:
    """Whether `folder` is a URL such as s3://bucket/logs, as a trainer's log folder may be."""
    return "://" in folder

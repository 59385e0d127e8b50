"""An event file. torch's SummaryWriter is of no use here: ClearML would log all of it a second time."""

import io
import os
import re
import socket
import time
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2
from tensorboard.plugins.custom_scalar import layout_pb2

from .records import RecordWriter

LAYOUT_TAG = "custom_scalars__config__"
# This many bytes of events are buffered while an object store fails. That is hours of a run.
MAX_WAITING_BYTES = 16 * 2**20
# An object store that has never accepted a file gets this many tries, as its address or a key may be wrong.
FIRST_TRIES = 3


class EventFile:
    """A TensorBoard event file. Events are buffered in memory until `flush`.

    An object store cannot append, so there each flush makes a small file of its own. TensorBoard reads the
    files of a folder in the order of their names.
    """

    def __init__(self, folder: str) -> None:
        self._path = (
            f"{folder}/events.out.tfevents.{int(time.time()):010d}.{socket.gethostname()}.{os.getpid()}"
            f".{uuid.uuid4().hex[:6]}"
        )
        self._is_local = not is_remote(folder)
        if self._is_local:
            Path(self._path).touch(exist_ok=False)
        self._parts = self._failures = self._written_bytes = 0
        self._waiting = io.BytesIO()
        self._append(event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2"))

    @property
    def is_deleted(self) -> bool:
        return self._is_local and not os.path.exists(self._path)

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

    def flush(self, last: bool = False) -> None:
        """Write the buffered events, or keep them for the next flush. A brief store outage raises nothing."""
        if not (content := self._waiting.getvalue()):
            return
        if len(content) > MAX_WAITING_BYTES:
            self._waiting = io.BytesIO()  # The buffer is full, so a failed write drops these events.
        if self._is_local:
            with open(self._path, "r+b") as file:
                file.seek(self._written_bytes)  # A full disk may have cut the last write short.
                file.write(content)
            self._written_bytes += len(content)
        else:
            from tensorboard.compat.tensorflow_stub.io import gfile

            # This raises at once where nothing is installed that could write to the URL.
            part = gfile.GFile(f"{self._path}.{self._parts:06d}", "wb")
            try:
                with part:
                    part.write(content)
            except Exception:  # Each store has errors of its own.
                self._failures += 1
                hopeless = not self._parts and self._failures >= FIRST_TRIES
                if last or hopeless or len(content) > MAX_WAITING_BYTES:
                    raise
                return
            self._parts += 1
        self._waiting = io.BytesIO()

    def close(self) -> None:
        self.flush(last=True)

    def _write(self, step: int, values: Iterable[object]) -> None:
        self._append(
            event_pb2.Event(wall_time=time.time(), step=step, summary=summary_pb2.Summary(value=values))
        )

    def _append(self, event: event_pb2.Event) -> None:
        RecordWriter(self._waiting).write(event.SerializeToString())


def is_remote(folder: str) -> bool:
    """Whether `folder` is a URL such as s3://bucket/logs, as a trainer's log folder may be."""
    return "://" in folder

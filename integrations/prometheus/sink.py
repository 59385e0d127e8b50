"""Writes the series to a file for the node exporter, or pushes them to a gateway. It opens no port."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from scaleguard import Sink, Update
from scaleguard.background.requests import is_address, request

JOB = "scaleguard"


class PrometheusSink(Sink):
    def __init__(self, target: str, job_id: str) -> None:
        self._target, self._job_id = target, job_id
        self._is_an_endpoint = is_address(target)
        self._scalars: dict[str, float] = {}

    def write(self, update: Update) -> None:
        import prometheus_client

        from .series import Series

        # An update between two long steps has no new means.
        self._scalars = update.scalars or self._scalars
        registry = prometheus_client.CollectorRegistry()
        registry.register(Series(update, self._scalars, self._job_id, time.time()))
        if self._is_an_endpoint:
            key = {"id": self._job_id}
            prometheus_client.push_to_gateway(self._target, JOB, registry, key, handler=_handler)
            return
        path = self._target
        if os.path.isdir(path):
            path = os.path.join(path, f"{JOB}-{self._job_id}.prom")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        prometheus_client.write_to_textfile(path, registry)


def _handler(
    url: str, method: str, timeout: Any, headers: Sequence[tuple[str, str]], data: bytes
) -> Callable[[], None]:
    return lambda: request(method, url, data, dict(headers))

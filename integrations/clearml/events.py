"""Sends scalars and plots to a task, through the server's own `events.add_batch`.

The SDK's Logger queues events for a process that reads them only every 5 s. A full queue blocks whoever
reports next, which may be the trainer. That process also adds an offset to each iteration, which hides single
values, and which the reporting side cannot always know.
"""

import json
import time
from typing import Any

from clearml.backend_api import Session

from scaleguard import ScaleGuardError

Event = dict[str, Any]

# ClearML knows a single value by this title and iteration.
SINGLE_TITLE, SINGLE_ITERATION = "Summary", -(2**31)
OFFLINE_FILE = "metrics.jsonl"


def scalar(title: str, series: str, value: float, iteration: int) -> Event:
    event = {"metric": title, "variant": series, "iter": iteration}
    return event | {"type": "training_stats_scalar", "value": float(value)}


def single_value(name: str, value: float) -> Event:
    return scalar(SINGLE_TITLE, name, value, SINGLE_ITERATION)


def plot(title: str, series: str, figure: bytes, iteration: int) -> Event:
    """`figure` is plotly's JSON. A plot replaces the one of the same title, series and iteration."""
    return {
        "metric": title,
        "variant": series,
        "iter": iteration,
        "type": "plot",
        "plot_str": figure.decode(),
    }


class Server:
    """A task's server, or its offline session."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self._session = None
        if not task.is_offline():
            # The task's own session shares its connection with every process that was forked since.
            shared = task.session
            self._session = Session(api_key=shared.access_key, secret_key=shared.secret_key, host=shared.host)

    def send(self, events: list[Event]) -> int:
        """Sends `events`, and returns the number of bytes.

        While the server is down, the SDK's session retries.
        """
        if not events:
            return 0
        common = {"task": self._task.id, "timestamp": round(1000 * time.time())}
        lines = [json.dumps(common | event) for event in events]
        if self._session is None:
            with (self._task.get_offline_mode_folder() / OFFLINE_FILE).open("a") as file:
                file.write(f"[{', '.join(lines)}]\n")
        else:
            for response in self._session.send_request_batch("events", "add_batch", data=lines):
                _require_ok(response)
        return sum(map(len, lines))

    def plotted(self, titles: list[str]) -> dict[str, str]:
        """The series of each plot among `titles` that the task has, as a continued one does."""
        if self._session is None:
            return {}
        metrics = [{"metric": title} for title in titles]
        asked = {"task": self._task.id, "iters": 1, "metrics": metrics, "no_scroll": True}
        response = self._session.send_request("events", "get_task_plots", json=asked)
        found = response.json()["data"].get("plots") if response.ok else None
        return {one["metric"]: one["variant"] for one in found or () if one["metric"] in titles}

    def tags(self) -> list[str]:
        """The task's tags as they are now. The SDK keeps an old copy, even where reloading it fails."""
        if self._session is None:
            self._task.reload()
            return list(self._task.get_tags() or ())
        response = self._session.send_request("tasks", "get_by_id", json={"task": self._task.id})
        return list(_require_ok(response).json()["data"]["task"].get("tags") or ())


def _require_ok(response: Any) -> Any:
    if not response.ok:
        raise ScaleGuardError(f"the ClearML server answered {response.status_code}: {response.text[:200]}")
    return response

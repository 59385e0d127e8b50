"""Posts alerts on its own worker. Unlike other sinks it retries on a timer, since alerts are rare."""

import math
import time

from ...background import Worker
from ...background.requests import RequestError, last_answer_due, request
from ...background.retry import LONGEST_PAUSE_S, Retry
from ...measure.facts.program import script_name
from ...present.update import Update
from ...records.report import Alert, Finding
from ...storage.documents import compact_json
from ..faults import Faults
from ..options import Options
from .messages import Message, of_alert, of_update
from .outbox import MAX_WAITING, PAUSE_S, Outbox


class Webhook:
    def __init__(self, options: Options, faults: Faults) -> None:
        self._url, self._name, self._faults = options.webhook or "", options.name, faults
        self._outbox, self._retry = Outbox(), Retry()
        self._has_told_of_restart = False
        self._worker = Worker("webhook", self._warn)
        self._worker.repeat(self._deliver)

    def write(self, update: Update) -> None:
        self._send(list(of_update(update, tells_of_restart=not self._has_told_of_restart)))
        self._has_told_of_restart |= update.goodput is not None

    def tell_of_hang(self, hang: Finding, run: str | None, hosts: list[str]) -> None:
        """Posts a hang that was detected outside rank 0's diagnosis of the run."""
        alert = Alert("ended" if hang.until_step else "opened", hang)
        self._send([of_alert(alert, self._name or script_name(), run, hang.since_step or 0, hosts)])

    def close_soon(self) -> None:
        """Tries once more to send the queued messages, then stops the worker. A second call does nothing."""
        self._worker.submit(self._retry.hurry)
        self._worker.submit(self._deliver)
        self._worker.stop()

    def wait(self, deadline: float) -> bool:
        """Waits for the last posts, unless the endpoint has failed or is slow. Always returns True."""
        due = last_answer_due(self._worker, has_failed=bool(self._retry.failures))
        if not self._worker.close(min(deadline, due)):
            self._warn(TimeoutError("it had not answered when the run ended"))
        return True

    def close(self, deadline: float = math.inf) -> None:
        self.close_soon()
        self.wait(deadline)

    def close_now(self, limit_s: float) -> None:
        """There is nothing to close."""

    def _send(self, messages: list[Message]) -> None:
        if messages and self._worker.backlog < MAX_WAITING:
            self._worker.submit(lambda: list(map(self._outbox.add, messages)))
            self._worker.wake()

    def _deliver(self) -> float:
        """Posts the messages that are due, and returns the pause until the next try."""
        while self._retry.due and (message := self._outbox.next(time.monotonic())):
            try:
                request("POST", self._url, compact_json(message), {"Content-Type": "application/json"})
            except RequestError as error:
                self._retry.failed()
                self._warn(error)
                if error.may_repeat:
                    break
            else:
                self._retry.failures = 0
            self._outbox.done(message, time.monotonic())
        if not self._outbox:
            return PAUSE_S
        return max(self._retry.left_s, 0.01) if self._outbox.next(time.monotonic()) else LONGEST_PAUSE_S

    def _warn(self, error: BaseException) -> None:
        self._faults.warn("could not post to the webhook", error)

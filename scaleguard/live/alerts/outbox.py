"""Queues the messages for the webhook, and limits their rate."""

from .messages import Message

# Each rule may open or worsen this many warnings at once, and then one in each pause.
BURST, PAUSE_S = 4, 600.0
MAX_WAITING = 64
CLOSING = ("ended", "withdrawn")


class Outbox:
    """The queue of unsent messages. A newer message about a finding replaces one that is still queued."""

    def __init__(self) -> None:
        self._waiting: dict[object, Message] = {}
        self._told: set[object] = set()  # the findings whose opening has gone out, and not their closing
        self._spent_until: dict[str, float] = {}  # by rule: the time at which it may send a full burst again

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, message: Message) -> None:
        key = _key(message)
        replaced = self._waiting.get(key)
        if replaced and replaced["event"] == "opened" and key not in self._told:
            if message["event"] == "withdrawn":
                del self._waiting[key]
                return
            if message["event"] == "worsened":
                message = message | {"event": "opened"}
        self._waiting[key] = message
        if len(self._waiting) > MAX_WAITING:
            del self._waiting[next(iter(self._waiting))]

    def next(self, now: float) -> Message | None:
        """The oldest message that may go out. It stays here until it is `done`."""
        for message in self._waiting.values():
            spent_s = self._spent_until.get(message.get("rule", ""), now) - now
            if self._is_free(message) or spent_s <= (BURST - 1) * PAUSE_S:
                return message
        return None

    def done(self, message: Message, now: float) -> None:
        key = _key(message)
        if not self._is_free(message):
            rule = message["rule"]
            self._spent_until[rule] = max(self._spent_until.get(rule, now), now) + PAUSE_S
        self._told.discard(key) if message["event"] in CLOSING else self._told.add(key)
        del self._waiting[key]

    def _is_free(self, message: Message) -> bool:
        """Whether the rate limit exempts `message`: a job event, or the end of a warning that was sent."""
        return "rule" not in message or (message["event"] in CLOSING and _key(message) in self._told)


def _key(message: Message) -> object:
    if "rule" not in message:
        return message["event"]
    return message["rule"], message["phase"], tuple(message["ranks"])

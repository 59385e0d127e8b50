"""Sends to an HTTP endpoint whose address is a secret, and so appears in no error."""

import base64
import encodings.idna  # noqa: F401  # A host's name needs it, and no import may run during a fork.
import time
from collections.abc import Mapping
from urllib.parse import quote, unquote_to_bytes, urlsplit

from ..errors import ScaleGuardError
from . import forks
from .worker import Worker

TIMEOUT_S = 5.0
# At the end of a run, an endpoint that has answered so far gets this long for all that is left.
LAST_WAIT_S = 1.0
# With these statuses, a server asks for another try.
TRY_AGAIN = (408, 429, 500, 502, 503, 504)


class RequestError(ScaleGuardError):
    def __init__(self, why: str, may_repeat: bool) -> None:
        super().__init__(why)
        self.may_repeat = may_repeat  # It is known not to have arrived, and another try may work.


def is_address(text: str) -> bool:
    try:
        url = urlsplit(text)
        is_whole = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    return is_whole and text.isprintable() and " " not in text


def request(method: str, address: str, body: bytes, headers: Mapping[str, str]) -> None:
    """Sends one request, or raises RequestError.

    A redirect is not followed, since that would drop the body.
    """
    import http.client
    from urllib import error, request

    opener = request.OpenerDirector()
    url = urlsplit(address)
    handlers = [request.ProxyHandler(), request.HTTPHandler()]
    for handler in handlers + ([request.HTTPSHandler()] if url.scheme == "https" else []):
        opener.add_handler(handler)
    login, _, place = url.netloc.rpartition("@")
    signed = {"Authorization": f"Basic {base64.b64encode(unquote_to_bytes(login)).decode()}"} if login else {}
    path, query = (quote(part, safe="%/:=&?+,;@") for part in (url.path, url.query))
    target = url._replace(netloc=place, path=path, query=query).geturl()
    sent = request.Request(target, body, {"User-Agent": "ScaleGuard", **headers, **signed}, method=method)
    try:
        with forks.not_awaited(), opener.open(sent, timeout=TIMEOUT_S) as answer:
            if 200 <= answer.status < 300:
                return
            failure = RequestError(f"it answered with status {answer.status}", answer.status in TRY_AGAIN)
    except error.URLError as unsent:
        failure = RequestError(f"it cannot be reached ({type(unsent.reason).__name__})", True)
    except (OSError, ValueError, http.client.HTTPException) as unanswered:
        failure = RequestError(f"it gave no answer ({type(unanswered).__name__})", False)
    raise failure  # Raised outside `except`, it has no context that could show the address.


def last_answer_due(worker: Worker, has_failed: bool) -> float:
    """Until when the end of a run waits for the worker that talks to an endpoint."""
    return time.monotonic() + (0.0 if has_failed else LAST_WAIT_S - worker.stuck_s)

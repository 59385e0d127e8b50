"""`Sink.close` is called once, however a run ends."""

import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from scaleguard import Rule, Sink
from tests.support.leftovers import leftovers
from tests.support.ranks import run_ranks
from tests.support.tiny import LOOPS, fit, ones

pytestmark = pytest.mark.untimed


class Closes(Sink):
    def __init__(self, path, write=lambda: None):
        self.path, self.on_write = path, write

    def write(self, update):
        self.on_write()

    def close(self):
        with self.path.open("a") as file:
            file.write("closed\n")


class Blocking(Rule):
    name = "blocking"

    def check(self, run):
        time.sleep(600)


def leave(rank, kind, way, folder):
    def fail(*_):
        raise {"exception": KeyError, "ctrl-c": KeyboardInterrupt, "exit": SystemExit}.get(
            way, ZeroDivisionError
        )

    options = {}
    sink = Closes(
        folder / "closes", {"sink raises": fail, "sink blocks": lambda: time.sleep(600)}.get(way, int)
    )
    if way in ("exception", "ctrl-c", "exit"):
        options["after_step"] = fail
    elif way == "rule blocks":
        options["rules"] = [Blocking()]
    elif way == "our bug":
        sys.modules["scaleguard.live.coordinator"].Coordinator.tick = fail
    elif way == "our bug at the end":
        sys.modules["scaleguard.live.coordinator"].Coordinator.end = fail
    elif way == "no start":
        sys.modules["scaleguard.measure.core.meter"].Meter.start = fail
    elif way == "never ends":
        import scaleguard

        next(iter(scaleguard.watch(output_dir=folder, sinks=[sink]).__enter__().steps([1])))
        return []
    try:
        fit(kind, ones(), folder, sinks=[sink], **options)
    except BaseException:
        assert "after_step" in options
    return [] if "blocks" in way else leftovers()


def test_a_sink_is_closed_once_on_every_way_out(tmp_path):
    ways = ["end", "exception", "ctrl-c", "exit", "sink raises", "our bug", "our bug at the end", "no start"]
    cases = [
        *itertools.product(LOOPS, ways),
        *(("plain", way) for way in ("never ends", "rule blocks", "sink blocks")),
    ]

    def closes(case):
        (folder := tmp_path / " ".join(case)).mkdir()
        assert run_ranks(leave, 1, *case, folder) == [[]], case
        return (folder / "closes").read_text()

    with ThreadPoolExecutor(3) as pool:
        assert dict(zip(cases[::-1], pool.map(closes, cases[::-1]), strict=True)) == dict.fromkeys(
            cases, "closed\n"
        )

"""Whom a stuck rank blames when it hears nothing from rank 0."""

import threading
import time
from contextlib import contextmanager

import torch.distributed as dist

from scaleguard.exchange.collector import Collector
from scaleguard.live.channel import Channel
from scaleguard.live.faults import Faults
from scaleguard.live.options import Options
from scaleguard.live.reporter import Reporter
from scaleguard.measure.facts.job import Job
from scaleguard.records.packet import Packet, Status
from tests.support.jobs import hang_in

MOVING = Packet(status=Status(step=2, limit_s=1))
STUCK = Packet(status=Status(step=3, phase="forward", idle_s=5, limit_s=1))


class Link:
    """The way to a store. Calls hang while it is down."""

    def __init__(self, store):
        self.store, self.up = store, threading.Event()
        self.up.set()

    def __getattr__(self, name):
        method = getattr(self.store, name)
        return lambda *arguments: self.up.wait() and method(*arguments)


@contextmanager
def heard_by_rank_0(folder):
    store, faults = dist.HashStore(), Faults(1)
    link, collector = Link(store), Collector(folder.name, 2)
    options = Options(output_dir=folder, hang_timeout=1)
    reporter = Reporter("run", Job(1, 2), options, Channel(link, 1, faults), faults)
    try:
        taken = 0
        while taken < 3:
            reporter.tick(MOVING, time.monotonic(), 0)
            time.sleep(0.01)
            taken += len(collector.collect(store))
        time.sleep(0.3)  # a tick, so that the next offer begins clearly after the last one was taken
        yield reporter, link
    finally:
        link.up.set()
        reporter.close(time.monotonic() + 5, failed=False)


def hang_seen_by(reporter, folder):
    while not (hang := hang_in(folder, "*/hang-rank-1.json")):
        reporter.tick(STUCK, time.monotonic(), 0)
        time.sleep(0.02)
    return hang


def test_a_rank_whose_own_link_is_cut_does_not_blame_rank_0(tmp_path):
    with heard_by_rank_0(tmp_path) as (reporter, link):
        link.up.clear()
        hang = hang_seen_by(reporter, tmp_path)
    assert hang["ranks"] == [] and "out of reach" in hang["message"]


def test_rank_0_is_blamed_when_the_store_answers_and_it_takes_nothing(tmp_path):
    with heard_by_rank_0(tmp_path) as (reporter, _):
        hang = hang_seen_by(reporter, tmp_path)
    assert hang["ranks"] == [0] and "rank 0 has stopped answering" in hang["message"]

"""Senders and the collector, over real stores."""

import os

import pytest
import torch.distributed as dist

from scaleguard.exchange.collector import Collector
from scaleguard.exchange.posts import Post, Posts
from scaleguard.exchange.sender import MAX_PACKET_BYTES, Sender
from scaleguard.exchange.stores import FolderStore, connect
from scaleguard.records.facts import RankFacts
from scaleguard.records.packet import Packet, Status
from scaleguard.records.steps import STEP


@pytest.fixture(params=["tcp", "file", "folder"])
def store(request, tmp_path):
    if request.param == "tcp":
        server = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
        yield connect(dist.PrefixStore("job", server), 1)
    else:
        yield (
            dist.FileStore(str(tmp_path / "file"))
            if request.param == "file"
            else FolderStore(tmp_path / "folder")
        )


def opened(store, world_size):
    collector = Collector(os.urandom(4).hex(), world_size)
    collector.collect(store)
    return collector


def steps(first, count=1, **fields):
    return Packet(first_step=first, steps=bytes(count * STEP.itemsize), **fields)


def received(collector, store):
    return [(p.first_step, len(p.steps) // STEP.itemsize) for _, p in collector.collect(store) if p.steps]


def test_steps_wait_for_a_late_or_busy_rank_0_and_arrive_in_order(store):
    sender = Sender(1)
    sender.add(steps(0, facts=RankFacts(host="a")))
    assert not sender.send(store)
    collector = opened(store, 3)
    for step in (1, 2, 3):
        sender.add(steps(step))
        sender.send(store)
    [(rank, first)] = collector.collect(store)
    assert (rank, first.facts.host, len(first.steps)) == (1, "a", 2 * STEP.itemsize)
    sender.send(store)
    sender.add(steps(4, status=Status(finished=True)))
    assert sender.send(store, last=True)
    assert received(collector, store) + received(collector, store) == [(2, 2), (4, 1)]


def test_a_killed_runs_keys_lose_nothing(store):
    opened(store, 2)
    sender = Sender(1)
    for step in (0, 1):
        sender.add(steps(step))
        sender.send(store)
    restarted = opened(store, 2)
    sender.send(store)
    assert received(restarted, store) == [(0, 2)]


def test_the_next_fit_does_not_write_into_the_last(store):
    collector, first, second = opened(store, 2), Sender(1), Sender(1)
    first.send(store)
    collector.collect(store)
    first.leave()
    second.add(steps(0))
    second.send(store)
    assert received(collector, store) == []


@pytest.mark.parametrize("failed", [False, True])
def test_a_rank_learns_how_rank_0_ended(store, failed):
    collector, sender = opened(store, 2), Sender(1)
    sender.send(store)
    collector.close(store, failed)
    assert sender.send(store) and (sender.rank_0_ended, sender.rank_0_failed) == (True, failed)


def test_no_key_is_left_and_what_waits_is_bounded():
    store = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    before, sender = store.num_keys(), Sender(1)
    for step in range(0, 100_000, 1000):
        sender.add(steps(step, 1000))
    collector = opened(store, 2)
    sender.send(store)
    [(first, count)] = received(collector, store)
    assert first + count == 100_000 and count * STEP.itemsize <= MAX_PACKET_BYTES
    collector.close(store, failed=False)
    assert store.num_keys() == before


def test_a_rank_that_the_killed_attempt_did_not_have_is_heard_in_the_next(store):
    opened(store, 2)
    sender = Sender(2)
    sender.add(steps(0))
    assert not sender.send(store)
    restarted = opened(store, 3)
    sender.send(store)
    assert received(restarted, store) == [(0, 1)]


def test_a_killed_speakers_claim_lapses_and_a_live_ones_does_not():
    store, post = dist.HashStore(), Post(number=1, host="", status=Status())
    first, second = Posts(store, 0), Posts(store, 1)
    for posts in (first, second):
        posts.post(post)
    assert [(first.become_speaker(), second.become_speaker()) for _ in range(9)] == [(True, False)] * 9
    assert [second.become_speaker() for _ in range(5)] == [False, False, False, True, True]


def test_the_ranks_learn_whether_rank_0_sees_a_loss(store):
    collector, sender, heard = opened(store, 2), Sender(1), []
    for step, is_calm in enumerate([False, False, True, True, False]):
        collector.is_calm = is_calm
        collector.collect(store)
        sender.add(steps(step))
        sender.send(store)
        sender.ask_if_calm(store)
        heard.append(sender.is_calm)
    assert heard == [False, False, True, True, False]

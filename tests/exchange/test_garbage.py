"""A full collection stops rank 0 for a tenth of a second, so what it keeps of each rank is not tracked."""

import gc

import msgspec

from scaleguard.records.facts import Counters
from scaleguard.records.packet import Packet
from tests.support.simulated import Job


def test_what_is_renewed_for_every_rank_is_not_tracked():
    sent = Packet(counters=Counters(sent_bytes={"eth0": 1}))
    packet = msgspec.msgpack.decode(msgspec.msgpack.encode(sent), type=Packet)
    kept = packet, packet.counters, packet.status, *Job(2).report().ranks
    assert [one for one in kept if gc.is_tracked(one)] == []

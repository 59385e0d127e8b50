"""What rank 0 waits for when it ends in an exception."""

import threading
import time

import numpy as np
import torch.distributed as dist

from scaleguard.exchange.sender import Sender
from scaleguard.live.channel import Channel
from scaleguard.live.coordinator import Coordinator
from scaleguard.live.faults import Faults
from scaleguard.live.options import Options
from scaleguard.records.meta import RunMeta
from scaleguard.records.packet import Packet, Status
from scaleguard.records.steps import STEP, Flag


def steps(first, count, **status):
    rows = np.zeros(count, STEP)
    rows["flags"] = Flag.PRESENT
    return Packet(first_step=first, steps=rows.tobytes(), status=Status(step=10, **status))


def test_a_rank_that_has_reached_the_failed_step_may_still_owe_the_one_before(tmp_path):
    store, faults, sender = dist.HashStore(), Faults(), Sender(1)
    options = Options(output_dir=tmp_path)
    coordinator = Coordinator(
        tmp_path.name, RunMeta(world_size=2), options, Channel(store, 0, faults), [], faults
    )
    while sender.run is None:
        coordinator.tick(Packet(), time.monotonic(), 0)
        sender.send(store)

    def deliver(packet):
        sender.add(packet)
        sender.send(store)

    coordinator.tick(Packet(), time.monotonic(), 0)
    deliver(steps(0, 8))
    late = threading.Timer(0.5, deliver, [steps(8, 1)])
    late.start()
    coordinator.end(steps(0, 9, finished=True, failed=True), time.monotonic())
    late.join()
    assert [rank.steps for rank in coordinator.publisher.report.ranks] == [9, 9]

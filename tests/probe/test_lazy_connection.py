"""NCCL connects on a group's first use. gloo stands in for it here, with a first use that is slow."""

import time
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

from scaleguard import ScaleGuardError, probe_links
from scaleguard.probe import channel, places, run
from tests.support.ranks import run_ranks

TIMEOUT_S = 1.5


def probe(rank, connecting_s, allowed_s):
    class Lazy:
        Options = SimpleNamespace

        def __init__(self, store, place, members, options):
            self.group, self.connected = (
                dist.ProcessGroupGloo(store, place, members, timedelta(seconds=60)),
                False,
            )

        def abort(self):
            aborted.append("aborted")

        def __getattr__(self, name):
            if not self.connected and not slow:
                slow.append(time.sleep(connecting_s))
            self.connected = True
            return getattr(self.group, name)

    slow, aborted = [None] * (rank == 2), []
    dist.ProcessGroupNCCL, channel.NCCL_CONNECT_S = Lazy, allowed_s
    places.choose_devices = lambda everyone: ("nccl", [0] * len(everyone))
    run.Transport = lambda meeting, backend, _: channel.Transport(meeting, backend, torch.device("cpu"))
    dist.barrier()
    try:
        return probe_links(timeout=TIMEOUT_S).backend
    except ScaleGuardError as error:
        return f"{error} {aborted}"


def test_a_slow_first_connection_is_no_dead_link_and_the_other_ranks_wait_for_it():
    assert run_ranks(probe, 3, 3 * TIMEOUT_S, 20) == ["nccl"] * 3


def test_one_that_never_comes_is_an_error_and_no_hang():
    for said in run_ranks(probe, 2, 600, 0.5):
        assert "cannot exchange data: no answer within 2 s" in said and "aborted" in said

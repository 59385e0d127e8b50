"""The probe from start to end. Every rank runs the same steps and gets the same result."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from msgspec.structs import replace

from ..errors import ScaleGuardError
from ..measure.facts.machine import interfaces
from ..records import wording
from ..records.facts import Interface
from ..records.links import DeviceSpeed, Link, ProbedHost, ProbeResult
from . import findings, places, schedule
from .channel import Transport
from .compute import measure_gflops
from .deadlines import first_line
from .launch import Launch, read_launch
from .meeting import Meeting, open_store
from .schedule import Pair
from .transfers import STREAMS, measure_all_reduce, measure_link

DEFAULT_TIMEOUT_S = 60.0
MAX_TIMEOUT_S = 86_400.0
# A device is blamed only if it is slow in every one of this many tests.
COMPUTE_PASSES = 6
# Ranks that wait for a pair allow it this many timeouts, so that the pair's own error comes first.
PAIR_PATIENCE = 2


def probe_links(
    *,
    backend: str | None = None,
    timeout: float = DEFAULT_TIMEOUT_S,
    progress: Callable[[str], None] | None = None,
) -> ProbeResult:
    """Measure the job's links and devices, as `scaleguard probe` does. Call it on every rank.

    The ranks are those of the default process group where there is one, and else the launcher's. `backend`
    is "gloo" or "nccl"; by default NCCL where every rank has a GPU. `timeout` is how many seconds to wait
    for a rank. On rank 0, `progress` is called with a line of text before each stage.

    Raises ScaleGuardError where a rank is missing, a link is down or the launcher's variables are wrong.
    """
    if backend not in (None, "gloo", "nccl"):
        raise ScaleGuardError(f"the backend must be gloo or nccl, not {backend!r}")
    if not 0 < timeout <= MAX_TIMEOUT_S:
        raise ScaleGuardError(
            f"the timeout must be above 0 and at most {MAX_TIMEOUT_S:g} seconds, not {timeout}"
        )
    if not dist.is_available():
        raise ScaleGuardError("this build of torch has no torch.distributed")
    if dist.is_initialized():
        launch = Launch(dist.get_rank(), dist.get_world_size())
        store = dist.distributed_c10d._get_default_store()
    else:
        launch = read_launch(os.environ)
        store = open_store(launch, timeout)
    meeting = Meeting(store, launch, timeout)
    try:
        result = _Probe(meeting, backend, progress).run()
    except ScaleGuardError as error:
        raise ScaleGuardError(meeting.fail(str(error))) from None
    except RuntimeError as error:
        lost = f"rank {launch.rank} lost touch with rank 0, which may have died: {first_line(error)}"
        raise ScaleGuardError(meeting.fail(lost)) from None
    meeting.leave()
    return result


class _Probe:
    def __init__(self, meeting: Meeting, backend: str | None, progress: Callable[[str], None] | None) -> None:
        self.meeting, self.rank = meeting, meeting.rank
        self.say = progress if progress and meeting.rank == 0 else lambda _: None
        if meeting.world_size > 1:
            self.say(
                f"waiting for {wording.count(meeting.world_size, 'rank')}, up to {meeting.timeout_s:g} s"
            )
        everyone = meeting.roll_call(places.this_place(backend), places.Place)
        self.hosts = places.hosts_of(everyone)
        self.host_of = {rank: host for host in self.hosts for rank in host.ranks}
        backend, gpus = places.choose_devices(everyone)
        device = torch.device("cpu" if backend == "gloo" else f"cuda:{gpus[self.rank]}")
        self.transport = Transport(meeting, backend, device)
        self.notes = []
        if backend == "gloo" and everyone[0].backend is None and any(place.gpus for place in everyone):
            self.notes.append("Not every rank has a GPU of its own, so this is gloo, not NCCL.")

    def run(self) -> ProbeResult:
        started, device = time.monotonic(), self.transport.device
        layout = [host.ranks for host in self.hosts]
        with torch.cuda.device(device.index if device.type == "cuda" else -1), ExitStack() as stack:
            stack.callback(self.transport.abort)
            result = self._measure_links(schedule.plan(layout))
            if self.meeting.world_size > 1:
                self.say("all-reduce, over message sizes")
                with self._blaming(f"the all-reduce failed on {self._name(self.rank)}"):
                    result = replace(result, all_reduce=measure_all_reduce(self.transport))
            result = replace(result, devices=self._measure_devices(), sampled=schedule.is_sampled(layout))
        seconds = self.meeting.gather(time.monotonic() - started, float)[0]
        return findings.judge(replace(result, seconds=round(seconds, 1)))

    def _measure_links(self, rounds: list[list[Pair]]) -> ProbeResult:
        # These go first, as traffic over loopback would hide which interface leads to the other hosts.
        between = [pairs for pairs in rounds if not self._is_local(pairs[0])]
        before = places.sent_bytes()
        links = self._run_rounds("links between hosts", between, STREAMS)
        carrier = places.carrier(interfaces(), before, places.sent_bytes()) if between else Interface()
        carriers = self.meeting.gather(carrier, Interface)
        links |= self._run_rounds("links within hosts", rounds[len(between) :], 1)
        result = ProbeResult(
            world_size=self.meeting.world_size,
            backend=self.transport.backend,
            streams=STREAMS if between else 1,
            hosts=[_behind(host, carriers[host.ranks[0]]) for host in self.hosts],
            links=[links[pair] for pair in sorted(links)],
            notes=self.notes,
        )
        # Suspect pairs are measured again, since pairs of one round may have slowed each other or stalled by
        # chance. Noise only ever makes a link slower, so the better reading counts.
        suspects = schedule.apart(findings.suspect_pairs(result), rounds)
        for pair, again in self._run_rounds("slow links again", suspects, 1).items():
            links[pair] = _better(links[pair], again)
        return replace(result, links=[links[pair] for pair in sorted(links)])

    def _run_rounds(self, stage: str, rounds: Sequence[Sequence[Pair]], streams: int) -> dict[Pair, Link]:
        links = {}
        for number, pairs in enumerate(rounds, 1):
            self.say(f"{stage}, round {number} of {len(rounds)}")
            own = []
            for pair in (pair for pair in pairs if self.rank in pair):
                with self._blaming(f"{self._name(pair[0])} and {self._name(pair[1])} cannot exchange data"):
                    link = measure_link(
                        self.transport, stage, pair, local=self._is_local(pair), streams=streams
                    )
                own = [link] if self.rank == pair[0] else []
            patience = PAIR_PATIENCE + streams * self.transport.connect_s / self.meeting.timeout_s
            for measured in self.meeting.gather(own, list[Link], patience=patience):
                links.update({link.ranks: link for link in measured})
        return links

    def _measure_devices(self) -> list[DeviceSpeed]:
        self.say("compute test")
        device, machines = (
            self.transport.device,
            [self.host_of[r].machine for r in range(self.meeting.world_size)],
        )
        name, turn, turns = "cpu", 0, 1
        if device.type == "cuda":
            name = torch.cuda.get_device_name(device)
        else:
            # CPU ranks of one machine take turns, or those that share a core would look slow.
            turn = machines[: self.rank].count(machines[self.rank])
            turns = max(map(machines.count, set(machines)))
        gflops = 0.0
        for _ in range(COMPUTE_PASSES):
            for now in range(turns):
                self.meeting.barrier()
                if now == turn:
                    with self._blaming(f"the compute test failed on {self._name(self.rank)}", network=False):
                        gflops = max(gflops, measure_gflops(self.transport))
            devices = self.meeting.gather(DeviceSpeed(rank=self.rank, name=name, gflops=gflops), DeviceSpeed)
            if not findings.slow_devices(devices):
                break
        return devices

    def _is_local(self, pair: Pair) -> bool:
        return self.host_of[pair[0]] is self.host_of[pair[1]]

    def _name(self, rank: int) -> str:
        return f"rank {rank} ({self.host_of[rank].name})"

    @contextmanager
    def _blaming(self, what: str, network: bool = True) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            hint = (
                ". Check that every rank is still running, the firewall, and that "
                f"{self.transport.backend.upper()}_SOCKET_IFNAME names the interface to the other hosts"
            )
            raise ScaleGuardError(f"{what}: {first_line(error).rstrip('.')}{hint * network}") from None


def _behind(host: ProbedHost, interface: Interface) -> ProbedHost:
    return replace(host, interface=interface.name or None, rated_bits_per_s=interface.rated_bits_per_s)


def _better(first: Link, second: Link) -> Link:
    ways = zip(first.each_way_bits_per_s or (), second.each_way_bits_per_s or (), strict=True)
    out, back = map(max, ways)
    latency_us = min(first.latency_us, second.latency_us)
    return replace(first, bits_per_s=min(out, back), each_way_bits_per_s=(out, back), latency_us=latency_us)

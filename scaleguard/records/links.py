"""What `scaleguard probe` measured: its JSON, typed. Rates are payload, as iperf gives them."""

from typing import Annotated

from msgspec import Meta, Struct, field

from .report import Finding

PROBE_FORMAT = 1

Rate = Annotated[float, Meta(gt=0)]
Time = Annotated[float, Meta(ge=0)]


class ProbedHost(Struct, frozen=True, kw_only=True):
    name: str
    ranks: list[int]
    machine: int = 0  # equal for containers on one machine
    interface: str | None = None  # the physical one that carried the probe's traffic
    rated_bits_per_s: float | None = None


class Link(Struct, frozen=True, kw_only=True):
    ranks: tuple[int, int]
    bits_per_s: Rate  # one stream, in the slower direction
    latency_us: Time  # one way: half of the quickest round trip
    local: bool = False  # both ranks are on one host
    each_way_bits_per_s: tuple[float, float] | None = None  # from the first rank, and to it
    several_streams_bits_per_s: float | None = None  # in the slower direction


class Timing(Struct, frozen=True, kw_only=True):
    bytes: int
    ms: float


class AllReduce(Struct, frozen=True, kw_only=True):
    """Over all n ranks, S bytes take 2(n-1) * latency + 2(n-1)/n * S / bus bandwidth."""

    latency_us: Time
    bus_bits_per_s: Rate
    timings: list[Timing] = field(default_factory=list)


class DeviceSpeed(Struct, frozen=True, kw_only=True):
    rank: int
    name: str
    gflops: float


class ProbeResult(Struct, frozen=True, kw_only=True):
    """The links and devices of a job. A single process has no links and no `all_reduce`."""

    format: int = PROBE_FORMAT
    verdict: str = ""
    world_size: Annotated[int, Meta(ge=1)]
    backend: str
    seconds: float = 0.0
    sampled: bool = False  # not every pair was measured
    streams: int = 1  # how many `several_streams_bits_per_s` used
    hosts: list[ProbedHost]
    links: list[Link]
    all_reduce: AllReduce | None = None
    devices: list[DeviceSpeed] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

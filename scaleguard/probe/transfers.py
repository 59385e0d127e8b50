"""Times transfers over one link, and all-reduces over all ranks. Messages are sized to the link."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..records.links import AllReduce, Link, Timing
from .channel import Transport
from .schedule import Pair

STREAMS = 4
ROUND_TRIPS = 20
# A far link gets fewer round trips, rather than more time.
ROUND_TRIPS_S = 0.1
# A timed transfer lasts about this long: many round trips, and many times a shaper's burst.
TRANSFER_S = 0.04
TRIALS = 3
FIRST_BYTES = 64 * 2**10
MAX_BYTES = {"gloo": 64 * 2**20, "nccl": 512 * 2**20}
# The sweep of all-reduces ends at the first size that takes this long.
ALL_REDUCE_S = 0.12
ALL_REDUCE_FIRST_BYTES, ALL_REDUCE_GROWTH = 4 * 2**10, 4


def measure_link(transport: Transport, name: str, pair: Pair, *, local: bool, streams: int) -> Link:
    """Both ranks of `pair` call this, and get the same figures."""
    groups = [transport.open(f"{name}/{pair}/{stream}", pair) for stream in range(streams)]
    place = pair.index(transport.meeting.rank)

    def bits_per_s(sender: int, bytes_: int, over: Sequence[Any]) -> float:
        # The first transfer is dropped: it opens TCP's window and uses up a traffic shaper's burst allowance.
        timed = _transfer_s(transport, over, place, sender, bytes_, 1 + TRIALS)[1:]
        return 8 * bytes_ / transport.highest(groups[0], statistics.median(timed))

    def fitting_bytes(sender: int, bytes_: int) -> int:
        most = MAX_BYTES[transport.backend]
        while True:
            # The quicker of two, or a stall of the machine would pass for a slow link.
            took_s = min(_transfer_s(transport, groups[:1], place, sender, bytes_, 2))
            took_s = transport.highest(groups[0], took_s)
            wanted = max(min(int(bytes_ * span_s / took_s), most), FIRST_BYTES)
            if wanted <= 4 * bytes_:
                return wanted
            bytes_ = min(wanted // 3, 8 * bytes_)

    first_s = transport.highest(groups[0], min(_transfer_s(transport, groups[:1], place, 0, 4, 3)))
    trips = max(min(ROUND_TRIPS, int(ROUND_TRIPS_S / first_s)), 1)
    round_trip_s = transport.highest(groups[0], min(_transfer_s(transport, groups[:1], place, 0, 4, trips)))
    span_s = max(TRANSFER_S, ROUND_TRIPS * round_trip_s)
    sizes, rates = [], []
    for sender in (0, 1):
        sizes.append(fitting_bytes(sender, FIRST_BYTES))
        rates.append(bits_per_s(sender, sizes[sender], groups[:1]))
    slower = rates.index(min(rates))
    several = bits_per_s(slower, sizes[slower], groups) if streams > 1 else None
    for group in groups:
        transport.close(group)
    return Link(
        ranks=pair,
        bits_per_s=round(rates[slower]),
        latency_us=round(5e5 * min(first_s, round_trip_s), 1),
        local=local,
        each_way_bits_per_s=(round(rates[0]), round(rates[1])),
        several_streams_bits_per_s=several and round(several),
    )


def _transfer_s(
    transport: Transport, groups: Sequence[Any], place: int, sender: int, bytes_: int, times: int
) -> list[float]:
    """Send `bytes_`, split over `groups`, until the receipt is back. The receiver's times are zeros."""
    parts = [transport.message(bytes_ // len(groups)) for _ in groups]
    receipt, peer, sends = transport.message(4), 1 - place, place == sender

    def once() -> None:
        moves = (group.send if sends else group.recv for group in groups)
        transport.finish([move([part], peer, 0) for move, part in zip(moves, parts, strict=True)])
        transport.finish([(groups[0].recv if sends else groups[0].send)([receipt], peer, 0)])

    return [sends * seconds for seconds in _repeat_s(once, times)]


def measure_all_reduce(transport: Transport) -> AllReduce:
    """All ranks call this, and get the same figures."""
    world_size = transport.meeting.world_size
    group = transport.open("all", range(world_size))

    def all_reduce_s(bytes_: int, times: int) -> float:
        message = transport.message(bytes_)
        timed = _repeat_s(lambda: transport.finish([group.allreduce([message])]), 1 + times)[1:]
        # The quickest counts, since TCP retransmissions and stalls of the machine only ever add time.
        return transport.highest(group, min(timed))

    seconds = {4: all_reduce_s(4, ROUND_TRIPS // 2)}
    span_s, most = max(ALL_REDUCE_S, ROUND_TRIPS * seconds[4] / 2), MAX_BYTES[transport.backend]
    bytes_ = ALL_REDUCE_FIRST_BYTES
    while True:
        took_s = seconds[bytes_] = all_reduce_s(bytes_, TRIALS)
        if took_s >= span_s or bytes_ >= most:
            break
        # The last size only has to take longer than `span_s`.
        bytes_ = min(bytes_ * (2 if took_s >= span_s / 2 else ALL_REDUCE_GROWTH), most)
    transport.close(group)
    return fit_all_reduce(
        [Timing(bytes=size, ms=round(1000 * s, 4)) for size, s in seconds.items()], world_size
    )


def fit_all_reduce(timings: list[Timing], world_size: int) -> AllReduce:
    """Takes the quickest all-reduce for the latency, and fits the time per byte by least squares."""
    hops, largest = 2 * (world_size - 1), timings[-1]
    # Where even the largest message is mostly latency, half is left for it, so that the rate stays finite.
    floor_ms = min(*(timing.ms for timing in timings), largest.ms / 2)
    ms_per_byte = sum(t.bytes * (t.ms - floor_ms) for t in timings) / sum(t.bytes**2 for t in timings)
    return AllReduce(
        latency_us=round(1000 * floor_ms / hops, 1),
        bus_bits_per_s=round(8000 * hops / world_size / ms_per_byte),
        timings=timings,
    )


def _repeat_s(action: Callable[[], None], times: int) -> list[float]:
    seconds = []
    for _ in range(times):
        started = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - started)
    return seconds

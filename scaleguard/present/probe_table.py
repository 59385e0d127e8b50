"""The probe's result as the terminal shows it: verdict, findings, links, all-reduce times."""

from ..records import wording
from ..records.links import AllReduce, ProbeResult
from .cards import card
from .console import Console, TextTable
from .terminal import print_cards

# All pairs of eight hosts. With more links the table keeps the slowest, and the JSON has them all.
MAX_LINKS = 28


def print_probe(console: Console, result: ProbeResult) -> None:
    style = "critical" if result.findings else "healthy" if result.links else "bold"
    console.say(f"ScaleGuard: {result.verdict}", style)
    size = f"{wording.count(result.world_size, 'rank')} on {wording.count(len(result.hosts), 'host')}"
    console.say(f"{size}, {result.backend}, measured in {result.seconds:.1f} s")
    print_cards(console, map(card, result.findings))
    for local in (False, True):
        if any(link.local == local for link in result.links):
            console.table(_link_table(result, local))
    if result.all_reduce:
        console.table(_all_reduce_table(result.all_reduce, result.world_size))
        console.say(
            f"Fitted: {wording.rate(result.all_reduce.bus_bits_per_s)} of bus bandwidth, and "
            f"{result.all_reduce.latency_us:,.0f} us of latency a hop."
        )
    else:
        console.say()
    if result.devices:
        slowest, *_, fastest = sorted(result.devices * 2, key=lambda device: device.gflops)
        spread = f" (rank {slowest.rank}) to {fastest.gflops:,.0f} (rank {fastest.rank})"
        console.say(f"Compute test, in GFLOP/s: {slowest.gflops:,.0f}{spread * (slowest != fastest)}.")
    for note in result.notes:
        console.say(note)


def _link_table(result: ProbeResult, local: bool) -> TextTable:
    host_of = {rank: host for host in result.hosts for rank in host.ranks}
    links = [link for link in result.links if link.local == local]
    title = "Links within hosts" if local else "Links between hosts"
    if len(links) > MAX_LINKS:
        title += f": the slowest {MAX_LINKS} of {len(links)}"
        links = sorted(links, key=lambda link: link.bits_per_s)[:MAX_LINKS]
    rated = not local and any(host.rated_bits_per_s for host in result.hosts)
    columns = ["one stream", *[f"{result.streams} streams"] * (not local), *["rated"] * rated, "latency"]
    table = TextTable(title, ["ranks", "host" if local else "hosts"], columns)
    for link in links:
        rating = min(filter(None, (host_of[rank].rated_bits_per_s for rank in link.ranks)), default=None)
        rates = [link.bits_per_s, *[link.several_streams_bits_per_s] * (not local), *[rating] * rated]
        table.add_row(
            ", ".join(map(str, link.ranks)),
            ", ".join(dict.fromkeys(host_of[rank].name for rank in link.ranks)),
            *(wording.rate(rate) if rate else "-" for rate in rates),
            f"{link.latency_us:,.0f} us",
        )
    return table


def _all_reduce_table(all_reduce: AllReduce, world_size: int) -> TextTable:
    table = TextTable("All-reduce over all ranks", [], ["message", "time", "bus bandwidth"])
    for timing in all_reduce.timings:
        bus_bits_per_s = 8000 * timing.bytes * 2 * (world_size - 1) / world_size / timing.ms
        table.add_row(wording.size(timing.bytes), f"{timing.ms:,.2f} ms", wording.rate(bus_bits_per_s))
    return table

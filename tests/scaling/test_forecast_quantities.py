"""Rates, sizes and times as people type them."""

import pytest

from scaleguard.errors import ScaleGuardError
from scaleguard.scaling.quantities import read_ms, read_rate, read_share, read_size, read_sizes

pytestmark = pytest.mark.untimed

RATES = {
    1e9: ["1Gbit", "1gbit", "1 Gbit/s", "1Gb", "1Gb/s", "1gbps", "1GbE", "1 GBit/s", "1e9 bps", "125MB/s"],
    10e9: ["10 Gbps", "10\u00a0Gbps", " 10 gigabits per second ", "10GE", "1.25 GBps"],
    94e6: ["94 Mbits/sec", "94mbit", "94000 kbit/s", "11.75 MBytes/sec"],
    9.6e9: ["1.2GB/s", "1,2 GB/s", "1.2 gigabytes/s"],
    8 * 2**30: ["1GiB/s", "8 Gibit/s"],
}


@pytest.mark.parametrize(
    ("text", "expected"), [(text, rate) for rate, texts in RATES.items() for text in texts]
)
def test_rates(text, expected):
    assert read_rate(text) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("read", "texts", "said"),
    [
        (read_rate, ["1000", 1e9], "has no unit"),
        (read_rate, ["10G", "10 G/s", "1 Gbit/h"], "does not say bits or bytes"),
        (read_rate, ["1GB", "1gb/s", "100mb", "1GBPS"], "could be bits or bytes"),
        (read_rate, ["1,000 Mbit", "1,000.5 Mbit"], "thousands or decimals"),
        (read_rate, ["0Gbit", "1e999Gbit"], "not a rate"),
        (read_rate, ["", "fast", "-1Gbit", "nan Gbit"], "does not start with a number"),
        (read_size, ["102"], "has no unit"),
        (read_size, ["102Mb"], "could be bits or bytes"),
        (read_size, ["25M", "1GB/s"], "not in bytes"),
        (read_ms, ["50"], "has no unit"),
        (read_ms, ["50 m", "1e99s"], "not a time"),
        (read_sizes, ["0", "2,x", "-2", "2.5", "4+", [2.5]], "not a number of ranks"),
        (read_sizes, ["", []], "no world size"),
        (read_sizes, ["65537", "40000+40000"], "too large"),
    ],
)
def test_what_is_unclear_is_refused(read, texts, said):
    for text in texts:
        with pytest.raises(ScaleGuardError, match=said):
            read(text)


def test_sizes_times_shares_and_ranks():
    assert [read_size(text) for text in ("102MB", "102mb", "816 Mbit", "2 KiB")] == [
        102e6,
        102e6,
        102e6,
        2048,
    ]
    times = ("50us", "50 \u00b5s", "0.05ms", "50 microseconds", "5e-5 sec")
    assert [read_ms(text) for text in times] == pytest.approx([0.05] * 5)
    assert [read_share(text, "it") for text in ("90%", "90 %", "0.9", 0.9)] == [0.9] * 4
    assert read_sizes("2, 4 8,4 + 4+8,") == read_sizes([2, "4", 8, "4+4+8"]) == [(2,), (4,), (8,), (4, 4, 8)]

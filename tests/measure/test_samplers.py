"""The samplers of sockets, RDMA ports and memory: on real sockets, and on files shaped as the kernel's."""

import fcntl
import os
import socket
import subprocess
import sys
import threading
import time

import pytest

from scaleguard.background import Worker
from scaleguard.measure.samplers import Sampled
from scaleguard.measure.samplers.cpu import Cpu
from scaleguard.measure.samplers.links import Links
from scaleguard.measure.samplers.memory import Memory
from scaleguard.measure.samplers.rdma import Rdma
from scaleguard.measure.samplers.sockets import descriptors, ends_of, sent_on
from scaleguard.records.facts import RdmaPorts
from tests.measure.test_machine import write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the counters are Linux's")


def test_reading_sockets_leaves_them_and_other_files_as_they_were(tmp_path):
    def flags():
        return [fcntl.fcntl(one, fcntl.F_GETFL) for one in (client, accepted, server)]

    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        server.accept()[0] as accepted,
        open(tmp_path / "locked", "w") as locked,
    ):
        fcntl.lockf(locked, fcntl.LOCK_EX)
        client.sendall(b"x" * 1000)
        accepted.sendall(accepted.recv(10))
        client.recv(10)
        before = flags(), descriptors()
        sampler = Links(Sampled(0))
        sampler.read(), sampler.read()
        assert sent_on(client.fileno()).bytes in (1000, 1001)  # The handshake counts as a byte.
        assert sent_on(locked.fileno()) is sent_on(10**6) is ends_of(locked.fileno()) is None
        assert (flags(), descriptors()) == before and accepted.recv(1000) == b"x" * 990
        assert (
            ends_of(client.fileno()) is None and "traffic" not in sampler.counters
        )  # It stays on this host.
        taker = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        taken = subprocess.run(
            [sys.executable, "-S", "-c", taker, locked.name], capture_output=True, timeout=30
        )
        assert b"BlockingIOError" in taken.stderr


def test_only_the_rdma_ports_in_use_count(tmp_path):
    def ports(n):
        for name, rate, words in (("a", "100", 1000), ("b", "2.5", 900), ("idle", "1", 0)):
            counts = {"port_xmit_data": n * words, "port_xmit_wait": n * 7, "symbol_error": n}
            files = {f"counters/{counter}": value for counter, value in counts.items()}
            port = tmp_path / f"sys/class/infiniband/{name}/ports/1"
            write(port, files | {"state": "4: ACTIVE", "rate": f"{rate} Gb/sec (4X EDR)"})

    ports(5)
    sampler = Rdma(Sampled(0, root=tmp_path))
    ports(8)
    assert sampler.read() == {"rdma_sent_bytes": 4 * 3 * 1900}
    assert sampler.counters == {"rdma": RdmaPorts(2.5e9, errors=6, wait_ticks=42)}


def host(shared_kb=0, on_host_kb=500):
    return {
        "proc/self/status": f"Pid:\t1\nRssAnon:\t 100 kB\nRssFile:\t 999 kB\nRssShmem:\t {shared_kb} kB",
        "proc/meminfo": f"MemTotal: 9000 kB\nMemAvailable: 5000 kB\nShmem: {on_host_kb} kB",
    }


@pytest.mark.parametrize(
    ("files", "kind", "left"),
    [
        ({"proc/self/cgroup": "0::/job", "sys/fs/cgroup/job/memory.max": "max"}, "host", 5000 * 1024),
        (
            {
                "proc/self/cgroup": "0::/job/task",
                "sys/fs/cgroup/job/memory.max": 4_000_000,
                "sys/fs/cgroup/job/memory.current": 3_900_000,
                "sys/fs/cgroup/job/memory.stat": "anon 1\ninactive_file 500000\nactive_file 400000",
            },
            "cgroup",
            1_000_000,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/on/the/host",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 4_000_000,
                "sys/fs/cgroup/memory/memory.usage_in_bytes": 3_000_000,
                "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 500000",
            },
            "cgroup",
            1_500_000,
        ),
    ],
)
def test_the_nearest_limit_leaves_out_the_file_cache(files, kind, left, tmp_path):
    write(tmp_path, host() | files)
    sampler = Memory(Sampled(os.getpid(), root=tmp_path))
    assert (sampler.read()["memory_left_bytes"], sampler.counters["memory_limit"].kind) == (left, kind)


def test_shared_pages_count_only_where_they_are_new(tmp_path):
    write(tmp_path, host())
    sampler, held = Memory(Sampled(0, root=tmp_path)), []
    for files in (host(), host(400), host(700, 800)):
        write(tmp_path, files)
        held.append(sampler.read()["memory_bytes"] / 1024)
    assert held == [100, 100, 400]


def test_the_own_cores_busy_and_stolen_times_are_counted_apart(tmp_path):
    own, stat = min(os.sched_getaffinity(0)), tmp_path / "proc/stat"
    stat.parent.mkdir()
    sampler = Cpu(Sampled(threading.get_native_id(), root=tmp_path))
    for ticks in ("100 0 50 900 1 2 3 10 0 0", "200 20 80 999 9 9 9 50 7 0"):
        stat.write_text(f"cpu  {ticks}\ncpu{own} {ticks}\ncpu9999 {ticks}\nintr 5 0\n")
        readings = sampler.read()
    assert (readings["cores_busy_s"], readings["cores_stolen_s"]) == (1.5, 0.4)


def test_only_the_computing_of_our_own_threads_counts_as_background():
    def compute(seconds):
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass

    sampler, worker = Cpu(Sampled(threading.get_native_id())), Worker("test")
    before = sampler.read()["background_cpu_s"]
    worker.submit(lambda: compute(0.05))
    worker.submit(lambda: time.sleep(0.3))
    compute(0.3)
    assert worker.close(time.monotonic() + 30)
    assert 0.05 <= sampler.read()["background_cpu_s"] - before < 0.3

"""Test hosts on one machine: network namespaces on a bridge, each with its own hostname and link speed.

    with namespace_hosts(4, rates={2: 94e6}) as hosts:
        subprocess.run([*hosts[1].prefix, "hostname"], env={**os.environ, **hosts[1].env})

The namespaces have no names. Each belongs to a process that waits on a pipe from its maker, so parallel test
runs cannot collide, and nothing outlives even a test run that is killed. No host has a route off the bridge.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

INTERFACE = "link0"
MTU = 1500  # veth's default
# tbf counts whole Ethernet frames. Of a frame's 1,514 bytes, 1,448 are TCP's payload.
GOODPUT_SHARE = (MTU - 52) / (MTU + 14)
# The bucket must hold one of TCP's 64 kB segments, and what the link sends while tbf's timer is late.
MIN_BURST_BYTES, BURST_S = 96 * 1024, 0.001
COMMAND_TIMEOUT_S = 20


@dataclass(frozen=True)
class Host:
    """One test host. It can be pickled, and is valid while its `namespace_hosts` block lasts."""

    name: str
    address: str
    bits_per_s: float | None  # the line rate; None where the link is not shaped
    keeper_pid: int
    interface: str = INTERFACE

    @property
    def env(self) -> dict[str, str]:
        return {"GLOO_SOCKET_IFNAME": self.interface}

    @property
    def prefix(self) -> list[str]:
        """Put this before a command to run it on the host. The command keeps the process id."""
        return ["nsenter", f"--target={self.keeper_pid}", "--net", "--uts"]

    def enter(self) -> None:
        """Move this process to the host and set `env`. Threads and sockets made earlier stay behind."""
        libc = ctypes.CDLL(None, use_errno=True)
        for kind in ("net", "uts"):
            with open(f"/proc/{self.keeper_pid}/ns/{kind}") as namespace:
                if libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace of {self.name}")
        os.environ.update(self.env)


@contextmanager
def namespace_hosts(count: int, rates: float | Mapping[int, float] | None = None) -> Iterator[list[Host]]:
    """Hosts named node0, node1, ... `rates` is in bit/s, both ways: one for all, or by the host's index."""
    with ExitStack() as stack:
        switch = stack.enter_context(_namespace("switch"))
        _batch(switch, "ip", "link add bridge0 type bridge", "link set bridge0 up")
        hosts = []
        for index in range(count):
            name, port = f"node{index}", f"port{index}"
            rate = rates.get(index) if isinstance(rates, Mapping) else rates
            host = Host(name, f"10.77.0.{index + 1}", rate, stack.enter_context(_namespace(name)))
            _batch(
                switch,
                "ip",
                f"link add {port} type veth peer name {INTERFACE} netns {host.keeper_pid}",
                f"link set {port} master bridge0 up",
            )
            _batch(
                host.keeper_pid,
                "ip",
                "link set lo up",
                f"address add {host.address}/24 dev {INTERFACE}",
                f"link set {INTERFACE} up",
            )
            if rate:
                burst = max(MIN_BURST_BYTES, round(rate / 8 * BURST_S))
                shaper = f"root tbf rate {round(rate)}bit burst {burst} latency 300ms"
                _batch(switch, "tc", f"qdisc add dev {port} {shaper}")
                _batch(host.keeper_pid, "tc", f"qdisc add dev {INTERFACE} {shaper}")
            hosts.append(host)
        yield hosts


@cache
def why_no_hosts() -> str | None:
    """Why test hosts cannot be made on this machine, or None where they can. Tests skip with it."""
    if sys.platform != "linux":
        return "test hosts need Linux"
    if missing := [tool for tool in ("ip", "tc", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"test hosts need {', '.join(missing)} (iproute2 and util-linux)"
    try:
        with namespace_hosts(1, rates=1e9):
            return None
    except (OSError, subprocess.SubprocessError) as error:
        return f"test hosts cannot be made ({error}); run as root, or under `unshare -Urn`"


@contextmanager
def _namespace(hostname: str) -> Iterator[int]:
    """Yield the id of a process that holds a new network and hostname namespace."""
    keep = 'hostname "$0" && echo ready && exec cat'
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        ["unshare", "--net", "--uts", "sh", "-c", keep, hostname], text=True, **pipes
    ) as keeper:
        try:
            if not keeper.stdout.readline():
                raise OSError(keeper.stderr.read().strip())
            yield keeper.pid
        finally:
            keeper.kill()


def _batch(keeper_pid: int, tool: str, *commands: str) -> None:
    done = subprocess.run(
        ["nsenter", f"--target={keeper_pid}", "--net", tool, "-batch", "-"],
        input="\n".join(commands) + "\n",
        capture_output=True,
        text=True,
        timeout=COMMAND_TIMEOUT_S,
    )
    if done.returncode:
        raise OSError(f"{tool}: {done.stderr.strip()}")

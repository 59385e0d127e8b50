"""Reports a job that uses a slower transport than its hosts have, such as TCP beside InfiniBand."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ....analyse.run import Run
from ....records import wording
from ....records.facts import RankFacts
from ....records.phases import COMM
from ...model.claims import Claim, Label
from ...rule import Cause, Rule, Stage, culprits, for_trainer, where

# Less traffic than this is logging and heartbeats, not gradients.
MIN_TRAFFIC_BYTES = 10 * 2**20
# An interface must be rated this many times faster to be worth moving to.
FASTER = 2.0
# With less comm than this, a slower transport does this job no harm.
HARMLESS = 0.05


@dataclass(frozen=True)
class _Detour:
    kind: str
    what: str
    fix: str
    removable: float = 1.0  # the share of comm that the better transport would save, at most


class SlowTransport(Rule):
    name = "slow-transport"
    stage = Stage.COUNTED
    detects = (
        "gloo carries GPU gradients; a host has an active RDMA port but the traffic goes over sockets; or "
        "the traffic uses a slower physical interface than the host has. "
        "The cost is the comm that the faster transport could save at most."
    )
    matters = "These fall back silently, and can be ten times slower than the hardware allows."
    fix = "Use NCCL; install the RDMA user libraries; name the fast interface and route over it."
    false_alarms = (
        "A faster interface that does not reach the other hosts, and traffic of other programs, which the "
        "interface counters include."
    )
    unseen_on_hardware = "All of it."

    def check(self, run: Run) -> Iterator[Claim | Cause]:
        if run.world_size == 1:
            return
        found: dict[str, tuple[_Detour, list[int]]] = {}
        for rank in sorted(rank for rank, facts in run.meta.ranks.items() if _has_a_choice(facts)):
            for detour in _detours(run, rank):
                found.setdefault(detour.kind, (detour, []))[1].append(rank)
        if not found:
            return
        said: dict[str, Any] = {
            "ranks": culprits(run, {rank for _, ranks in found.values() for rank in ranks}),
            "phase": "comm",
            "message": " ".join(f"{detour.what}{where(run, ranks)}." for detour, ranks in found.values()),
            "evidence": {"kinds": list(found)},
            "fix": " ".join(detour.fix for detour, _ in found.values()),
        }
        if not run.communication_measured:
            yield Cause(at_least="warning", **said)
            return
        saved = run.rounds.phases[..., COMM] * max(detour.removable for detour, _ in found.values())
        is_harmless = run.rounds.share(run.rounds.gain_ms(saved)) < HARMLESS and "gloo" not in found
        label = Label(bound="at most", **said)
        yield Claim({COMM: saved}, lambda loss: label, at_least="info" if is_harmless else "warning")


def _has_a_choice(facts: RankFacts) -> bool:
    machine = facts.machine
    return facts.device.kind == "cuda" or len(machine.interfaces) > 1 or bool(machine.rdma_devices)


def _detours(run: Run, rank: int) -> Iterator[_Detour]:
    facts, counters = run.facts(rank), run.counters(rank)
    machine, on_gpu = facts.machine, facts.device.kind == "cuda"
    nccl = on_gpu and "nccl" in (facts.backend or "")
    if on_gpu and facts.backend == "gloo":
        fix = for_trainer(
            run,
            "Use the nccl backend.",
            lightning="Use the nccl backend: DDPStrategy(process_group_backend='nccl').",
            fabric="Use the nccl backend: DDPStrategy(process_group_backend='nccl').",
            ignite="Use the nccl backend: idist.Parallel(backend='nccl').",
            transformers="Use the nccl backend: ddp_backend='nccl' in TrainingArguments.",
            accelerate="Use the nccl backend: InitProcessGroupKwargs(backend='nccl').",
        )
        yield _Detour("gloo", "gloo carries GPU gradients through host memory", fix)
    sent = {name: bytes_ for name, bytes_ in counters.sent_bytes.items() if name != "lo"}
    if len(run.hosts) == 1 or not sent or max(sent.values()) < MIN_TRAFFIC_BYTES:
        return
    if (counters.rdma_sent_bytes or 0) >= max(sent.values()) / 10:
        return
    physical = {interface.name: interface for interface in machine.interfaces if interface.physical}
    busiest = max(sent, key=lambda name: (name in physical and sent[name] >= MIN_TRAFFIC_BYTES, sent[name]))
    if (
        nccl
        and machine.rdma_devices
        and (counters.rdma_sent_bytes is not None or counters.verbs_loaded is False)
    ):
        if facts.environment.get("NCCL_IB_DISABLE", "0") != "0":
            fix = "Unset NCCL_IB_DISABLE."
        elif counters.verbs_loaded is False:
            fix = "Install the RDMA user libraries (rdma-core, libibverbs) in the image."
        else:
            fix = (
                "Run once with NCCL_DEBUG=INFO to see why NCCL chose sockets; check NCCL_IB_HCA and "
                "/dev/infiniband."
            )
        idle = wording.listed(machine.rdma_devices)
        yield _Detour("rdma", f"Traffic goes over sockets on {busiest} while RDMA ({idle}) is idle", fix)
    elif busiest in physical and (rated := physical[busiest].rated_bits_per_s):
        best = max(physical.values(), key=lambda interface: interface.rated_bits_per_s or 0)
        if (best_rated := best.rated_bits_per_s or 0) >= FASTER * rated:
            variable = f"{'NCCL' if nccl else 'GLOO'}_SOCKET_IFNAME"
            named = facts.environment.get(variable, "").lstrip("=") == best.name
            yield _Detour(
                "interface",
                f"Traffic leaves by {busiest} ({wording.rate(rated)}) although {best.name} is rated "
                f"{wording.rate(best_rated)}",
                f"{variable} names {best.name} already, so add a route to the other hosts over it."
                if named
                else f"Set {variable}={best.name}, and check that the route to the other hosts uses it.",
                1 - rated / best_rated,
            )

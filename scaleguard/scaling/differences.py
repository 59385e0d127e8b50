"""What differs between runs, apart from their timings."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from ..analyse.mesh import Mesh
from ..records import wording
from ..records.facts import RankFacts
from ..records.meta import RunMeta

UNSET, MESH = "unset", "mesh"
HOSTS, MODEL, TRAINED, DATA_SET = "hosts", "model", "trainable parameters", "data set length"


class Difference(Struct, frozen=True):
    """A setting that is not the same in all runs."""

    setting: str
    values: list[str]  # one for each run; where a run's ranks disagree, all their values


def differences(all_settings: Sequence[dict[str, str]]) -> list[Difference]:
    names = dict.fromkeys(name for found in all_settings for name in found)
    rows = (Difference(name, [found.get(name, UNSET) for found in all_settings]) for name in names)
    return [row for row in rows if len(set(row.values)) > 1]


def settings(meta: RunMeta) -> dict[str, str]:
    """Everything about a run's setup that can change its speed, by name."""
    by_host: dict[str, list[int]] = {}
    for rank in sorted(meta.ranks):
        by_host.setdefault(meta.ranks[rank].host, []).append(rank)
    mesh = Mesh.of(meta)
    # A host's first and last rank stand for the ones between, which keeps this quick for thousands.
    described = [
        dict(_describe(meta.ranks[rank], mesh)) for own in by_host.values() for rank in {own[0], own[-1]}
    ]
    found = {
        HOSTS: wording.listed(host_names(meta)) or UNSET,
        "ranks per host": wording.listed(map(str, sorted({len(own) for own in by_host.values()}))) or UNSET,
        MESH: mesh.report().name if mesh.splits_the_model else "data parallel",
        "script": meta.script or UNSET,
    }
    for name in dict.fromkeys(name for own in described for name in own):
        found[name] = wording.listed(sorted({own.get(name, UNSET) for own in described}))
    if any(counters.anomaly_detection for counters in meta.counters.values()):
        found["anomaly detection"] = "on"
    return found


def host_names(meta: RunMeta) -> list[str]:
    """The machines of a run. A pod's name is new every time, so its node counts where that is known."""
    return sorted({facts.node or facts.host for facts in meta.ranks.values()})


def _describe(facts: RankFacts, mesh: Mesh) -> Iterator[tuple[str, str]]:
    whole = (mesh.splits_the_model and mesh.model) or facts.model
    machine, model, loader = facts.machine, facts.model, facts.loader
    rated = [link.rated_bits_per_s for link in machine.interfaces if link.physical and link.rated_bits_per_s]
    known: dict[str, object] = {
        "container": machine.container or "none",
        "CPU": machine.cpu_model,
        "cores allowed": machine.cores and wording.core_count(machine.cores),
        "CPU limit": f"{machine.quota_cores:g} cores" if machine.quota_cores else "none",
        "threads": machine.threads,
        "device": facts.device.name or facts.device.kind,
        "/dev/shm": machine.shm_bytes and wording.size(machine.shm_bytes),
        "fastest interface": wording.rate(max(rated)) if rated else None,
        "RDMA devices": len(machine.rdma_devices) or "none",
        "backend": facts.backend or "none",
        "trainer": facts.trainer,
        MODEL: whole.name and f"{whole.name} ({wording.count(whole.parameters, 'parameter')})",
        TRAINED: wording.size(whole.gradient_bytes) if whole.gradient_bytes else None,
        "parallelism": "DataParallel" if model.data_parallel else model.parallelism,
        "find_unused_parameters": "on" if model.find_unused_parameters else "off",
        "communication hook": "on" if model.has_comm_hook else None,
        "grouping by length": "on" if facts.groups_by_length else None,
        "distributed debug level": facts.debug_level,
        "sampler": loader.sampler,
        DATA_SET: loader.dataset_length,
        "loader workers": loader.workers,
        "persistent workers": "on" if loader.persistent_workers else "off",
        "set by --apply": ", ".join(f"{name}={value}" for name, value in sorted(facts.applied.items())),
    }
    for name, value in (known | facts.versions | facts.environment).items():
        if value not in (None, ""):
            yield name, str(value)

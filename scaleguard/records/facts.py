"""What is known about a rank besides its timings. Each field has a default, in case reading it fails."""

from msgspec import field

from .base import Record
from .batching import UNDESCRIBED, Batching
from .splitting import UNSPLIT, Flops, Role, Splitting
from .weights import Stale

# This class of Accelerate's reads the whole of a stream on every rank, and keeps that rank's share.
STREAM_SHARD = "IterableDatasetShard"


class Interface(Record, frozen=True):
    name: str = ""
    physical: bool = False
    rated_bits_per_s: float | None = None


class Machine(Record, frozen=True):
    """The rank's share of its host."""

    kernel_id: str = ""  # equal for containers that share one machine
    cpu_model: str = ""
    host_cores: int = 0
    cores: str = ""  # the affinity mask, as in "0-3,8"
    quota_cores: float | None = None
    cgroup: str = ""  # equal for processes under one quota
    threads: int = 1
    container: str | None = None
    shm_bytes: int | None = None
    interfaces: tuple[Interface, ...] = ()
    rdma_devices: tuple[str, ...] = ()  # those with an active port


class Device(Record, frozen=True):
    kind: str = "cpu"
    index: int | None = None
    name: str = ""
    uuid: str = ""
    visible_gpus: int = 0


class DataParallelUse(Record, frozen=True):
    path: str = ""  # where in the model; empty at its top
    devices: int = 0


class Model(Record, frozen=True):
    name: str = ""
    parameters: int = 0  # Those that FSDP, ZeRO or DTensor shard count in full.
    # Of those, so many are marked as differing between the ranks of an expert group, and of a tensor group.
    expert_parameters: int = 0
    tensor_parameters: int = 0
    has_dtensors: bool = False
    bytes: int = 0  # of its parameters and buffers
    gradient_bytes: int = 0
    gpus: int = 0  # how many hold its parameters or replicas
    parallelism: str = "none"  # none, ddp, fsdp1, fsdp2, tensor, deepspeed, xla or horovod
    # The lowest rank and the size of the group that this rank averages gradients with.
    data_group: tuple[int, int] | None = None
    find_unused_parameters: bool = False
    has_comm_hook: bool = False
    data_parallel: tuple[DataParallelUse, ...] = ()


class Loader(Record, frozen=True):
    sampler: str = ""  # its class name
    samplers: tuple[str, ...] = ()  # those of all that it draws from, the outermost first
    # "distributed", "whole" (every index once), "stream" (no sampler) or "custom"
    sampling: str = "custom"
    # This rank's part and the number of parts, over all the samplers and wrappers that split the data.
    shard: tuple[int, int] | None = None
    splitters: tuple[str, ...] = ()  # the class names of those, the outermost first
    shards_elsewhere: bool = False  # Replicas beyond the process group may have the other parts.
    sampler_length: int | None = None  # of the data set that a DistributedSampler was made for
    shuffle_seed: int | None = None  # of a DistributedSampler that shuffles
    dataset_length: int | None = None
    dataset_start: int | None = None  # where the data set begins in a larger one that it was cut from
    workers: int | None = None
    persistent_workers: bool = False


class RankFacts(Record, frozen=True):
    """What holds for a rank throughout the run."""

    host: str = ""
    node: str | None = None  # the machine under a pod, if the pod's environment names it
    trainer: str = ""
    backend: str | None = None
    clock: str = "host"
    trainer_world_size: int | None = None  # how many processes the trainer was configured for
    step_budget: int | None = None
    debug_level: str = "OFF"
    versions: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)  # an allow-list of tuning variables
    launcher: dict[str, str] = field(default_factory=dict)  # an allow-list of rank and size variables
    machine: Machine = field(default_factory=Machine)
    device: Device = field(default_factory=Device)
    model: Model = field(default_factory=Model)
    loader: Loader = field(default_factory=Loader)
    batching: Batching = UNDESCRIBED
    groups: dict[int, Role] = field(default_factory=dict)  # the process groups that it uses, by label
    splitting: Splitting = UNSPLIT
    unmeasured: dict[str, str] = field(default_factory=dict)  # phase -> why
    # These are the settings of `scaleguard run --apply`, and those of them that have found nothing to change.
    applied: dict[str, str] = field(default_factory=dict)
    not_applied: dict[str, str] = field(default_factory=dict)
    stopped_at_step: int | None = None  # where a fault of ScaleGuard's own ended the measuring

    @property
    def groups_by_length(self) -> bool:
        samplers = self.loader.sampler, *self.loader.samplers
        return self.batching.groups_by_length or any("LengthGrouped" in name for name in samplers)


class GpuCounters(Record, frozen=True):
    samples: int = 0
    utilisation: float = 0.0  # mean, 0 to 1
    clock_share: float = 1.0  # mean SM clock over the highest
    throttled: dict[str, int] = field(default_factory=dict)  # reason -> samples
    allocator_retries: int = 0


class Connection(Record, frozen=True):
    """What a rank has sent to one other host over TCP."""

    peer: int = 0  # a checksum of its address
    bytes: int = 0  # that it has acknowledged
    busy_s: float = 0.0  # There were bytes to send, or sent ones that were not yet acknowledged.
    blocked_s: float = 0.0  # the part of that in which the peer's buffer was full
    sampled_bits_per_s: int = 0  # by the kernel's own samples, which leave pauses out but may catch a burst


class Traffic(Record, frozen=True):
    """A rank's busiest connections over some stretch of time."""

    seconds: float = 0.0
    connections: tuple[Connection, ...] = ()


class RdmaPorts(Record, frozen=True):
    """The RDMA ports of a rank's host that carry traffic."""

    bits_per_s: float | None = None  # the lowest rate that any has negotiated
    errors: int = 0
    wait_ticks: int = 0  # The ports had data to send, and no credit from the switch.


class MemoryLimit(Record, frozen=True):
    """The limit that a rank's memory would reach first."""

    kind: str = "host"  # or "cgroup"
    bytes: int = 0
    cgroup: str = ""  # equal for a machine's processes under one limit


class Passes(Record, frozen=True):
    """What the passes over the training loader have shown."""

    same_order: int = 0  # how many passes there were, if all began alike
    may_not_shuffle: bool = False  # The loader's attributes do not say whether it is meant to shuffle.
    batches_per_step: int = 1  # that the loop takes from a loader of all the samples
    # The rest is known only of a sampler of the user's own, and only of passes that reached their end.
    completed: int = 0
    drawn: int = 0  # indices, in the first of them
    batch_size: int = 0
    probes: int = 0  # how many indices are watched, the same on every rank
    seen_first: bytes = b""  # a bit for each of those that the first pass drew
    seen: bytes = b""  # the same for all passes


class ValidationLoader(Record, frozen=True):
    sampler: str = ""  # its class name; empty for a stream
    batches: int = 0  # in a pass
    seconds: float = 0.0  # over all passes
    whole: bool = False  # The loop works on every batch that the loader has.


class Counters(Record, frozen=True):
    """What a rank has counted since warm-up ended. Its times and sums end with the last whole step."""

    seconds: float = 0.0
    cpu_s: float = 0.0
    background_cpu_s: float = 0.0  # the part of that which went to ScaleGuard's threads, with the sinks
    run_queue_s: float = 0.0  # the training thread was ready to run and had no core
    throttled_s: float = 0.0
    cores_busy_s: float = 0.0  # all the time that any process ran on the training thread's cores
    cores_stolen_s: float = 0.0  # the time for which a hypervisor took those cores away
    worker_cpu_s: float = 0.0
    worker_cores: str = ""
    worker_samples: int = 0
    worker_queue_s: float = 0.0
    workers_ahead: float | None = None  # the share of all fetches that left the next batches ready
    sent_bytes: dict[str, int] = field(default_factory=dict)  # by interface
    rdma_sent_bytes: int | None = None
    rdma: RdmaPorts | None = None
    verbs_loaded: bool | None = None
    addresses: tuple[int, ...] = ()  # checksums of those from which it talks to other hosts
    traffic: Traffic | None = None
    recent_traffic: Traffic | None = None  # of the last few seconds
    memory_limit: MemoryLimit | None = None
    gpu: GpuCounters | None = None
    compilations: int = 0
    anomaly_detection: bool = False
    unused_parameters: bool | None = None
    gradient_bits: int = 0  # of each value in the latest reduction
    bucket_bytes: tuple[int, ...] = ()  # DDP's buckets, in the order they are reduced
    bucket_ready: tuple[float, ...] = ()  # in one process: the share of backward before each is complete
    overlap_ms: float | None = None  # from the first bucket's launch to the end of backward
    # In one process, these are means over the first steps that ran backward. Both are 0 where each such step
    # ran it once, through the same parameters.
    backward_passes: float = 0.0
    backward_bytes: float = 0.0  # the gradients that a step's passes computed, summed over the passes
    # These count from the first step.
    flops: Flops | None = None
    microbatches: int = 0  # the backward passes in a pipeline stage's latest update, if each is whole
    weights_move: bool = False  # whether the latest reading of the weights showed a change
    stale: Stale | None = None
    local_sgd: bool = False  # The job uses torch's local SGD classes, or all-reduces weights in place.
    saved_bytes: int = 0  # the most that `torch.save` has written in one step
    saved_tensor_bytes: int = 0  # the size of the tensors in that, which may be parts of larger ones
    passes: Passes | None = None
    validation: tuple[ValidationLoader, ...] = ()


class Duplicates(Record, frozen=True):
    """What the fingerprints of early batches showed. The fingerprints themselves are never stored."""

    groups: tuple[tuple[int, ...], ...] = ()  # data-parallel ranks that train on the same samples
    evidence: str = ""  # "batches", "samples" or "dataset"
    repeated_by_workers: tuple[int, ...] = ()  # ranks whose loader workers each yield the whole stream
    distinct_batches: bool = False  # no two ranks were seen with the same batch
    distinct_datasets: bool = False  # every rank's data set differs from every other's
    own_sources: bool = False  # Each replica's data already differs before the loader splits it.
    # The replicas list different samples, perhaps only because each made them at random.
    own_listings: bool = False
    same_draws: tuple[int, ...] = ()  # data-parallel ranks whose steps draw the same random numbers
    validation: tuple[int, ...] = ()  # the validation loaders that give all data-parallel ranks the same

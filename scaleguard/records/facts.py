"""What is known about a rank besides its timings. Every field has a default, so a failed probe loses one."""

from msgspec import Struct, field


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Has no cycles. Tracked, those that rank 0 gets from each rank would bring on full collections."""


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
    parameters: int = 0
    gradient_bytes: int = 0
    gpus: int = 0  # how many hold its parameters or replicas
    parallelism: str = "none"  # none, ddp, fsdp1, fsdp2, tensor, deepspeed, xla or horovod
    # The lowest rank and the size of the group that this rank averages gradients with.
    data_group: tuple[int, int] | None = None
    find_unused_parameters: bool = False
    data_parallel: tuple[DataParallelUse, ...] = ()


class Loader(Record, frozen=True):
    sampler: str = ""  # its class name
    # "distributed", "whole" (every index once), "stream" (no sampler) or "custom"
    sampling: str = "custom"
    shard: tuple[int, int] | None = None  # a distributed sampler's rank and replicas
    dataset_length: int | None = None
    workers: int | None = None
    persistent_workers: bool = False


class RankFacts(Record, frozen=True):
    """What holds for a rank throughout the run."""

    host: str = ""
    node: str | None = None  # the machine under a pod, where the pod is told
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
    unmeasured: dict[str, str] = field(default_factory=dict)  # phase -> why


class GpuCounters(Record, frozen=True):
    samples: int = 0
    utilisation: float = 0.0  # mean, 0 to 1
    clock_share: float = 1.0  # mean SM clock over the highest
    throttled: dict[str, int] = field(default_factory=dict)  # reason -> samples
    allocator_retries: int = 0


class Counters(Record, frozen=True):
    """What a rank has counted since warm-up ended."""

    seconds: float = 0.0
    cpu_s: float = 0.0
    run_queue_s: float = 0.0  # the training thread was ready to run and had no core
    throttled_s: float = 0.0
    cores_busy_s: float = 0.0  # all the time that any process ran on the training thread's cores
    worker_cpu_s: float = 0.0
    worker_cores: str = ""
    worker_samples: int = 0
    worker_queue_s: float = 0.0
    workers_ahead: float | None = None  # the share of all fetches that left the next batches ready
    sent_bytes: dict[str, int] = field(default_factory=dict)  # by interface
    rdma_sent_bytes: int | None = None
    verbs_loaded: bool | None = None
    gpu: GpuCounters | None = None
    compilations: int = 0
    anomaly_detection: bool = False
    unused_parameters: bool | None = None
    bucket_bytes: tuple[int, ...] = ()  # DDP's buckets, in the order they are reduced
    bucket_ready: tuple[float, ...] = ()  # in one process: the share of backward before each is complete
    overlap_ms: float | None = None  # from the first bucket's launch to the end of backward


class Duplicates(Record, frozen=True):
    """What the fingerprints of early batches showed. The fingerprints themselves are never stored."""

    groups: tuple[tuple[int, ...], ...] = ()  # data-parallel ranks that train on the same samples
    evidence: str = ""  # "batches", "samples" or "dataset"
    repeated_by_workers: tuple[int, ...] = ()  # ranks whose loader workers each yield the whole stream
    distinct_batches: bool = False  # no two ranks were seen with the same batch

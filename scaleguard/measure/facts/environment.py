"""The names, versions and variables around a rank. Only listed variables are read: others hold secrets."""

import platform
import socket
import sys
from collections.abc import Mapping

from ...records.wording import printable

LAUNCHER = """
    RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK NODE_RANK PET_NNODES PET_NPROC_PER_NODE
    PET_NODE_RANK TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT OMPI_COMM_WORLD_SIZE PMI_SIZE
    SLURM_STEP_NUM_TASKS SLURM_NTASKS SLURM_NNODES SLURM_NTASKS_PER_NODE SLURM_NODEID SLURM_JOB_NAME
    SLURM_JOB_ID SLURM_RESTART_COUNT
    SLURM_GPUS_ON_NODE SLURM_JOB_GPUS HOROVOD_SIZE
""".split()  # noqa: SIM905
TUNING = """
    CUDA_VISIBLE_DEVICES CUDA_LAUNCH_BLOCKING CUDA_DEVICE_MAX_CONNECTIONS PYTORCH_CUDA_ALLOC_CONF
    PYTORCH_ALLOC_CONF TORCH_DISTRIBUTED_DEBUG TORCH_NCCL_BLOCKING_WAIT TORCH_NCCL_ASYNC_ERROR_HANDLING
    NCCL_ALGO NCCL_PROTO NCCL_DEBUG NCCL_NET NCCL_SOCKET_IFNAME NCCL_SOCKET_NTHREADS NCCL_NSOCKS_PERTHREAD
    NCCL_IB_DISABLE NCCL_IB_HCA NCCL_IB_GID_INDEX NCCL_NET_GDR_LEVEL NCCL_P2P_DISABLE NCCL_P2P_LEVEL
    NCCL_SHM_DISABLE NCCL_BUFFSIZE NCCL_MIN_NCHANNELS NCCL_MAX_NCHANNELS NCCL_CROSS_NIC GLOO_SOCKET_IFNAME
    GLOO_DEVICE_TRANSPORT OMP_NUM_THREADS OMP_PROC_BIND OMP_PLACES OMP_WAIT_POLICY MKL_NUM_THREADS
    OPENBLAS_NUM_THREADS KMP_AFFINITY KMP_BLOCKTIME GOMP_CPU_AFFINITY HOROVOD_FUSION_THRESHOLD
    HOROVOD_CYCLE_TIME HOROVOD_GLOO_IFACE
""".split()  # noqa: SIM905
LIBRARIES = (
    "scaleguard",
    "torch",
    "lightning",
    "pytorch_lightning",
    "ignite",
    "transformers",
    "horovod",
    "deepspeed",
)
# Kubernetes tells a pod its machine only through a variable that the manifest sets, usually one of these.
NODE_VARIABLES = ("NODE_NAME", "K8S_NODE_NAME", "KUBERNETES_NODE_NAME", "MY_NODE_NAME")
# A pod's hostname is its name, except under `hostNetwork`, where it is the machine's.
POD_VARIABLES = ("POD_NAME", "K8S_POD_NAME", "KUBERNETES_POD_NAME", "MY_POD_NAME")
# horovodrun and MPICH's launcher copy the first host's variables to every rank, the names above included.
COPIED_ENVIRONMENT = ("HOROVOD_HOSTNAME", "MPI_LOCALNRANKS")


def host_and_node(environ: Mapping[str, str]) -> tuple[str, str | None]:
    """The name of this rank's host or pod, and for a pod the name of its machine."""
    if _first(environ, COPIED_ENVIRONMENT):
        environ = {}
    host = _first(environ, ("SLURMD_NODENAME", *POD_VARIABLES)) or printable(socket.gethostname())
    node = _first(environ, NODE_VARIABLES)
    return host, node if node != host else None


def launcher_variables(environ: Mapping[str, str]) -> dict[str, str]:
    marker = {"KUBERNETES": "1"} if "KUBERNETES_SERVICE_HOST" in environ else {}
    return {name: printable(environ[name]) for name in LAUNCHER if name in environ} | marker


def tuning_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: printable(environ[name]) for name in TUNING if name in environ}


def versions() -> dict[str, str]:
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in LIBRARIES}
    found["cuda"] = getattr(sys.modules.get("torch.version"), "cuda", None)
    return {"python": platform.python_version()} | {name: str(v) for name, v in found.items() if v}


def _first(environ: Mapping[str, str], names: tuple[str, ...]) -> str | None:
    return next((printable(environ[name]) for name in names if environ.get(name)), None)

"""Reads from a stack which stage a program is in, and whether it waits for other ranks."""

from dataclasses import dataclass
from datetime import timedelta
from types import FrameType

from ...records.packet import AGENTS_RENDEZVOUS, RENDEZVOUS
from ..stacks.frames import is_compiling, is_own, library_frames, module_of

# The stage that a frame indicates, by its module and function.
STAGES = {
    ("torch.distributed.distributed_c10d", "init_process_group"): RENDEZVOUS,
    ("torch.distributed.elastic.agent.server.api", "_rendezvous"): AGENTS_RENDEZVOUS,
    ("lightning.trainer.connectors.data_connector", "prepare_data"): "prepare_data",
    ("lightning.trainer.call", "_call_setup_hook"): "setup",
    ("lightning.trainer.call", "_call_teardown_hook"): "teardown",
    ("lightning.trainer.trainer", "_run_sanity_check"): "the sanity check",
    ("lightning.trainer.trainer", "_validate_impl"): "validate",
    ("lightning.trainer.trainer", "_test_impl"): "test",
    ("lightning.trainer.trainer", "_predict_impl"): "predict",
    ("transformers.trainer", "evaluate"): "evaluate",
    ("transformers.trainer", "predict"): "predict",
}
# These functions show that a trainer is running. The parent of spawned ranks waits outside them.
TRAINERS = {
    ("lightning.trainer.trainer", "_run"),
    ("ignite.engine.engine", "run"),
    ("transformers.trainer", "train"),
    ("transformers.trainer", "evaluate"),
    ("transformers.trainer", "predict"),
}
COLLECTIVES = {
    ("lightning.fabric.utilities.distributed", "__exit__"): "the barrier after prepare_data",
    ("lightning_fabric.utilities.distributed", "__exit__"): "the barrier after prepare_data",
    ("torch.distributed.utils", "_verify_param_shape_across_processes"): "DDP's check of the model",
    ("torch.distributed.utils", "_sync_params_and_buffers"): "DDP's broadcast of the weights",
    ("torch.nn.parallel.distributed", "_distributed_broadcast_coalesced"): "DDP's broadcast of the buffers",
}
C10D = "torch.distributed.distributed_c10d"
WAITING_CALLS = (
    *("all_", "barrier", "monitored_barrier", "broadcast", "gather", "reduce", "scatter"),
    *("send", "recv", "new_group", "destroy_process_group"),
)
DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd", "IPython.terminal.embed")


@dataclass(frozen=True)
class Position:
    stage: str  # It is empty where the stack shows none.
    collective: str | None
    in_trainer: bool
    in_debugger: bool
    compiling: bool
    innermost_module: str
    importing: bool  # It runs a library's import, and none of the user's code within that.
    # Inside `init_process_group`, these are its method, rank and world size.
    meeting: tuple[object, ...] | None
    timeout_s: float = 0.0  # the timeout of that `init_process_group`

    @property
    def is_waiting(self) -> bool:
        return self.collective is not None or self.stage in (RENDEZVOUS, AGENTS_RENDEZVOUS)


def position_of(frames: list[FrameType]) -> Position:
    stage, collective, in_trainer, meeting = "", None, False, None
    timeout = None
    for module, function, frame in library_frames(frames):
        stage = stage or STAGES.get((module, function), "")
        in_trainer |= (module, function) in TRAINERS
        is_collective = module == C10D and function.startswith(WAITING_CALLS)
        collective = function if is_collective else COLLECTIVES.get((module, function), collective)
        if (module, function) == (C10D, "init_process_group"):
            meeting = tuple(map(frame.f_locals.get, ("init_method", "rank", "world_size")))
            timeout = frame.f_locals.get("timeout")
    innermost = next((f for f in frames if is_own(f) or f.f_code.co_name == "_find_and_load"), None)
    return Position(
        stage=stage,
        collective=None if meeting else collective,
        in_trainer=in_trainer,
        in_debugger=any(module_of(frame).startswith(DEBUGGERS) for frame in frames),
        compiling=is_compiling(frames) and (innermost is None or is_own(innermost)),
        innermost_module=module_of(frames[0]) if frames else "",
        importing=innermost is not None and not is_own(innermost),
        meeting=meeting,
        timeout_s=timeout.total_seconds() if type(timeout) is timedelta else 0.0,
    )

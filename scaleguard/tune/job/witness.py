"""Notes what `tune` needs to know of a rank in a trial: where the script makes things, and how it trains."""

import math
import weakref
from collections import Counter
from pathlib import Path
from threading import get_ident
from typing import Any

import torch
import torch.utils.checkpoint
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from ...measure.core.memory import local_part
from ...measure.core.passive import class_name, is_a
from ...measure.core.wrapping import Function, wrap
from ...measure.facts.job import find_job
from ...measure.stacks.frames import frames_of, is_own
from ...storage.documents import compact_json
from ..change import ANOMALY, DDP, LOADER, OPTIMIZER, RECOMPUTING
from ..notes import FUSED_OPTIMIZERS, RankNotes, rank_file
from . import loaders
from .draws import seed_process
from .passes import Passes

MAX_NUMBERS = 20_000
Place = tuple[str, int]


class Witness:
    def __init__(self, folder: Path, is_checked: bool) -> None:
        self._folder, self._notes, self._rank = folder, RankNotes(), 0
        self._loaders_made: dict[int, Place | None] = {}  # by data set, since trainers make a loader anew
        self._numbers: list[tuple[Any, bool]] = []  # tensors, each with whether it is a loss
        self._watched: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self._passes: Counter[int] = Counter()  # by model, since the latest update
        self._accumulations: Counter[int] = Counter()  # how many updates have followed so many passes
        seed_process()
        wrap(DataLoader, "__init__", self._make_loader)
        wrap(DataLoader, "__iter__", self._open_loader)
        wrap(DistributedDataParallel, "__init__", self._make_ddp)
        wrap(DistributedDataParallel, "forward", self._forward, torch.is_grad_enabled)
        register_optimizer_step_post_hook(self._count_passes)
        wrap(torch.optim.Optimizer, "__init__", self._make_optimizer)
        wrap(torch, "set_anomaly_enabled", self._set_anomaly)
        wrap(torch.utils.checkpoint, "checkpoint", self._recompute, lambda: not self._notes.recomputes)
        if is_checked:
            self._notes.passes = Passes(folder).seen
            wrap(torch.autograd, "backward", self._backward, lambda: len(self._numbers) < MAX_NUMBERS)
            register_optimizer_step_post_hook(self._updated)

    def run_begins(self) -> None:
        self._rank = find_job().rank

    def write(self) -> None:
        """Writes the rank's notes. The tensors are read only now, since reading them waits for a GPU."""
        notes, values = self._notes, [float(tensor) for tensor, _ in self._numbers]
        notes.numbers = [value if math.isfinite(value) else None for value in values]
        notes.losses = [
            one for one, (_, is_loss) in zip(notes.numbers, self._numbers, strict=True) if is_loss
        ]
        notes.passes_an_update = max(self._accumulations, key=self._accumulations.__getitem__, default=0)
        notes.dataset_changes = loaders.dataset_has_changed
        rank_file(self._folder, self._rank).write_bytes(compact_json(notes))

    def _note(self, kind: str, place: Place | None) -> None:
        if place:
            self._notes.places.setdefault(kind, place)

    def _make_loader(self, original: Function, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self._loaders_made.setdefault(id(loader.dataset), _users_line())

    def _open_loader(self, original: Function, loader: Any, /) -> Any:
        iterator, notes = original(loader), self._notes
        if loaders.is_for_training():
            self._note(LOADER, self._loaders_made.get(id(loader.dataset)))
            notes.datasets = sorted({*notes.datasets, class_name(loader.dataset)})
            notes.prefetch_factor, notes.pins_memory = (
                int(loader.prefetch_factor or 0),
                bool(loader.pin_memory),
            )
        return iterator

    def _make_ddp(self, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        self._note(DDP, _users_line())
        self._notes.has_gradient_views = bool(model.gradient_as_bucket_view)

    def _forward(self, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._passes[id(model)] += 1
        return original(model, *args, **kwargs)

    def _count_passes(self, *_: object) -> None:
        if not is_dynamo_compiling() and self._passes:
            self._accumulations[max(self._passes.values())] += 1
            self._passes.clear()

    def _make_optimizer(self, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._note(OPTIMIZER, _users_line())
        has_fused_form = any(type(optimizer) is getattr(torch.optim, name) for name in FUSED_OPTIMIZERS)
        self._notes.can_fuse |= has_fused_form and not optimizer.defaults.get("fused")

    def _set_anomaly(self, original: Function, /, enabled: bool, check_nan: bool = True) -> None:
        if enabled and ANOMALY not in self._notes.places:
            self._note(ANOMALY, _users_line())
        original(enabled, check_nan)

    def _recompute(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._notes.recomputes = True
            self._note(RECOMPUTING, _users_line())
        return original(*args, **kwargs)

    def _backward(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        loss = local_part(args[0]) if args and is_a(args[0], torch.Tensor) else None
        if loss is not None and loss.numel() == 1 and loss.is_floating_point():
            self._numbers.append((loss.detach(), True))
        return original(*args, **kwargs)

    def _updated(self, optimizer: Any, *_: object) -> None:
        """Records one gradient's norm.

        A wrong gradient shows there at once, whereas the loss would drift too slowly to be told from
        rounding.
        """
        if is_dynamo_compiling() or len(self._numbers) >= MAX_NUMBERS:
            return
        if optimizer not in self._watched:
            # A bias before a normalisation has a gradient of nothing but rounding errors.
            weights = [one for group in optimizer.param_groups for one in group["params"] if one.dim() > 1]
            self._watched[optimizer] = [one for one in weights if one.grad is not None][-1:]
        for weight in self._watched[optimizer]:
            if weight.grad is not None and (gradient := local_part(weight.grad)) is not None:
                self._numbers.append((torch.linalg.vector_norm(gradient.detach()), False))


def _users_line() -> Place | None:
    frame = next(filter(is_own, frames_of(get_ident())), None)
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None

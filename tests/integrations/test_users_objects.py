"""ScaleGuard runs none of the user's code, changes none of their data, and does not show in their model."""

import dataclasses
import functools
import inspect
import random
import resource
import sys
from collections import UserDict
from collections.abc import Mapping

import cloudpickle
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, Sampler

from scaleguard.measure.batches.contents import contents_of, guess_samples
from tests.support.jobs import Delay, Job, run_job
from tests.support.leftovers import leftovers, wrappers
from tests.support.ranks import run_ranks
from tests.support.tiny import LOOPS, Batches, Net, fit, ones
from tests.support.trainers import build

pytestmark = [pytest.mark.untimed, pytest.mark.filterwarnings("ignore")]
every_loop = pytest.mark.parametrize("kind", LOOPS)
CALLS = []
SPIED = "getitem iter len repr str eq hash bool getattribute contains index float array torch_function"


def spying(base, **members):
    """A subclass of `base` that notes each call of a special method or property, and draws random numbers."""

    def spy(name):
        def method(self, *args, **kwargs):
            CALLS.append((base.__name__, name, random.random(), torch.rand(1).item(), np.random.rand()))
            if name == "__torch_function__":
                with torch._C.DisableTorchFunctionSubclass():
                    return args[0](*args[2], **(args[3] or {}) if len(args) > 3 else {})
            return getattr(base, name)(self, *args, **kwargs)

        return classmethod(method) if name == "__torch_function__" else method

    names = [f"__{name}__" for name in SPIED.split()] + ["keys", "values", "items"]
    spies = {name: spy(name) for name in names if getattr(base, name, None) is not None}
    noted = property(lambda self: CALLS.append((base.__name__, "property")) or 4)
    return type(f"Spy{base.__name__}", (base,), spies | {"num_graphs": noted, "sampler": noted} | members)


class Holder:
    def __init__(self, values=()):
        for at, value in enumerate(values):
            object.__setattr__(self, f"field{at}", value)


class Lazy(Mapping):
    def __init__(self, values):
        self.stored, self.order = list(values), 3

    def __getitem__(self, key):
        return torch.randn(4, 8)

    def __iter__(self):
        return iter(["x"])

    def __len__(self):
        return 1


@dataclasses.dataclass(slots=True)
class Slotted:
    first: object
    rest: object


SPY = {base: spying(base) for base in (list, tuple, dict, UserDict, str, int, Holder, Lazy, Slotted)}
SpyTensor, SpyArray = spying(torch.Tensor), spying(np.ndarray)
LEAVES = [
    lambda: torch.arange(12.0).reshape(4, 3),
    lambda: torch.ones(4, 3, requires_grad=True).t(),
    lambda: torch.ones(4, 2).bfloat16(),
    lambda: torch.ones(1).expand(10**5, 10**5),
    lambda: torch.eye(4).to_sparse(),
    lambda: torch.empty(4, device="meta"),
    lambda: torch.empty(0),
    lambda: torch.ones(4, dtype=torch.complex64).conj(),
    lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    lambda: torch.ones(4).as_subclass(SpyTensor),
    lambda: np.ones((4, 2)).view(SpyArray),
    lambda: np.array([SPY[Holder]()], object),
    lambda: SPY[str]("text"),
    lambda: [SPY[int](1), SPY[Holder](), 2],
    lambda: 10**5000,
    lambda: "\udcff",
    lambda: None,
]


def keyed(values):
    return {f"key{at}": value for at, value in enumerate(values)}


CONTAINERS = [
    list,
    tuple,
    keyed,
    *(SPY[base] for base in (list, tuple, Holder, Lazy)),
    lambda values: SPY[dict](keyed(values)),
    lambda values: SPY[UserDict](keyed(values)),
    lambda values: SPY[Slotted](values[:1], values[1:]),
]
recipes = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.tuples(st.sampled_from(CONTAINERS), st.lists(inner, max_size=3)),
    max_leaves=6,
)


def made(recipe):
    return recipe() if callable(recipe) else recipe[0]([made(inner) for inner in recipe[1]])


class Rows(Dataset):
    def __init__(self, extra):
        self.rows, self.extra = list(range(3)), extra

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return index


class Order(Sampler):
    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        return 3


DATA_SETS = [spying(Rows), Rows, lambda extra: SPY[list]([extra] * 3)]
SpyOrder = spying(Order)


@every_loop
@settings(
    derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(batch=recipes, extra=recipes, data_set=st.sampled_from(DATA_SETS), own_sampler=st.booleans())
def test_odd_batches_and_data_sets_train_the_same(
    kind, tmp_path, caplog, batch, extra, data_set, own_sampler
):
    outcomes = []
    fit(kind, ones(1))  # The trainer's own imports draw random numbers.
    for output_dir in (None, tmp_path):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        CALLS.clear()
        order = {"sampler": SpyOrder()} if own_sampler else {"shuffle": True}
        loader = DataLoader(data_set(made(extra)), collate_fn=lambda _: made(batch), **order)
        net, guard = fit(kind, loader, output_dir, inputs=lambda _: torch.randn(4, 8))
        states = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        outcomes.append((CALLS[:], net.layer.weight.tolist(), states))
    assert outcomes[1] == outcomes[0]
    assert guard.report.steps == 3 and "Training is not affected" not in caplog.text


@every_loop
def test_a_batch_that_augments_on_access_is_of_unknown_size(kind, tmp_path):
    weights = []
    for output_dir in (None, tmp_path):
        torch.manual_seed(0)
        net, guard = fit(
            kind, Batches([Lazy([torch.ones(100)])] * 10), output_dir, inputs=lambda batch: batch["x"]
        )
        weights.append(net.layer.weight.tolist())
    assert weights[0] == weights[1]
    assert guard.report.samples_per_s is None and "batch_size" in guard.report.unmeasured["samples_per_s"]


@every_loop
def test_a_reused_buffer_can_still_be_resized(kind, tmp_path):
    buffer = torch.empty(0)
    batches = (torch.stack([torch.ones(8)] * (4 + at), out=buffer.resize_(0)) for at in range(10))
    assert fit(kind, Batches(batches, 10), tmp_path)[1].report.steps == 10


def test_a_torch_function_mode_sees_nothing_more(tmp_path):
    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            counts[-1] += 1
            return function(*args, **kwargs or {})

    counts = [0]
    for output_dir in (None, None, tmp_path):
        counts.append(0)
        with Counting():
            fit("plain", ones(), output_dir)
    assert counts[-1] == counts[-2]


@pytest.mark.parametrize(
    "large", [lambda n: {str(i): i for i in range(n)}, lambda n: [[str(i)] for i in range(n)]]
)
def test_the_work_on_a_batch_does_not_grow_with_what_it_carries(large):
    def lines_run(size):
        batch, lines = Slotted(torch.ones(4, 8), large(size)), []

        def trace(*_):
            lines.append(None)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            assert (guess_samples(contents := contents_of(batch)), contents.elements) == (4, 32)
        finally:
            sys.settrace(before)
        return len(lines)

    assert lines_run(50_000) == lines_run(100)


def peak_megabytes(rank, kind, output_dir):
    fit(kind, ones(), output_dir)
    text = bytes(range(256)) * 2**19
    loader = DataLoader(Rows([text, text.decode("latin-1")]), collate_fn=lambda _: (torch.ones(4, 8), [text]))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    fit(kind, loader, output_dir, inputs=lambda batch: batch[0])
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


@every_loop
def test_a_large_attribute_is_not_copied(kind, tmp_path):
    assert run_ranks(peak_megabytes, 1, kind, tmp_path)[0] < 50


def traced(net):
    class Tracer(torch.fx.Tracer):
        def is_leaf_module(self, module, name):
            return module is net

    return str(Tracer().trace(torch.nn.Sequential(net))), torch.fx.symbolic_trace(net).code


def exported(net, strict):
    program = torch.export.export(torch.nn.Sequential(net), (torch.ones(4, 8),), strict=strict)
    stacks = [list(node.meta.get("nn_module_stack", {}).values()) for node in program.graph.nodes]
    return str(program.graph), stacks, list(program.state_dict)


def looks(rank, kind, output_dir):
    class Local(Net):
        """cloudpickle stores such a class with all its methods."""

    def look(place, net):
        pickled = cloudpickle.dumps(net)
        assert b"scaleguard" not in pickled and not cloudpickle.loads(pickled)._forward_pre_hooks
        if place not in seen:
            seen[place] = traced(net), exported(net, False), exported(net, True)

    outcomes = []
    for folder in (None, output_dir):
        seen, net = {}, Local()
        before = functools.partial(lambda net, batch: look("before forward", net) or batch, net)
        guard = fit(
            kind, ones(), folder, net=net, inputs=before, after_step=functools.partial(look, "after")
        )[1]
        outcomes.append(seen)
    return outcomes, guard.report, leftovers()


@every_loop
def test_cloudpickle_fx_and_export_see_the_same_model(kind, tmp_path):
    (without, with_), report, left = run_ranks(looks, 1, kind, tmp_path)[0]
    assert with_ == without and len(with_) == 2 and left == []
    assert report.ranks[0].phases_ms["forward"] > 0


def test_a_wrapped_class_of_the_users_still_pickles(tmp_path):
    import lightning.pytorch as pl

    from scaleguard.measure.core.patches import Patches

    class Mine(pl.loggers.CSVLogger):
        def log_metrics(self, *_):
            return "mine"

    patches, held = Patches(lambda: True, print), pl.Trainer
    patches.wrap(Mine, "log_metrics", lambda original, *args: held and f"{original(*args)}, timed")
    assert Mine(tmp_path).log_metrics() == "mine, timed"
    assert b"timed" not in cloudpickle.dumps(Mine)
    patches.undo()
    assert Mine(tmp_path).log_metrics() == "mine"


def signatures(rank, job, output_dir):
    def look():
        for wrapper in wrappers():
            kinds = [one.kind for one in inspect.signature(wrapper, follow_wrapped=False).parameters.values()]
            found[wrapper.__qualname__] = [kind.name for kind in kinds if kind is not kind.POSITIONAL_ONLY]

    found = {}
    build(dataclasses.replace(job, delays=(Delay("forward", start=2, action=look),)), rank, output_dir).run()
    return found


@pytest.mark.parametrize("trainer", LOOPS)
def test_every_wrapper_takes_any_arguments(trainer, tmp_path):
    found = run_job(Job(trainer, steps=3), tmp_path, signatures).ranks[0]
    assert {"backward", "Optimizer.zero_grad", "_BaseDataLoaderIter.__next__"} <= found.keys()
    assert {name for name, kinds in found.items() if kinds != ["VAR_POSITIONAL", "VAR_KEYWORD"]} == set()


@pytest.mark.parametrize(
    ("kind", "owner", "name", "phase"),
    [
        ("plain", "torch.serialization", "_save", "checkpoint"),
        ("ignite", "ignite.handlers.Checkpoint", "__call__", "checkpoint"),
        ("lightning", "lightning.pytorch.Trainer", "save_checkpoint", "checkpoint"),
    ],
)
def test_a_wrapper_that_cannot_be_installed_is_reported(
    kind, owner, name, phase, tmp_path, monkeypatch, caplog
):
    monkeypatch.delattr(f"{owner}.{name}")
    report = fit(kind, ones(), tmp_path)[1].report
    assert report.ranks[0].phases_ms[phase] is None and name in report.unmeasured[phase]
    assert caplog.text.count(f"{name} is missing") == 1 and report.ranks[0].phases_ms["backward"] > 0

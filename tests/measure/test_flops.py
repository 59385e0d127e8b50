"""FLOPs from the shapes in autograd's graph, against torch's own counter, which runs the model again."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import scaleguard
from scaleguard.errors import ScaleGuardError

pytestmark = [
    pytest.mark.untimed,
    pytest.mark.skipif(
        not hasattr(torch.ones(1, requires_grad=True).sum().grad_fn, "_input_metadata"),
        reason="this torch's graph shows no shapes",
    ),
]


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(8, 8), nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self.second, self.first(x))


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(_, x, weight):
        return x @ weight

    @staticmethod
    def backward(_, gradient):
        return gradient, torch.ones(8, 8)


def attention(layer, x):
    heads = layer(x).view(4, 5, 2, 4).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


def report_of(model, shape, folder, **options):
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with scaleguard.watch(model, output_dir=folder, sinks=[], summary=False, **options) as guard:
        for batch in guard.steps(torch.rand(8, *shape)):
            model(batch).sum().backward()
            optimizer.step()
    return guard.report


def by_torch(model, shape):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.rand(shape)).sum().backward()
    return counter.get_total_flops()


MODELS = {
    "linear": (lambda: Through(lambda layer, x: layer(x.relu())), (4, 8)),
    "attention": (lambda: Through(attention), (4, 5, 8)),
    "einsum": (lambda: Through(lambda layer, x: torch.einsum("bik,bjk->bij", layer(x), x)), (4, 5, 8)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), (4, 5, 8)),
    "convolutions": (lambda: nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ConvTranspose2d(4, 2, 2)), (2, 3, 9, 9)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_count_is_torchs(name, tmp_path):
    make, shape = MODELS[name]
    report = report_of(make(), shape, tmp_path, peak_flops=1e12)
    assert report.model_flops_per_s * report.step_ms / 1000 == pytest.approx(
        by_torch(make(), shape), rel=1e-4
    )
    assert report.mfu == pytest.approx(report.model_flops_per_s / 1e12, rel=1e-4)
    assert "shapes" in report.flops_source and "peak_flops" in report.peak_source


@pytest.mark.parametrize("reentrant", [True, False])
def test_what_is_computed_again_to_save_memory_counts_once(reentrant, tmp_path):
    report = report_of(
        Through(lambda layer, x: checkpoint(layer, x, use_reentrant=reentrant)), (4, 8), tmp_path
    )
    plain = by_torch(MODELS["linear"][0](), (4, 8))
    assert report.model_flops_per_s * report.step_ms / 1000 == pytest.approx(plain, rel=1e-4)


def frozen():
    model = MODELS["linear"][0]()
    model.first.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (frozen, "frozen weights"),
        (lambda: Through(lambda layer, x: Fused.apply(x, layer.weight)), "Fused may multiply"),
        (lambda: Through(lambda layer, x: layer.weight @ x[0]), "FLOPs of Mv"),
        (lambda: torch.compile(MODELS["linear"][0](), backend="aot_eager"), "compiled"),
    ],
)
def test_a_count_that_would_be_a_guess_is_null_and_the_option_stands_in(make, why, tmp_path):
    report = report_of(make(), (4, 8), tmp_path, peak_flops=1e12)
    assert report.model_flops_per_s is report.mfu is None and why in report.unmeasured["mfu"]
    report = report_of(make(), (4, 8), tmp_path, flops_per_step=10**20)
    assert report.model_flops_per_s == pytest.approx(1e23 / report.step_ms, rel=1e-4)
    assert report.mfu is None and "peak_flops" in report.unmeasured["mfu"]


@pytest.mark.parametrize("options", [{"peak_flops": 989}, {"flops_per_step": 0}, {"peak_flops": "989e12"}])
def test_a_figure_that_cannot_be_meant_is_refused(options):
    with pytest.raises(ScaleGuardError, match="FLOPs"):
        scaleguard.watch(**options)

"""Frozen layers that bitsandbytes has quantised."""

import pytest
import torch
from torch import nn
from wrap_cases import captures, gradients

import comet_graph
from comet_graph.wrapping.stand_in import session_of

bnb = pytest.importorskip("bitsandbytes")

LAYERS = {
    "nf4": lambda *sizes: bnb.nn.Linear4bit(
        *sizes, quant_type="nf4", compress_statistics=False, compute_dtype=torch.float32
    ),
    "nested fp4": lambda *sizes: bnb.nn.Linear4bit(
        *sizes, compute_dtype=torch.bfloat16, quant_storage=torch.bfloat16
    ).requires_grad_(False),
    "int8": lambda *sizes: bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False),
    "int8 products": lambda *sizes: bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=1.5).eval(),
}


def network(kind):
    torch.manual_seed(0)
    make = LAYERS[kind]
    return nn.Sequential(nn.Linear(8, 64), make(64, 128), nn.GELU(), make(128, 64), nn.Linear(64, 4)).to("cpu")


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize(("kind", "autocast"), [*((kind, False) for kind in LAYERS), ("nf4", True)])
def test_a_quantised_layer_is_captured_and_gives_its_own_results(kind, autocast):
    x, net, seen = torch.randn(3, 5, 8), comet_graph.wrap(network(kind), policy="lossless"), []
    for runner in (net, network(kind)):
        with torch.autocast("cpu", enabled=autocast):
            seen.append((runner(x), gradients(runner, x)))
    tolerance = 2e-2 if autocast or kind == "nested fp4" else 1e-4
    torch.testing.assert_close(*seen, rtol=tolerance, atol=tolerance)
    planner = session_of(net).planner
    assert planner.is_whole and captures(net) <= 2  # a layer notes its type in its first call
    regions = [line.region for line in [*planner.programs.values()][-1][0].program.lines if line.region]
    kernels = [[step.kernel for step in region.steps] for region in regions]
    assert any({"packed_linear", "gelu"} <= set(each) for each in kernels) == (kind != "int8 products")

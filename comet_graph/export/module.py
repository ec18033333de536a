"""Builds the PyTorch module for a prepared graph, by running its generated source."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import onnx
import onnx_ir as ir
from torch import Tensor, nn

from comet_graph.errors import CometError
from comet_graph.export.source import generate, is_inline
from comet_graph.export.tensors import put_weights, to_torch, without_weights
from comet_graph.ir.plan import Plan
from comet_graph.passes.pipeline import make_plan
from comet_graph.runtime.network import Network, networks_in
from comet_graph.runtime.pickling import blank_model, model_class
from comet_graph.settings import Settings

_blank = blank_model  # as the first release's pickles call it


@dataclass(frozen=True)
class Origin:
    """What a module was built from. The weights are left out, since the module has them."""

    graph: bytes
    settings: Settings


def build(prepared: ir.Model, settings: Settings, shared: Mapping[str, Tensor] | None = None) -> Network:
    """The module takes the tensors in `shared` as they are, and copies of the graph's other weights."""
    return instantiate(prepared, make_plan(prepared, settings), shared or {})


def instantiate(prepared: ir.Model, plan: Plan, shared: Mapping[str, Tensor]) -> Network:
    source = generate(plan)
    tensors = {
        name: shared[name] if name in shared else to_torch(value)
        for name, value in plan.model.graph.initializers.items()
        if not is_inline(value)
    }
    net = model_class(source)(tensors)
    # Plain data, since it is pickled.
    net.__dict__["_origin"] = {"graph": without_weights(prepared), "settings": asdict(plan.settings)}
    return net


def origin_of(net: nn.Module) -> Origin:
    origin = networks_in(net)[0].__dict__.get("_origin")
    if origin is None:
        raise CometError(
            "A Model imported from model.py doesn't know its graph. Open the folder with comet_graph.load, "
            "and copy the weights over with load_state_dict."
        )
    return Origin(origin["graph"], Settings(**origin["settings"]))


def source_graph(net: nn.Module) -> ir.Model:
    """The prepared graph, with the module's weights as they are now."""
    model = ir.from_proto(onnx.load_model_from_string(origin_of(net).graph))
    put_weights(model, networks_in(net)[0].tensors(), "the module")
    return model

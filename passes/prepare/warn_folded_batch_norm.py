"""Warn when the exporter seems to have folded BatchNorm into the convolutions."""

import re
import warnings

import onnx_ir as ir

from comet_graph.errors import CometWarning
from comet_graph.ir import origin
from comet_graph.ir.queries import nodes_of, operand, optional_operand
from comet_graph.passes.prepare.weight_uses import NORMS

# Networks with this many convolutions and residual or depthwise ones among them are hardly trained without a norm.
_DEEP = 16


def warn_folded_batch_norm(model: ir.Model) -> None:
    if _looks_folded(model):
        warnings.warn(
            f"{origin.source(model)}: BatchNorm seems to have been folded into the convolutions. The model trains, "
            "but without normalisation, so use a small learning rate. To keep BatchNorm, export with "
            "torch.onnx.export(..., dynamo=False, training=torch.onnx.TrainingMode.TRAINING, "
            "do_constant_folding=False) or with torch.onnx.export(..., dynamo=True, optimize=False).",
            CometWarning,
            stacklevel=5,
        )


def _looks_folded(model: ir.Model) -> bool:
    graph = model.graph
    convolutions = nodes_of(graph, "Conv", "ConvTranspose")
    biased = [node for node in convolutions if optional_operand(node, 2) is not None]
    if tensors := origin.module_tensors(model):
        # The dynamo exporter lists what the module had, and names a folded bias after the weight.
        had_batch_norm = any(name.endswith("running_mean") for name, _ in tensors.values())
        none_left = bool(convolutions) and not nodes_of(graph, "BatchNormalization")
        renamed = any(str(operand(node, 2).name).endswith("weight_bias") for node in biased)
        return had_batch_norm and (none_left or renamed)
    if origin.is_from_pytorch(model):
        return any(all(origin.has_made_up_name(operand(node, k)) for k in (1, 2)) for node in biased)
    if nodes_of(graph, *NORMS):
        return False
    if any(re.search(r"batch_?norm|(\b|_)bn(\b|_|\d)", str(operand(node, 2).name), re.IGNORECASE) for node in biased):
        return True
    grouped = any(node.attributes.get_int("group", 1) > 2 for node in biased)
    residual = any(all(value and value.producer() for value in node.inputs) for node in nodes_of(graph, "Add", "Sum"))
    return len(biased) >= _DEEP and (grouped or residual) and not nodes_of(graph, "Sqrt")

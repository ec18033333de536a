"""With nothing compressed, a module must agree with onnxruntime's outputs and plain PyTorch's gradients."""

import math
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

import comet_graph
from comet_graph import api
from comet_graph.errors import CometError
from comet_graph.ir.queries import RANDOM
from comet_graph.measure.plain import Plain
from comet_graph.measure.workload import Batch, gradients, squared_norm
from comet_graph.runtime.network import Network

_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1}
_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 1e-2
_NUDGE = 1e-6  # a few units in float32's last place


@dataclass(frozen=True)
class Difference:
    name: str
    difference: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.difference <= self.tolerance


def is_always_random(net: Network) -> bool:
    """Whether the graph draws random numbers even in eval(), so that no other runtime can give the same outputs."""
    return any(node.op_type in RANDOM for node in api.source_graph(net).graph)


def check_outputs(net: Network, graph: Path, batch: Batch) -> list[Difference]:
    """Each output's largest difference, over its largest value."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    # The reference should be the file as it stands, not the result of another set of rewrites.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        feed = {name: x.cpu().numpy() for name, x in zip(net.input_names, batch.inputs, strict=True)}
        expected = [torch.from_numpy(y) for y in session.run(None, feed)]
    except Exception as error:  # onnxruntime's errors share no base class
        raise CometError(f"onnxruntime can't run {graph}: {error}") from error
    with torch.no_grad():
        results = net.eval()(*batch.inputs)
    outputs = zip(net.output_names, results if isinstance(results, tuple) else (results,), expected, strict=True)
    return [Difference(name, _difference(y.cpu(), z), _TOLERANCES.get(z.dtype, _TOLERANCE)) for name, y, z in outputs]


def _difference(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return math.inf
    if not expected.numel():
        return 0.0
    if not expected.is_floating_point():
        return float((found != expected).double().mean())
    found, expected = found.double(), expected.double()
    same = (found == expected) | (found.isnan() & expected.isnan())
    gaps = (found - expected).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
    return float(gaps.max()) / (float(expected.nan_to_num(0, 0, 0).abs().max()) or 1.0)


def check_exact_gradients(net: Network, batch: Batch) -> Difference:
    """The norm of the difference over the norm of the gradient, for all weights together."""
    plain = Plain(net).to(batch.inputs[0].device)
    # Sliced attention draws other dropout masks than one call does, and so does a GPU in another layout.
    draws = any(step.keywords.get("ratio") or step.keywords.get("dropout") for part in plain.segments for step in part)
    expected = gradients(plain.train(not draws), batch)
    with comet_graph.exact(net):
        found = gradients(net.train(not draws), batch)
    # Rounding alone flips ReLUs, and a deep untrained network amplifies that. This shows by how much.
    nudged = batch._replace(inputs=[_nudged(x) for x in batch.inputs])
    tolerance = max(_GRADIENT_TOLERANCE, 10 * _distance(gradients(plain, nudged), expected))
    return Difference("gradients", _distance(found, expected), tolerance)


def _nudged(x: Tensor) -> Tensor:
    return x * (1 + max(_NUDGE, torch.finfo(x.dtype).eps)) if x.is_floating_point() else x


def _distance(found: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    error = sum(squared_norm(found.get(name, 0) - grad) for name, grad in expected.items())
    return math.sqrt(error / (sum(map(squared_norm, expected.values())) or 1.0))

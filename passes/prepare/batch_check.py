"""Check that a graph treats each sample of a batch as it would treat that sample alone."""

import collections
from collections.abc import Iterator

import onnx_ir as ir
import torch

from comet_graph.errors import CometError, first_line
from comet_graph.ir import generic
from comet_graph.ir.queries import RANDOM, data_values, describe, is_float
from comet_graph.passes.prepare.choose_example import Example
from comet_graph.passes.prepare.tracing import MOST_REAL_ELEMENTS, Trace, Tracer, real_tensor, torch_dtype

# With the batch first in their inputs and outputs, these can't mix samples, so running them would prove nothing.
_ROW_BY_ROW = frozenset(
    {"Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "InstanceNormalization", "LRN", "Dropout"}
    | {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax", "ReduceSum"}
    | {"Relu", "LeakyRelu", "PRelu", "Elu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Gelu", "Erf"}
    | {"Add", "Sub", "Mul", "Div", "Sum", "Pow", "Sqrt", "Exp", "Cast", "Identity", "DropPath", "StopGradient"}
    | {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat"}
)
_ALONG_AN_AXIS = frozenset({"Softmax", "LogSoftmax", "LayerNormalization", "Split"})

_LOSSES = frozenset({"SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss", "ReduceMean"})


class BatchError(CometError):
    """Why a graph is tied to one batch size."""


def check_samples_are_independent(tracer: Tracer, example: Example, *, repaired: bool) -> None:
    graph = tracer.graph
    one, two, three = (tracer.run(example.at(batch)) for batch in (1, 2, 3))
    data = data_values(graph, example.batch_axes)
    axes, means = {}, _means_over_the_batch(graph, data, two)
    for node in graph:
        if node.outputs[0] in means:
            continue
        if not means.isdisjoint(node.inputs):
            raise BatchError(f"{describe(node)} reads a mean over the batch")
        if node.outputs[0] in data or node.op_type in RANDOM:
            axes.update({value: _batch_axis(node, two[value], three[value]) for value in node.outputs})
    axes.update(example.batch_axes)
    if repaired or not all(_is_row_by_row(node, axes, two, three) for node in graph if node.outputs[0] in axes):
        _compare_runs(tracer, example, axes, one, two)


def _means_over_the_batch(graph: ir.Graph, data: set[ir.Value], trace: Trace) -> set[ir.Value]:
    """Losses, and the scalars made from those alone. Unlike a sum, a mean has no divisor to bake in."""
    means: set[ir.Value] = set()
    for node in graph:
        y, read = trace.get(node.outputs[0]), data.intersection(node.inputs)
        if y is not None and y.dim() == 0 and read and len(node.outputs) == 1:
            averages = node.op_type in _LOSSES and node.attributes.get_string("reduction", "mean") == "mean"
            means.update(node.outputs if averages or read <= means else ())
    return means


def _batch_axis(node: ir.Node, two: torch.Tensor | None, three: torch.Tensor | None) -> int:
    if two is not None and three is not None and two.dim() == three.dim():
        grown = [axis for axis in range(two.dim()) if two.shape[axis] != three.shape[axis]]
        if len(grown) == 1 and 3 * two.shape[grown[0]] == 2 * three.shape[grown[0]]:
            return grown[0]
    raise BatchError(f"the result of {describe(node)} does not grow in step with the batch")


def _is_row_by_row(node: ir.Node, axes: dict[ir.Value, int], two: Trace, three: Trace) -> bool:
    for value in (*node.inputs, *node.outputs):
        if value is None:
            continue
        a, b = two[value], three[value]
        if a is None or b is None:
            return False
        if value in axes:
            if axes[value] != 0 or a.shape[0] != 2:
                return False
        elif node.op_type != "Reshape" and (maker := value.producer()) is not None:
            # Something made from the batch size, such as a divisor, would make the samples depend on it.
            is_view_of_weight = all(v is None or v.is_initializer() for v in maker.inputs)
            if not is_view_of_weight and (a.is_meta or b.is_meta or not torch.equal(a, b)):
                return False
    if node.op_type in _ALONG_AN_AXIS:
        first = two[node.outputs[0]]
        axis = node.attributes.get_int("axis", 0 if node.op_type == "Split" else -1)
        return first is not None and axis % first.dim() != 0
    return node.op_type in _ROW_BY_ROW


def _compare_runs(tracer: Tracer, example: Example, axes: dict[ir.Value, int], one: Trace, two: Trace) -> None:
    """Run two samples together and apart. Inner values are compared too, by their sums, which don't depend on
    layout: the outputs of an untrained network can be blind to a mistake deep inside it."""
    graph = tracer.graph
    if any(t is not None and t.numel() > MOST_REAL_ELEMENTS for v, t in two.items() if not v.is_initializer()):
        raise BatchError("its activations are too large to check another batch size")
    generator = torch.Generator().manual_seed(0)
    together = {value: _sample(value, shape, generator) for value, shape in example.at(2).items()}
    apart = [{v: x.narrow(axes[v], k, 1) if v in axes else x for v, x in together.items()} for k in (0, 1)]
    runs = [_run(list(graph), feeds, trace) for feeds, trace in zip([together, *apart], (two, one, one), strict=True)]
    half = any(value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) for value in axes)
    tolerance = 5e-2 if half else 2e-3
    for (value, both), (_, first), (_, second) in zip(*runs, strict=True):
        if value not in axes:
            continue
        agrees = not is_float(value) or _close(_total(both), _total(first) + _total(second), tolerance)
        if agrees and value.is_graph_output():
            halves = both.chunk(2, axes[value])
            agrees = all(
                _close(a.flatten(), b.flatten(), tolerance) for a, b in zip(halves, (first, second), strict=False)
            )
        if not agrees:
            raise BatchError(f"the samples of a batch affect each other at {value.name!r}")


def _sample(value: ir.Value, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Zeros and ones serve as token ids, segment ids and masks alike."""
    noise = torch.rand(shape, generator=generator)
    return (noise if is_float(value) else noise < 0.7).to(torch_dtype(value))


def _total(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float().nan_to_num(0, 0, 0).abs().clamp_(max=1e20).sum()


def _close(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> bool:
    a, b = (t.double().nan_to_num(0, 0, 0) for t in (a, b))
    return a.shape == b.shape and bool((a - b).norm() <= tolerance * b.norm() + 1e-6)


def _run(
    nodes: list[ir.Node], feeds: dict[ir.Value, torch.Tensor], trace: Trace
) -> Iterator[tuple[ir.Value, torch.Tensor]]:
    """Yield each value as it is computed, and free it after its last use."""
    values = dict(feeds)
    readers = collections.Counter(value for node in nodes for value in node.inputs)
    for node in nodes:
        inputs = [None if v is None else values[v] if v in values else real_tensor(v) for v in node.inputs]
        for value, tensor in zip(node.outputs, _evaluate(node, inputs, trace), strict=False):
            values[value] = tensor
            yield value, tensor
        readers.subtract(node.inputs)
        for read in node.inputs:
            if read is not None and not readers[read]:
                values.pop(read, None)


def _evaluate(node: ir.Node, inputs: list[torch.Tensor | None], trace: Trace) -> list[torch.Tensor]:
    like = trace.get(node.outputs[0])
    if node.op_type in RANDOM and like is not None:
        return [torch.full(like.shape, 0.5).to(like.dtype)]
    try:
        with torch.no_grad():
            return generic.evaluate(node, inputs)
    except CometError as error:
        raise BatchError(f"on trial data, {first_line(error)}") from error


def compute(tracer: Tracer, value: ir.Value, trace: Trace) -> torch.Tensor:
    """The real contents of a value that doesn't depend on the contents of the inputs."""
    if value.is_initializer():
        return real_tensor(value)
    feeds, needed, pending = {}, set(), [value]
    while pending:
        wanted = pending.pop()
        known, node = trace.get(wanted), wanted.producer()
        if known is not None and not known.is_meta:
            feeds[wanted] = known
        elif known is not None and known.numel() > MOST_REAL_ELEMENTS:
            raise BatchError(f"{wanted.name!r} is too large to check another batch size")
        elif node is not None and node not in needed:
            if node.op_type in RANDOM:
                raise BatchError(f"{describe(node)} draws random numbers for a fixed batch")
            needed.add(node)
            pending.extend(v for v in node.inputs if v is not None)
    if value in feeds:
        return feeds[value]
    return next(t for v, t in _run([node for node in tracer.graph if node in needed], feeds, trace) if v is value)

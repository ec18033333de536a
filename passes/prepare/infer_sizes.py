"""Record every value's size as a function of the batch, and name the inputs' free dimensions."""

import dataclasses
import re

import onnx_ir as ir
import torch

from comet_graph.ir import annotations
from comet_graph.passes.prepare.batch_axes import declared, is_free, symbol
from comet_graph.passes.prepare.choose_example import Example
from comet_graph.passes.prepare.tracing import ShapeError, Trace, Tracer

PROBES = (2, 3, 11)  # two points give the line, and the third checks it. Size 1 would broadcast and squeeze.
_INVENTED_SYMBOL = re.compile(r"unk_.*|.*dynamic.*|[su]\d+|.*_dim_?\d+", re.IGNORECASE)


def infer_sizes(tracer: Tracer, example: Example) -> list[Trace]:
    """Returns the traces, at different batch sizes, that the sizes came from."""
    graph = tracer.graph
    batches, traces = _probe(tracer, example)
    candidates = dataclasses.replace(example, shapes=example.at(batches[0])).other_sizes()
    resized = tracer.run_those_that_fit(candidates)
    _name_inputs(graph, example)
    for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
        pairs = _fit(batches, [trace[value] for trace in traces])
        value.metadata_props.pop("comet.sizes", None)
        if pairs is not None:
            annotations.set_sizes(value, pairs)
        if not value.is_graph_input():
            # With free sizes and no other one that runs, nothing is known to be fixed.
            others = [trace[value] for trace in resized] or [None] * bool(candidates)
            value.shape = _shape(value, traces[0][value], pairs, others)
    return traces


def has_open_sizes(graph: ir.Graph) -> bool:
    """True if some input has a free dimension besides the batch."""
    return any(is_free(dim) and symbol(dim) != "batch" for value in graph.inputs for dim in declared(value))


def _probe(tracer: Tracer, example: Example) -> tuple[tuple[int, ...], list[Trace]]:
    if not example.batch_axes:
        return (example.batch,), [tracer.run(example.shapes)]
    traces = [tracer.run(example.at(batch)) for batch in PROBES[:2]]
    try:
        return PROBES, [*traces, tracer.run(example.at(PROBES[2]))]
    except ShapeError:  # a table sliced by the batch size, say
        return PROBES[:2], traces


def _fit(batches: tuple[int, ...], tensors: list[torch.Tensor | None]) -> list[tuple[int, int]] | None:
    shapes = [tensor.shape for tensor in tensors if tensor is not None]
    if len(shapes) < len(tensors) or len({len(shape) for shape in shapes}) > 1:
        return None
    pairs = []
    for sizes in zip(*shapes, strict=True):
        per_sample = sizes[1] - sizes[0] if len(sizes) > 1 else 0
        fixed = sizes[0] - per_sample * batches[0]
        if any(per_sample * batch + fixed != size for batch, size in zip(batches, sizes, strict=True)):
            return None
        pairs.append((per_sample, fixed))
    return pairs


def _name_inputs(graph: ir.Graph, example: Example) -> None:
    main = next((symbol(declared(value)[axis]) for value, axis in example.batch_axes.items()), None)
    for value in graph.inputs:
        dims: list[int | str] = []
        for axis, (dim, size) in enumerate(zip(declared(value), example.shapes[value], strict=True)):
            name = symbol(dim)
            if axis == example.batch_axes.get(value):
                # A second batch with a name of its own, as of images beside texts, may have its own size.
                is_separate = name not in (None, main) and not _INVENTED_SYMBOL.fullmatch(name or "")
                dims.append(str(name) if is_separate else "batch")
            elif is_free(dim) and axis != example.fixed_axes.get(value):
                dims.append(name if name and name != "batch" else f"{value.name}_{axis}")
            else:
                dims.append(size)
        value.shape = ir.Shape(dims)


def _shape(
    value: ir.Value,
    tensor: torch.Tensor | None,
    pairs: list[tuple[int, int]] | None,
    resized: list[torch.Tensor | None],
) -> ir.Shape | None:
    """Numbers only where they hold for every input that the graph accepts."""
    promised = list(value.shape or ()) if value.is_graph_output() else []
    if tensor is None:  # ONNX wants a shape on every output
        return ir.Shape([None] * len(promised)) if value.is_graph_output() else None
    if pairs is None:
        return ir.Shape([None] * tensor.dim())
    dims: list[int | str | None] = []
    for axis, (per_sample, fixed) in enumerate(pairs):
        steady = all(t is not None and t.dim() == len(pairs) and t.shape[axis] == tensor.shape[axis] for t in resized)
        if steady and not per_sample:
            dims.append(fixed)
        elif steady and (per_sample, fixed) == (1, 0):
            dims.append("batch")
        else:
            dims.append(symbol(promised[axis]) if len(promised) == len(pairs) and not per_sample else None)
    return ir.Shape(dims)

"""Make the graph run at any batch size, or record that it can't."""

import dataclasses
from collections.abc import Iterator

import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.ir import annotations
from comet_graph.ir.editing import prune
from comet_graph.passes.prepare.batch_axes import BatchAxes, guess_batch_axes, symbol
from comet_graph.passes.prepare.batch_check import BatchError, check_samples_are_independent
from comet_graph.passes.prepare.batch_repair import Repair
from comet_graph.passes.prepare.choose_example import Example, Given
from comet_graph.passes.prepare.tracing import ShapeError, Tracer


def free_batch(model: ir.Model, tracer: Tracer, example: Example, given: Given) -> Example:
    """Returns the example to go on with, which has no batch axes if the batch is fixed."""
    if not example.batch_axes:
        return example
    if example.declared_free and _runs_as_declared(tracer, example):
        return example
    if example.declared_free and _runs(tracer, example, 1):
        example = dataclasses.replace(example, shapes=example.at(1), batch=1)
    reasons = []
    for attempt, prefer_last in _attempts(model.graph, example, given):
        repair = Repair(tracer, attempt, prefer_last)
        try:
            repair.apply()
            check_samples_are_independent(tracer, attempt, repaired=bool(repair.edits))
        except (ShapeError, BatchError) as error:
            reasons.append(str(error))
            repair.undo()
            prune(model.graph)
        else:
            prune(model.graph)
            return attempt
    for value, axis in example.batch_axes.items():
        if value in given and given[value][axis] != example.batch:
            raise CometError(
                f"the graph only works at batch size {example.batch}, not the {given[value][axis]} of --input-shape, "
                f"because {reasons[0]}. Export it with a dynamic batch dimension."
            )
    annotations.set_fixed_batch(model, example.batch, reasons[0])
    return example.with_fixed_batch()


def _attempts(graph: ir.Graph, example: Example, given: Given) -> Iterator[tuple[Example, bool]]:
    others = [guess for guess in guess_batch_axes(graph) if guess.axes != example.batch_axes]
    for guess in [BatchAxes(example.batch_axes, example.batch), *others]:
        attempt = Example(example.shapes | given, guess.axes, guess.baked or example.batch, example.declared_free)
        attempt.shapes = attempt.at(attempt.batch)
        yield attempt, False
        if attempt.batch == 1:  # then any dimension of size 1 could be the batch
            yield attempt, True


def _runs(tracer: Tracer, example: Example, batch: int) -> bool:
    try:
        tracer.run(example.at(batch))
    except ShapeError:
        return False
    return True


def _runs_as_declared(tracer: Tracer, example: Example) -> bool:
    """A file that calls its batch free is believed, unless it fails or its outputs belie their declared shapes."""
    names = {symbol(value.shape[axis]) for value, axis in example.batch_axes.items() if value.shape} - {None}
    try:
        two, three = tracer.run(example.at(2)), tracer.run(example.at(3))
    except ShapeError:
        return False
    for output in tracer.graph.outputs:
        a, b = two[output], three[output]
        if a is None or b is None or output.shape is None or not len(output.shape) == a.dim() == b.dim():
            continue
        for axis, dim in enumerate(output.shape):
            grows = a.shape[axis] != b.shape[axis]
            if (symbol(dim) in names and not grows) or (axis > 0 and isinstance(dim, int) and dim > 0 and grows):
                return False
    return True

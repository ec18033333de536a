"""Keep only what the chosen outputs need."""

import difflib
from collections.abc import Sequence

import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.ir.editing import prune
from comet_graph.ir.queries import is_used

STAYS = "comet.stays"  # in `value.meta`: an input that remains even if nothing reads it any more


def select_outputs(graph: ir.Graph, names: Sequence[str] | None) -> None:
    # Before IR version 4, every weight had to be listed as an input too.
    _keep_inputs(graph, [value for value in graph.inputs if not value.is_initializer()])
    if names:
        chosen = _look_up(graph, [names] if isinstance(names, str) else names)
        graph.outputs.clear()
        graph.outputs.extend(chosen)
    drop_unused(graph)


def drop_unused(graph: ir.Graph) -> None:
    prune(graph)
    _keep_inputs(graph, [value for value in graph.inputs if is_used(value) or STAYS in value.meta])


def _keep_inputs(graph: ir.Graph, kept: list[ir.Value]) -> None:
    graph.inputs.clear()
    graph.inputs.extend(kept)


def _look_up(graph: ir.Graph, names: Sequence[str]) -> list[ir.Value]:
    values = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    for name in names:
        if name not in values:
            close = difflib.get_close_matches(name, values) or [str(value.name) for value in graph.outputs]
            raise CometError(f"no value is named {name!r}. Give --output a value's name, such as {close}.")
        if names.count(name) > 1:
            raise CometError(f"the output {name!r} is asked for twice. Name it once.")
    return [values[name] for name in names]

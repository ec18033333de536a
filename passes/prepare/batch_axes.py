"""Where each input's batch may be. A file seldom says, and a recurrent state or a time-major sequence has it second."""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from comet_graph.ir.queries import is_float

Dim = int | ir.SymbolicDim

_BATCH_SYMBOL = re.compile(r"(.*_)?batch(_?size|_?dim)?|n|b|bs", re.IGNORECASE)
_MOST_GUESSES = 8  # for each place of the main input's batch


@dataclasses.dataclass
class BatchAxes:
    axes: dict[ir.Value, int]  # for the inputs that have a batch
    baked: int | None  # the batch size, if the file fixes it


def is_free(dim: Dim) -> bool:
    return not isinstance(dim, int) or dim < 0


def symbol(dim: Dim) -> str | None:
    name = None if isinstance(dim, int) else dim.value
    return name if isinstance(name, str) and name not in ("", "?", "None", "-1") else None


def declared(value: ir.Value) -> list[Dim]:
    assert value.shape is not None
    return list(value.shape)


def guess_batch_axes(graph: ir.Graph) -> list[BatchAxes]:
    """The likeliest first. Only running the graph tells which is right."""
    plain = _as_usual(graph)
    if not plain.axes:
        return [plain]
    # An image or a sequence says more about the batch than a vector beside it does.
    main = min(plain.axes, key=lambda value: (_named_axis(value) is None, len(declared(value)) < 2))
    others = list(_variants(graph, main, plain.axes[main], plain))
    guesses = [*others[:1], plain] if _leaves_out_a_state(graph, plain) else [plain]
    guesses += others
    dims = declared(main)
    is_sequence = len(dims) == 3 or (len(dims) == 2 and not is_float(main))
    if plain.baked and is_sequence and isinstance(dims[1], int) and dims[1] > 0:
        guesses += _variants(graph, main, 1, BatchAxes({}, dims[1]))
    return [guess for index, guess in enumerate(guesses) if guess not in guesses[:index]]


def _named_axis(value: ir.Value) -> int | None:
    return next((axis for axis, dim in enumerate(declared(value)) if _BATCH_SYMBOL.fullmatch(symbol(dim) or "")), None)


def _as_usual(graph: ir.Graph) -> BatchAxes:
    """The batch is where the file names it, or else first."""
    inputs = {value: declared(value) for value in graph.inputs if declared(value)}
    axes = {v: _named_axis(v) or 0 for v, dims in inputs.items() if _named_axis(v) is not None or is_free(dims[0])}
    if axes:
        return BatchAxes(axes, None)
    sizes = [dims[0] for dims in sorted(inputs.values(), key=lambda dims: len(dims) < 2)]
    if not sizes or not isinstance(sizes[0], int) or sizes[0] == 0:
        return BatchAxes({}, 1)
    return BatchAxes({value: 0 for value, dims in inputs.items() if dims[0] == sizes[0]}, sizes[0])


def _leaves_out_a_state(graph: ir.Graph, guess: BatchAxes) -> bool:
    """A state comes back as an output. Shared by all samples it might broadcast, but it couldn't be fed back."""
    returned = [list(value.shape) for value in graph.outputs if value.shape is not None]
    return any(value not in guess.axes and declared(value) in returned for value in graph.inputs)


def _variants(graph: ir.Graph, main: ir.Value, axis: int, plain: BatchAxes) -> Iterator[BatchAxes]:
    """Inputs of one shape, such as an LSTM's two states, move together."""
    groups = defaultdict(list)
    for value in graph.inputs:
        if value is not main:
            groups[str(value.shape)].append(value)
    choices = [_possible_axes(first, main, axis, plain) for first, *_ in groups.values()]
    for chosen in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
        found = {v: k for group, k in zip(groups.values(), chosen, strict=True) if k is not None for v in group}
        yield BatchAxes({main: axis} | found, plain.baked)


def _possible_axes(value: ir.Value, main: ir.Value, main_axis: int, plain: BatchAxes) -> list[int | None]:
    dims = declared(value)
    if plain.baked is None and value in plain.axes:
        return [plain.axes[value]]
    other_sizes = {symbol(dim) for axis, dim in enumerate(declared(main)) if axis != main_axis} - {None}
    fitting = [
        axis
        for axis, dim in enumerate(dims[:-1] if len(dims) > 2 else dims)  # the last of many holds features
        if dim == (plain.baked or 1) or (plain.baked is None and is_free(dim) and symbol(dim) not in other_sizes)
    ]
    return [*sorted(fitting, key=lambda axis: (not is_free(dims[axis]), axis != 1 or len(dims) != 3)), None]

"""Find the batch dimension, and input shapes at which the graph runs."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.passes.prepare.batch_axes import declared, guess_batch_axes, is_free, symbol
from comet_graph.passes.prepare.tracing import ShapeError, Trace, Tracer

Given = dict[ir.Value, tuple[int, ...]]

# Sizes to try for free dimensions, by the input's rank: sequences, images, volumes.
_SEQUENCE_SIZES = (128, 64, 16, 512, 16000, 1)
_IMAGE_SIZES = (224, 256, 32, 28, 64, 96, 128, 227, 299, 320, 384, 512, 640)
_VOLUME_SIZES = (32, 64, 16, 128)


@dataclasses.dataclass
class Example:
    """Input shapes at which the graph runs as it stands."""

    shapes: Given
    batch_axes: dict[ir.Value, int]  # for the inputs that have a batch
    batch: int
    declared_free: bool  # the file says that any batch size will do
    fixed_axes: dict[ir.Value, int] = dataclasses.field(default_factory=dict)  # batch axes that could not be freed

    def at(self, batch: int) -> Given:
        return {
            value: tuple(batch if axis == self.batch_axes.get(value) else n for axis, n in enumerate(shape))
            for value, shape in self.shapes.items()
        }

    def other_sizes(self) -> list[Given]:
        """The same batch with the other free dimensions changed, to see what depends on them."""
        axes = {value: _open_axes(value, self.batch_axes | self.fixed_axes) for value in self.shapes}
        if not any(axes.values()):
            return []
        # Channels that are declared free seldom are, so try leaving them alone too.
        spatial = {v: [k for k in axes[v] if k != 1 or len(self.shapes[v]) < 4] for v in axes}
        changes: list[Callable[[int], int]] = [lambda n: 2 * n, lambda n: n + 1, lambda n: (n + 1) // 2, lambda n: 1]
        return [
            {v: tuple(change(n) if k in chosen[v] else n for k, n in enumerate(self.shapes[v])) for v in self.shapes}
            for chosen in ([axes, spatial] if spatial != axes and any(spatial.values()) else [axes])
            for change in changes
        ]

    def with_fixed_batch(self) -> "Example":
        return dataclasses.replace(self, batch_axes={}, fixed_axes=self.batch_axes)


def match_input_shapes(graph: ir.Graph, input_shapes: Mapping[str, Sequence[int]] | None) -> Given:
    """Call this while unused inputs are still there, since shapes for them are accepted."""
    inputs = {str(value.name): value for value in graph.inputs if not value.is_initializer()}
    given = {}
    for name, shape in (input_shapes or {}).items():
        value = next(iter(inputs.values()), None) if name == "*" else inputs.get(name)
        if value is None:
            raise CometError(f"--input-shape names {name!r}, but the inputs are {list(inputs)}.")
        if not all(int(n) == n and n > 0 for n in shape):
            raise CometError(f"the shape {list(shape)} for input {name!r} must hold positive whole numbers.")
        if value.shape is not None and len(value.shape) != len(shape):
            raise CometError(
                f"input {name!r} has the {len(value.shape)} dimensions {value.shape}, but --input-shape gives "
                f"{list(shape)}. Give all of them, the batch included."
            )
        given[value] = tuple(int(n) for n in shape)
    return given


def choose_example(tracer: Tracer, given: Given) -> tuple[Example, Trace]:
    failures = []
    for example in candidate_examples(tracer.graph, given):
        try:
            trace = tracer.run(example.shapes)
        except ShapeError as error:
            failures.append((error, example))
            continue
        _check_overrides(tracer, example, trace)
        return example, trace
    raise no_example_fits(tracer.graph, given, *failures[0]) from failures[0][0]


def no_example_fits(graph: ir.Graph, given: Given, error: ShapeError, example: Example) -> CometError:
    return CometError(f"{error}. {_advice(graph, given, example.batch_axes)}")


def candidate_examples(graph: ir.Graph, given: Given) -> Iterator[Example]:
    for value in graph.inputs:
        _require_tensor(value, given)
    guesses, seen = guess_batch_axes(graph), []
    batches = _candidate_batches(graph, given, guesses[0].axes)
    for shapes, batch, guess in itertools.product(_candidate_shapes(graph, given), batches, guesses):
        example = Example(shapes, guess.axes, guess.baked or batch, declared_free=not guess.baked)
        example.shapes = example.at(example.batch)
        if example.shapes not in seen:
            seen.append(example.shapes)
            yield example


def _require_tensor(value: ir.Value, given: Given) -> None:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
        raise CometError(f"input {value.name!r} has the type {value.type}. Only tensors of numbers are supported.")
    if value.shape is None:
        if value not in given:
            raise CometError(
                f"the file gives no shape for input {value.name!r}. "
                f"Pass one, as in --input-shape {value.name}=1,3,224,224."
            )
        value.shape = ir.Shape([None] * len(given[value]))


def _candidate_batches(graph: ir.Graph, given: Given, batch_axes: dict[ir.Value, int]) -> list[int]:
    """A file may call its batch free and still have one size baked in."""
    hints = [given[value][axis] for value, axis in batch_axes.items() if value in given]
    hints += [v.shape[0] for v in graph.outputs if v.shape and isinstance(v.shape[0], int) and v.shape[0] > 0]
    return list(dict.fromkeys([2, 1, *hints[:2]]))


def _open_axes(value: ir.Value, batch_axes: dict[ir.Value, int]) -> list[int]:
    return [axis for axis, dim in enumerate(declared(value)) if is_free(dim) and axis != batch_axes.get(value)]


def _candidate_shapes(graph: ir.Graph, given: Given) -> Iterator[Given]:
    named = {
        symbol(dim): n
        for value in graph.inputs
        if value in given
        for dim, n in zip(declared(value), given[value], strict=True)
    }
    named.pop(None, None)
    for attempt in range(len(_IMAGE_SIZES)):
        for channels in (3, 1):
            yield {v: given.get(v) or _guess(v, named, attempt, channels) for v in graph.inputs}


def _guess(value: ir.Value, named: dict[str | None, int], attempt: int, channels: int) -> tuple[int, ...]:
    dims = declared(value)
    sizes = _SEQUENCE_SIZES if len(dims) < 4 else _IMAGE_SIZES if len(dims) == 4 else _VOLUME_SIZES
    guesses = [sizes[attempt % len(sizes)]] * len(dims)
    if len(dims) >= 4 and all(map(is_free, dims[1:])):
        guesses[1] = channels
    return tuple(
        dim if isinstance(dim, int) and dim >= 0 else named.get(symbol(dim), guess)
        for dim, guess in zip(dims, guesses, strict=True)
    )


def _as_declared(example: Example) -> Given:
    return {
        value: tuple(d if isinstance(d, int) and d >= 0 else n for d, n in zip(declared(value), shape, strict=True))
        for value, shape in example.shapes.items()
    }


def _check_overrides(tracer: Tracer, example: Example, trace: Trace) -> None:
    """--input-shape may change sizes that the file fixes, unless a Reshape would fold the change into the batch."""
    original = _as_declared(example)
    if original == example.shapes:
        return
    try:
        before = tracer.run(original)
    except ShapeError:
        return
    for output in tracer.graph.outputs:
        then, now = before[output], trace[output]
        if then is not None and now is not None and then.shape[:1] == (example.batch,) != now.shape[:1]:
            raise CometError(
                f"the graph has its input size baked in: with this --input-shape, output {output.name!r} would be "
                f"{list(now.shape)} for a batch of {example.batch}. Export the model at the size you want."
            )


def _advice(graph: ir.Graph, given: Given, batch_axes: dict[ir.Value, int]) -> str:
    for value in graph.inputs:
        if value not in given and _open_axes(value, batch_axes):
            return (
                f"The file leaves the shape {value.shape} of input {value.name!r} open and none of the usual sizes "
                f"fits. Pass one with --input-shape {value.name}=..."
            )
    if any(value in given for value in graph.inputs):
        return "Check --input-shape against the size that the model was made for."
    return "The weights or shapes in the file don't fit each other; export the model again."

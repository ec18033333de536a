"""The steps of reading a Caffe model, in the order in which their complaints are most useful."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from comet_graph import recipe
from comet_graph.errors import CometError, CometWarning
from comet_graph.importers.caffe import convert, data, losses, prototxt
from comet_graph.importers.caffe import solver as solvers
from comet_graph.importers.caffe import wiring as wirings
from comet_graph.importers.caffe.conversion import Conversion
from comet_graph.importers.caffe.layers import LAYER_TYPES
from comet_graph.importers.caffe.net import Layer, Net, parse_net
from comet_graph.importers.caffe.solver import SolverFile
from comet_graph.importers.caffe.weights import Weights
from comet_graph.importers.caffe.wiring import Wiring, Write
from comet_graph.ir.builder import Shape

KNOWN_TYPES = {*LAYER_TYPES, *data.DATA_LAYERS, *losses.LOSS_LAYERS, *losses.IGNORED_LAYERS}

PathLike = str | os.PathLike[str]


def read(
    path: PathLike,
    *,
    weights: PathLike | None = None,
    solver: PathLike | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    reinit: bool = False,
) -> ir.Model:
    """`path` is a net, or a solver that names one. The result carries a `comet_graph.recipe.Recipe`."""
    net, solver_file = _open(Path(path), solver)
    wiring = _connect(net, solver_file, outputs or ())
    supplied = data.inputs(wiring)
    chosen = [wiring.last[name] for name in dict.fromkeys(outputs or ())] or losses.default_outputs(wiring, supplied)
    needed = wiring.needed(chosen)
    _check_layers(net, wiring, needed if outputs else None, supplied, input_shapes or {})
    if not chosen:
        raise CometError(f"{net.block.path} computes nothing from its inputs. Add layers, or name an --output.")

    shapes = _input_shapes(net, supplied, needed, input_shapes or {})
    settings = solver_file.settings() if solver_file else None
    paths = [Path(weights)] if weights is not None else solver_file.weights() if solver_file else []
    trained = Weights(paths, wiring.layers)
    _check_weights_belong(net, trained)
    is_for_training = bool(solver_file or losses.terms(wiring))
    terms = [term for term in losses.terms(wiring) if all(w in chosen or w in supplied for w in term.reads)]
    ends = losses.graph_outputs(chosen, terms)
    conversion = convert.convert(convert.Job(net.name, wiring, shapes, ends, trained, reinit, is_for_training))

    model = conversion.graph.model
    names = {end: str(value.name) for end, value in zip(ends, model.graph.outputs, strict=True)}
    conversion.recipe.losses = [losses.describe(term, names, supplied) for term in terms]
    conversion.recipe.solver = settings
    conversion.recipe.train = data.feed(wiring.layers)
    conversion.recipe.test = data.feed(_test_layers(net, solver_file))
    recipe.set_recipe(model, conversion.recipe)
    _warn(net, conversion)
    return model


def read_feeds(path: PathLike, solver: PathLike | None = None) -> tuple[recipe.Feed | None, recipe.Feed | None]:
    """The data layers for training and for testing. Unlike `read`, this needs no shapes, which only the data has."""
    net, solver_file = _open(Path(path), solver)
    wiring = _connect(net, solver_file, ())
    _raise_faults(net)
    return data.feed(wiring.layers), data.feed(_test_layers(net, solver_file))


def _open(path: Path, solver: PathLike | None) -> tuple[Net, SolverFile | None]:
    block = prototxt.load(path)
    solver_file = None if solver is None else SolverFile.parse(prototxt.load(Path(solver)))
    if solvers.is_solver(block):
        own = SolverFile.parse(block)
        block, solver_file = own.train_net(), solver_file or own
    return parse_net(block), solver_file


def _connect(net: Net, solver_file: SolverFile | None, outputs: Sequence[str]) -> Wiring:
    state = wirings.state_for("TRAIN", net.state, *([solver_file.spec.train_state] if solver_file else []))
    try:
        return wirings.connect(net, state, outputs, fall_back=_first_fault(net) is None)
    except CometError:
        # Either of these may be why the layers don't connect.
        _refuse_unsupported(net, net.layers)
        _raise_faults(net)
        raise


def _check_layers(
    net: Net,
    wiring: Wiring,
    needed: set[Write] | None,
    supplied: list[Write],
    input_shapes: Mapping[str, Sequence[int]],
) -> None:
    """An unsupported layer is harmless if it only supplies data of a given shape, or if named outputs don't need it.

    Without named outputs (`needed` is None), any other might be a loss, so it can't be dropped.
    """
    given = {write for write in supplied if write.blob in input_shapes}
    given.update(supplied[:1] if data.FIRST_INPUT in input_shapes else [])
    if needed is not None:
        to_compute = needed - given
        _refuse_unsupported(net, [layer for layer in wiring.layers if not to_compute.isdisjoint(wiring.tops[layer])])
    elif any(layer.type not in KNOWN_TYPES and given.isdisjoint(wiring.tops[layer]) for layer in wiring.layers):
        _refuse_unsupported(net, net.layers)
    _raise_faults(net)


def _refuse_unsupported(net: Net, layers: list[Layer]) -> None:
    by_type: dict[str, list[Layer]] = {}
    for layer in layers:
        if layer.type not in KNOWN_TYPES:
            by_type.setdefault(layer.type, []).append(layer)
    if not by_type:
        return
    lines = [f"{net.block.path} uses layer types that are not supported:"]
    for name, (first, *others) in by_type.items():
        more = f" and {len(others)} more" if others else ""
        hint = prototxt.suggest(name, KNOWN_TYPES, likeness=0.9)  # ROIPooling is no typing slip
        if not first.spec.bottom:
            hint += f" If it supplies data, give --input-shape for each of {list(first.spec.top)} that is used."
        lines.append(f"  {name}: layer {first.name!r} at line {first.block.line}{more}.{hint}")
    lines.append("Remove or replace them, or name a blob before them with --output. docs/caffe.md lists the types.")
    raise CometError("\n".join(lines)) from None


def _first_fault(net: Net) -> CometError | None:
    faults = [*net.faults, *(layer.fault for layer in net.layers if layer.type in KNOWN_TYPES)]
    return next(filter(None, faults), None)


def _raise_faults(net: Net) -> None:
    if fault := _first_fault(net):
        raise fault from None


def _input_shapes(
    net: Net, supplied: list[Write], needed: set[Write], input_shapes: Mapping[str, Sequence[int]]
) -> dict[Write, Shape]:
    # A shape for another phase's input is as harmless as one for an unused input.
    elsewhere = {blob for layer in net.layers if not layer.spec.bottom for blob in layer.spec.top}
    elsewhere -= {write.blob for write in supplied}
    relevant = {name: shape for name, shape in input_shapes.items() if name not in elsewhere}
    given = data.given_shapes(supplied, relevant, str(net.block.path))
    shapes = {}
    for write in supplied:
        if write in needed:
            shape = given[write] if write in given else data.declared_shape(write)
            if shape is None:
                raise data.missing_shape(write)
            shapes[write] = shape
    return shapes


def _check_weights_belong(net: Net, weights: Weights) -> None:
    if weights.stored and weights.stored.keys().isdisjoint(layer.spec.name for layer in net.layers):
        raise CometError(
            f"{weights.source} has weights for none of the layers in {net.block.path}: "
            f"its layers are {_some(list(weights.stored))}. Give the .caffemodel that belongs to this net."
        )


def _test_layers(net: Net, solver_file: SolverFile | None) -> list[Layer]:
    states = solver_file.spec.test_state[:1] if solver_file else []
    separate = solver_file.test_net() if solver_file else None
    if separate:
        net = parse_net(separate)
        _raise_faults(net)
    return wirings.included(net, wirings.testing_state(net.state, *states))


def _warn(net: Net, conversion: Conversion) -> None:
    for text, layers in conversion.notes.items():
        warnings.warn(f"{net.block.path}: {text}: {_some(list(dict.fromkeys(layers)))}.", CometWarning, stacklevel=3)


def _some(names: list[str], shown: int = 4) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")

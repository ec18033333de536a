"""Separate the tensors that an exporter merged because they were equal, and keep real ties."""

import collections
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from comet_graph.ir import annotations, origin
from comet_graph.ir.editing import add_initializer
from comet_graph.ir.queries import array_of, is_float, is_uniform, made_by, nodes_of, reads_elements

Uses = list[tuple[ir.Node, int]]
_NORM_SLOTS = {1: "weight", 2: "bias", 3: "running_mean", 4: "running_var"}


def untie_weights(model: ir.Model) -> None:
    graph = model.graph
    tensors = {placeholder: name for placeholder, (name, _) in origin.module_tensors(model).items()}
    _lift_identities(graph, stand_for_tensors=not tensors)
    for value in list(graph.initializers.values()):
        array = array_of(value)
        if _is_undecided(value) and array is not None and array.ndim and len(value.uses()) > 1 and is_uniform(array):
            _split_uses(graph, value, array, tensors)
    if origin.is_from_pytorch(model) or origin.is_from_onnxruntime(model):
        _tie_transposed_embeddings(graph)


def _is_undecided(value: ir.Value | None) -> bool:
    return value is not None and value.is_initializer() and is_float(value) and annotations.role(value) is None


def _lift_identities(graph: ir.Graph, stand_for_tensors: bool) -> None:
    """The TorchScript exporter keeps one of several equal tensors and makes the rest Identities of it.
    The dynamo exporter's Identities are mere aliases."""
    shared = {node: len(node.inputs[0].uses()) > 1 for node in nodes_of(graph, "Identity") if node.inputs[0]}
    for node, has_other_readers in shared.items():
        source, alias = node.inputs[0], node.outputs[0]
        array = array_of(source)
        if source is None or array is None or alias.is_graph_output():
            continue
        if stand_for_tensors and _is_undecided(source) and has_other_readers and _is_own_tensor(alias, source, array):
            source = add_initializer(graph, str(alias.name), array)
        alias.replace_all_uses_with(source)
        graph.remove(node, safe=True)


def _is_own_tensor(alias: ir.Value, source: ir.Value, array: np.ndarray) -> bool:
    if not origin.has_made_up_name(alias):
        return True
    # Folding has erased the names. One module called twice is a tie; two modules that start equal are not.
    here, there = ({origin.call_site(node) for node in value.consumers()} - {None} for value in (alias, source))
    if here & there:
        return False
    return is_uniform(array) or not str(alias.name).startswith("/")


def _split_uses(graph: ir.Graph, value: ir.Value, array: np.ndarray, tensors: dict[str, str]) -> None:
    """Fresh biases and norm weights are all zeros or all ones, so sharing them says nothing about ties."""
    owners: dict[Hashable, Uses] = collections.defaultdict(list)
    for node, index in value.uses():
        if reads_elements(node, index):
            owners[_original_name(node, index, tensors) or _owner(node, index)].append((node, index))
    keeper = value.name if value.name in owners else next(iter(owners), None)
    for owner, uses in owners.items():
        if owner != keeper:
            copy = add_initializer(graph, owner if isinstance(owner, str) else str(value.name), array)
            for node, index in uses:
                node.replace_input_with(index, copy)


def _original_name(node: ir.Node, index: int, tensors: dict[str, str]) -> str | None:
    """The state_dict name of what this input was, where the exporter recorded the PyTorch call."""
    names = [tensors[p] for p in origin.placeholders_read_by(node) if p in tensors]
    if node.op_type == "InstanceNormalization" and made_by(node.inputs[0], "Reshape"):
        return None  # GroupNorm's own weights come later
    if node.op_type in ("Add", "Mul"):
        slot = "bias" if node.op_type == "Add" else "weight"
        names = names if len(names) == 1 else [name for name in names if name.endswith(slot)]
    else:
        names = [name for name in names if name.endswith(_NORM_SLOTS.get(index, "?"))]
    return names[0] if len(names) == 1 else None


def _owner(node: ir.Node, index: int) -> Hashable:
    """Equal for the uses that belong to one layer, which may be called more than once."""
    if site := origin.call_site(node):
        return site, index
    layer = made_by(node.inputs[1 - index], "MatMul") if node.op_type == "Add" else node
    if layer is not None and layer.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        weight = array_of(layer.inputs[1])
        if weight is not None and not is_uniform(weight):
            return layer.inputs[1], node.op_type
    return node, index


def _tie_transposed_embeddings(graph: ir.Graph) -> None:
    """Constant folding stores an output layer that is tied to the embedding as a second, transposed table."""
    tables = [node.inputs[0] for node in nodes_of(graph, "Gather") if _is_undecided(node.inputs[0])]
    for node in nodes_of(graph, "MatMul"):
        weight = node.inputs[1]
        array = array_of(weight)
        if weight is None or array is None or array.ndim != 2 or not origin.has_made_up_name(weight):
            continue
        for table in tables:
            rows = array_of(table)
            if rows is not None and rows.shape == array.T.shape and _equal(rows, array.T) and not is_uniform(rows):
                transpose = ir.node("Transpose", [table], {"perm": [1, 0]})
                graph.insert_before(node, transpose)
                transpose.outputs[0].type = weight.type
                node.replace_input_with(1, transpose.outputs[0])
                break


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a[:4], b[:4]) and np.array_equal(a, b)

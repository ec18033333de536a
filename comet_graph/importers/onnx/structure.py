"""Check that a file's nodes form a graph, within the limits."""

import graphlib
from collections.abc import Iterable, Iterator

import onnx

from comet_graph.errors import CometError

MAX_NODES = 200_000
MAX_NESTING = 24  # subgraphs in subgraphs, or functions calling functions

EXPORT_AGAIN = "The file is damaged; export it again."


def walk(nodes: Iterable[onnx.NodeProto], depth: int = 0) -> Iterator[tuple[onnx.NodeProto, int]]:
    """Every node with its depth, those in subgraphs included."""
    for node in nodes:
        yield node, depth
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from walk(attribute.g.node, depth + 1)
            for graph in attribute.graphs:
                yield from walk(graph.node, depth + 1)


def check_limits(nodes: int, depth: int) -> None:
    if nodes > MAX_NODES:
        raise CometError(
            f"the graph has more nodes than the limit of {MAX_NODES:,}. Export a part of it, or unroll fewer steps."
        )
    if depth > MAX_NESTING:
        raise CometError(f"subgraphs or functions nest deeper than the limit of {MAX_NESTING}. Export a flat graph.")


def check_structure(proto: onnx.ModelProto) -> None:
    graph = proto.graph
    for count, (_, depth) in enumerate(walk(graph.node), 1):
        check_limits(count, depth)
    if graph.sparse_initializer:
        name = graph.sparse_initializer[0].values.name
        raise CometError(f"initializer {name!r} is sparse, which is not supported. Store it as a dense tensor.")
    if not graph.output:
        raise CometError(f"the graph has no outputs. {EXPORT_AGAIN}")
    _check_connections(graph)


def _check_connections(graph: onnx.GraphProto) -> None:
    given = _distinct((v.name for v in graph.input), "input")
    given |= _distinct((t.name for t in graph.initializer), "initializer")
    writers: dict[str, int] = {}
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in writers or name in given:
                raise CometError(f"{_describe(node)} writes {name!r}, which is already defined. {EXPORT_AGAIN}")
            writers[name] = index
    for node in graph.node:
        for name in filter(None, node.input):
            if name not in writers and name not in given:
                raise CometError(f"{_describe(node)} reads {name!r}, which nothing defines. {EXPORT_AGAIN}")
    for output in graph.output:
        if output.name not in writers and output.name not in given:
            raise CometError(f"nothing defines the output {output.name!r}. {EXPORT_AGAIN}")
    needs = {index: [writers[n] for n in node.input if n in writers] for index, node in enumerate(graph.node)}
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(_describe(graph.node[index]) for index in error.args[1][:6])
        raise CometError(f"the graph has a cycle: {cycle}. Export a feed-forward graph, with loops unrolled.") from None


def _distinct(names: Iterable[str], kind: str) -> set[str]:
    seen: set[str] = set()
    for name in names:
        if not name or name in seen:
            raise CometError(f"the {kind} name {name!r} is empty or repeated. {EXPORT_AGAIN}")
        seen.add(name)
    return seen


def _describe(node: onnx.NodeProto) -> str:
    return f"node {node.name or next(iter(node.output), '')!r} ({node.op_type})"

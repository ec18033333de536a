"""Finds the values whose error something could magnify without limit, so that they are kept exactly.

A *magnifier* is a logarithm, a division, an inverse, any call that isn't known to be harmless, and the code around the
graph. Before one, the gradient can be huge just where a value is tiny. After one, values can be of any size, and later
steps can cancel the large ones. Either holds as far as the next layer with weights, or a kernel that knows its pattern.

Before: a lowered graph. After: its `meta["fragile"]` has a reason for each such value, `meta["magnified"]` names all
that lies before a magnifier, and gates there read their own result, as PyTorch's do.
"""

import networkx as nx
import onnx_ir as ir

from comet_graph.ir import annotations
from comet_graph.ir.plan import Plan, is_kernel, kernel_of, present, redefine_kernel, step_of
from comet_graph.ir.queries import is_float
from comet_graph.runtime.kernels.combining import Product
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.kernels.smooth import Norm, Saturating
from comet_graph.runtime.kernels.weighted import Weighted


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Calls and ONNX operators go by their names, in lower case and without underscores, or a rank such as "2d".
_LAYERS = _words("""
    conv convtranspose deformconv gemm linear embedding embeddingbag lstm gru rnn recurrent batchnorm layernorm
    groupnorm instancenorm rmsnorm batchnormalization layernormalization groupnormalization instancenormalization
    rmsnormalization attention scaleddotproductattention multiheadattentionforward head vocabularyloss
    packedlinear""")
_BOUNDED = _words("softmax sigmoid tanh sin cos")
_HARMLESS = _BOUNDED | _words("""
    asplain current tokenrows bytoken divided perlabel placed asweight mergedmasks getitem getattr setitem view
    viewas reshape reshapeas flatten unflatten squeeze unsqueeze permute transpose t movedim swapaxes expand
    expandas broadcastto repeat repeatinterleave tile narrow select slice split chunk unbind cat concat stack roll
    flip pad unfold fold pixelshuffle pixelunshuffle depthtospace spacetodepth rearrange contiguous clone copy
    detach identity stopgradient to type typeas float double half bfloat16 cast castlike indexselect indexadd
    indexcopy indexput gather gatherelements gathernd scatter scatteradd scatterelements scatternd maskedfill
    where tril triu trilu topk sort add sub rsub neg sum mean cumsum reducesum reducemean max min amax amin
    reducemax reducemin maximum minimum clamp clip abs square mul matmul mm bmm baddbmm addmm einsum outer relu
    leakyrelu prelu gelu silu swish mish elu dropout droppath channelnoise bernoulli interpolate resize upsample
    gridsample roialign avgpool maxpool averagepool adaptiveavgpool adaptivemaxpool globalaveragepool
    globalmaxpool logsoftmax logsumexp nllloss crossentropy softmaxcrossentropyloss negativeloglikelihoodloss
    mseloss l1loss smoothl1loss huberloss binarycrossentropywithlogits ctcloss zeros ones full empty zeroslike
    oneslike fulllike emptylike newzeros newones newfull newempty tensor arange range constantofshape rand randn
    randlike randnlike floor onehot""")


def find_fragile(plan: Plan) -> None:
    graph = plan.model.graph
    flow, unbounded = nx.DiGraph(), nx.DiGraph()  # of nodes and values; the second ends where values become bounded
    magnifiers = []
    for node in graph:
        if _is_layer(node, plan):
            continue
        inputs, outputs = ([x for x in present(values) if _may_be_float(x)] for values in (node.inputs, node.outputs))
        edges = [*((x, node) for x in inputs), *((node, y) for y in outputs)]
        flow.add_edges_from(edges)
        unbounded.add_edges_from(edges[: len(inputs)] if _name(node) in _BOUNDED else edges)
        if inputs and outputs and not is_kernel(node) and not _is_harmless(node):
            magnifiers.append(node)
    results = [y for y in graph.outputs if y.name in plan.differentiated and annotations.sizes(y) != ()]
    before = _reached(flow.reverse(copy=False), [*magnifiers, *results])
    after = _reached(unbounded, [*magnifiers, *(x for x in graph.inputs if x.name in plan.differentiated)])
    graph.meta["magnified"] = {x.name for x in before if isinstance(x, ir.Value)}
    graph.meta["fragile"] = {}
    for node in filter(is_kernel, graph):
        if node in flow and _passes_error_on(node, plan):
            graph.meta["fragile"] |= _exact_reads(node, node in before, after)


def _exact_reads(node: ir.Node, is_before: bool, after: set[ir.Node | ir.Value]) -> dict[str, str]:
    kernel = kernel_of(node)
    if is_before and isinstance(kernel, Saturating):  # a replay could round to 1 where forward didn't, or the reverse
        if not step_of(node).attributes.get("from_output"):
            redefine_kernel(node, node.op_type, from_output=1)
        values = [node.outputs[0]]
    elif is_before and not kernel.has_soft_tails:
        values = list(present(node.inputs))
    else:
        values = [] if kernel.bend else [x for x in present(node.inputs) if x in after]
    return {str(x.name): f"its error in {node.name} could be magnified" for x in values}


def _reached(graph: nx.DiGraph, starts: list[ir.Node | ir.Value]) -> set[ir.Node | ir.Value]:
    return {each for layer in nx.bfs_layers(graph, [x for x in starts if x in graph]) for each in layer}


def _may_be_float(value: ir.Value) -> bool:
    """A call that returns several tensors has no type."""
    return is_float(value) if value.dtype is not None else not value.is_graph_input()


def _name(node: ir.Node) -> str:
    name = node.op_type.lower().replace("_", "").removeprefix("torch.")
    return name[:-2] if name[-2:] in ("1d", "2d", "3d") else name


def _is_layer(node: ir.Node, plan: Plan) -> bool:
    if not is_kernel(node):
        is_product = _name(node) in ("matmul", "mm", "addmm", "einsum") or "groupedm" in _name(node)
        return _name(node) in _LAYERS or (is_product and not _activations_only(node, plan))
    kernel = kernel_of(node)
    if isinstance(kernel, Weighted):
        return not _activations_only(node, plan, 2)
    return isinstance(kernel, Norm | LiveNorm) or not (kernel.cheap or isinstance(kernel, Product))


def _activations_only(node: ir.Node, plan: Plan, count: int | None = None) -> bool:
    return all(x.name in plan.activations for x in present(node.inputs[:count]))


def _passes_error_on(node: ir.Node, plan: Plan) -> bool:
    """To another activation's gradient. A product with a weight or a constant only passes it to that weight's."""
    kernel = kernel_of(node)
    if isinstance(kernel, Product | Weighted):
        return all(x.name in plan.differentiated and x.name in plan.activations for x in present(node.inputs[:2]))
    return kernel.smooth


def _is_harmless(node: ir.Node) -> bool:
    if _name(node) in ("div", "pow"):  # by one number, which for a power is at least 1
        call = node.meta.get("fx")
        other = call.args[-1] if call is not None else _number(node.inputs[-1])
        return isinstance(other, int | float) and (_name(node) == "div" or other >= 1)
    return _name(node) in _HARMLESS or not any(x.dtype is not None for x in present((*node.inputs, *node.outputs)))


def _number(value: ir.Value | None) -> float | None:
    tensor = None if value is None else value.const_value
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None

"""Limits each code's error by what reads it, so that no change in the data's scale can make that error harmful.

A curved function needs its input to within the scale on which it bends, attention needs its scores likewise, and a norm
needs its quietest row. A limit passes back through the kernels that rederive a value, as far as a norm or a layer.

Before and after: `plan.choices`.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from comet_graph.ir import annotations, generic
from comet_graph.ir.plan import Plan, is_kernel, kernel_of, present, step_of
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.kernels.smooth import GroupNorm, Norm
from comet_graph.runtime.spec import DERIVED, Edge

_SCORE_ERROR = 0.35  # that the error in either queries or keys may cause, roughly
_FURTHEST = 16  # values after a layer
_NO_LIMIT = Edge("compress")


def cap_errors(plan: Plan) -> None:
    limits: dict[ir.Value, Edge] = defaultdict(lambda: _NO_LIMIT)
    for node in filter(is_kernel, reversed(plan.model.graph)):
        y = node.outputs[0]
        is_derived = y.name in plan.choices and plan.choices[str(y.name)].edge.action in DERIVED
        for x, limit in (*_asked(node), *(_passed_back(node, limits[y]) if is_derived else ())):
            limits[x] = _tighter(limits[x], limit)
    for value, limit in limits.items():
        choice = plan.choices.get(str(value.name))
        if choice is not None and choice.edge.action != "keep" and choice.edge.grid == "rms" and not choice.edge.pinned:
            plan.choices[str(value.name)] = replace(choice, edge=_tighter(choice.edge, limit))


def _asked(node: ir.Node) -> Iterator[tuple[ir.Value, Edge]]:
    kernel, (x, *others) = kernel_of(node), present(node.inputs)
    shape = annotations.shape_at(x, 1) or (1,)
    if kernel.bend and not kernel.reads_output:
        yield x, replace(_NO_LIMIT, cap=kernel.bend)
    elif isinstance(kernel, Norm):
        groups = kernel.groups if isinstance(kernel, GroupNorm) else 1
        yield x, replace(_NO_LIMIT, norm_axes=tuple(kernel.coupled(len(shape))), norm_groups=groups)
    elif node.op_type == "linear" and _rows_are_rescaled(node):
        yield x, replace(_NO_LIMIT, norm_axes=(len(shape) - 1,))
    elif "attention" in node.op_type and (scale := abs(step_of(node).attributes["scale"])):
        for factor in (x, others[0]):
            yield factor, replace(_NO_LIMIT, cap_by_size=float(f"{_SCORE_ERROR / scale / math.sqrt(shape[-1]):.3g}"))


def _rows_are_rescaled(layer: ir.Node) -> bool:
    """Whether a quiet row of its input may get a loud gradient: from a magnifier, or from a norm if it has no bias."""
    magnified, pending = layer.graph.meta["magnified"], [layer.outputs[0]]  # type: ignore[union-attr]
    has_bias = len(step_of(layer).inputs) > 2
    for y in itertools.islice(pending, _FURTHEST):
        if y.is_graph_output() and y.name in magnified:
            return True
        for reader in y.consumers():
            if not is_kernel(reader):
                if not generic.is_view(reader) and y.name in magnified:
                    return True
                pending += reader.outputs[: generic.is_view(reader)]
            elif isinstance(kernel_of(reader), Norm):
                if not has_bias:
                    return True
            elif kernel_of(reader).cheap and reader.op_type != "add":
                pending += reader.outputs
    return False


def _passed_back(node: ir.Node, limit: Edge) -> Iterator[tuple[ir.Value, Edge]]:
    kernel, attributes = kernel_of(node), step_of(node).attributes
    if limit is _NO_LIMIT or not kernel.cheap or isinstance(kernel, Norm | LiveNorm):
        return
    gain = abs(attributes.get("scale", 1) / attributes.get("divisor", 1)) or 1
    limit = replace(limit, cap=limit.cap / gain, cap_by_size=limit.cap_by_size / gain**2)
    if node.op_type == "transpose" and limit.norm_groups == 1:
        limit = replace(limit, norm_axes=tuple(sorted(attributes["perm"][axis] for axis in limit.norm_axes)))
    for x in present(node.inputs):
        is_alike = node.op_type == "transpose" or annotations.sizes(x) == annotations.sizes(node.outputs[0])
        yield x, limit if is_alike else replace(limit, norm_axes=(), norm_groups=1)


def _tighter(edge: Edge, limit: Edge) -> Edge:
    rows = edge if edge.norm_axes else limit
    caps = {"cap": _least(edge.cap, limit.cap), "cap_by_size": _least(edge.cap_by_size, limit.cap_by_size)}
    return replace(edge, norm_axes=rows.norm_axes, norm_groups=rows.norm_groups, **caps)  # type: ignore[arg-type]


def _least(*caps: float) -> float:
    return min(filter(None, caps), default=0.0)

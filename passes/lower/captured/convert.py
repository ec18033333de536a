"""Turns a captured graph into a lowered one, of kernels and opaque calls.

A call's result has up to two values. Kernels read the *inner* one, which may exist only in tiles and in any layout.
Opaque calls and the caller get the *whole* one, with the layout and the aliases that plain PyTorch gives it: for a view
that is the original call on the whole base. Both are always made, and what nothing reads is dropped.

After: a lowered graph. An opaque node has `meta["fx"]`, and one input for each of that call's `all_input_nodes`.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir import tensor_adapters
from torch import Tensor, fx

from comet_graph.ir import annotations
from comet_graph.ir.annotations import CALL_DOMAIN, KERNEL_DOMAIN, Role
from comet_graph.ir.plan import is_kernel, present
from comet_graph.passes.lower.captured import boundary
from comet_graph.passes.lower.captured.calls import example, is_dense, is_float, name_of, same, tensors_of
from comet_graph.passes.lower.captured.effects import Effects, changes_mode
from comet_graph.passes.lower.captured.heads import tile_heads
from comet_graph.passes.lower.captured.naming import Names
from comet_graph.passes.lower.captured.ordering import drop_unread, keep_order
from comet_graph.passes.lower.captured.rules import Helper, Operand, Site, Use, cast, proposals
from comet_graph.passes.lower.captured.saves import Saves
from comet_graph.passes.lower.captured.sizes import Sizes
from comet_graph.runtime.kernels import KERNELS

_PROMOTING = ("add", "sub", "mul", "rotary", "cast", "concat")  # their result's type follows from their inputs'


@dataclasses.dataclass(frozen=True)
class _Type:
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


def convert(
    module: fx.GraphModule, weights: Mapping[fx.Node, str], scope: str, sizes: Mapping[Any, int]
) -> tuple[ir.Model, int]:
    """The lowered graph, and the batch size of its example."""
    graph, copies = fx.Graph(), {}  # type: ignore[var-annotated]
    graph.output(graph.graph_copy(module.graph, copies))
    converter = _Converter(module, graph, {copies[node]: name for node, name in weights.items()}, scope, sizes)
    lowered = converter.run()
    batch = next((shape[0] for x in lowered.inputs if (shape := annotations.shape_at(x, 1))), 1)
    model = ir.Model(lowered, ir_version=10, producer_name="comet-graph")
    annotations.set_fixed_batch(model, max(batch, 1), "a captured graph is planned for its example")
    return model, max(batch, 1)


class _Converter:
    def __init__(
        self,
        module: fx.GraphModule,
        graph: fx.Graph,
        weights: Mapping[fx.Node, str],
        scope: str,
        sizes: Mapping[Any, int],
    ) -> None:
        self.graph, self.weights = graph, weights
        self.sizes = Sizes(graph, sizes)
        self.sizes.detach_from_activations()
        self.effects = Effects(graph)
        if tile_heads(graph, self.effects, self.sizes):
            self.effects = Effects(graph)
        # Dynamo captures again when the caller's autocast changes.
        self.may_autocast = torch._C._is_any_autocast_enabled() or any(map(changes_mode, graph.nodes))
        self.names = Names(scope)
        self.saves = Saves(module, self.sizes)
        self.added = fx.Graph()  # holds the calls that the module didn't make
        self.nodes: list[ir.Node] = []
        self.inner: dict[fx.Node, ir.Value] = {}
        self.whole: dict[fx.Node, ir.Value] = {}
        self.types: dict[ir.Value, _Type] = {}
        self.from_data: set[fx.Node] = set()

    def run(self) -> ir.Graph:
        arguments = []
        for node in self.graph.nodes:
            if node.op == "placeholder":
                arguments.append(self._argument(node))
            elif node.op != "output":
                self._call(node)
        results = [self._result(x) for x in self.graph.output_node().args[0]]  # type: ignore[union-attr]
        nodes = drop_unread(self.nodes, results)
        keep_order(nodes)
        weights = {self.whole[node] for node in self.weights}
        graph = ir.Graph(
            [x for x in arguments if x not in weights], results, nodes=nodes,
            initializers=[x for x in arguments if x in weights], opset_imports={KERNEL_DOMAIN: 1, CALL_DOMAIN: 1},
        )  # fmt: skip
        graph.meta["arguments"], graph.meta["symbols"] = [x.name for x in arguments], self.sizes.values
        given = self.graph.find_nodes(op="placeholder")
        graph.meta["written"] = [self.whole[x].name for x in given if self._may_change(x)]
        return graph

    def _may_change(self, argument: fx.Node) -> bool:
        """Running statistics change with no sign of it, also inside calls that we don't look into."""
        is_vector = any(x.dim() < 2 and not x.requires_grad for x in tensors_of(argument)) and argument in self.weights
        is_statistic = not self.effects.statistics.isdisjoint(self.effects.memory.get(argument, ()))
        return is_vector or is_statistic or self.effects.is_written(argument)

    def _argument(self, node: fx.Node) -> ir.Value:
        label = str(node.target).removeprefix("L_").strip("_")
        is_activation = node not in self.weights and any(x.requires_grad for x in tensors_of(node))
        name = self.names.of(node, label) if is_activation else self.names.unique(self.weights.get(node, label))
        self.whole[node] = value = self._value(name, self._type(example(node)))
        if node not in self.weights and tensors_of(node):
            self.from_data.add(node)
        if any(x.requires_grad for x in tensors_of(node)):
            annotations.set_role(value, Role.PARAMETER, "it requires a gradient")
        return value

    def _result(self, x: Any) -> ir.Value:
        if isinstance(x, fx.Node):
            return self.whole[x]
        return self._added(self.names.unique("constant"), boundary.current, [x], None)

    def _call(self, node: fx.Node) -> None:
        effects = self.effects
        if tensors_of(node) and not self.from_data.isdisjoint(node.all_input_nodes):
            self.from_data.add(node)
        use, saved = self._lowering(node), self.saves.of(node)
        if use is None:
            self.whole[node] = self._original(node)
            self.saves.note(self.nodes[-1], saved, self.whole)
            if "keeps" in node.meta:  # its example didn't come from this call
                self.nodes[-1].meta["saved"] = [(self.whole[x], 0, 0, False) for x in node.meta["keeps"]]
                self.nodes[-1].meta["workspace"] = node.meta.get("workspace", (0, 0))
            return
        if use.replaces is not None:
            self.whole[use.replaces].producer().meta["ordered"] = False  # type: ignore[union-attr]
        first = len(self.nodes)
        y = self._kernel(node, use, is_last=True)
        is_alias = effects.is_alias(node) and use.replaces is None
        for made in self.nodes[first:]:
            made.meta["ordered"] |= made.op_type == "batch_norm" and effects.meets_writes(node)
        if is_alias:
            self.whole[node] = self._original(node, is_spare=True)
        else:
            # Without a kernel of its own, a copy would share its source's memory.
            own = y if y.producer() in self.nodes[first:] else self._kernel(node, cast(y, self.types[y].dtype))  # type: ignore[arg-type]
            self.whole[node] = self._leave(node, own)
        # The caller may ask for a result's gradient, so all of that must pass through it.
        if node not in effects.returned and not effects.is_written(node):
            self.inner[node] = y

    def _lowering(self, node: fx.Node) -> Use | None:
        effects, result = self.effects, example(node)
        if effects.is_transformed or node not in self.from_data or not is_dense(result) or not is_float(result):
            return None
        if node in effects.misplaced:
            return None
        if node in effects.writers_of(node) or (effects.is_written(node) and effects.is_alias(node)):
            return None
        return next((use for use in proposals(Site(node, effects)) if self._is_sound(node, use)), None)

    def _is_sound(self, node: fx.Node, use: Use) -> bool:
        effects, result, read = self.effects, example(node), _nodes_in(use)
        if not all(is_dense(example(x)) and example(x).device == result.device for x in read):
            return False
        if not all(map(effects.is_reliable, (node, *read))) or any(effects.is_written(x, after=node) for x in read):
            return False  # backward would see the changed value
        if use.kernel != "batch_norm" and any(map(effects.shares_statistics, read)):
            return False
        first = use
        while isinstance(first.inputs[0], Use):
            first = first.inputs[0]
        x = first.inputs[0]
        if isinstance(x, fx.Node) and (example(x).dim() < 2 or (x not in self.from_data and first.kernel != "concat")):
            return False
        is_heavy = use.replaces is not None or (bool(use.kernel) and not KERNELS[use.kernel].cheap)  # type: ignore[attr-defined]
        is_worthwhile = is_heavy or result.requires_grad or any(x in self.inner for x in read)
        return is_worthwhile and (result.dim() >= 2 or name_of(node) == "vocabulary_loss")

    def _kernel(self, node: fx.Node, use: Use, is_last: bool = False) -> ir.Value:
        """The last kernel of a call also has to give the type that autocast, or an in-place call, gives."""
        wanted: torch.dtype = example(node).dtype
        inputs = [None if x is None else self._operand(node, x) for x in use.inputs]
        x = inputs[0]
        assert x is not None
        if not use.kernel:
            return self._cast(node, x, wanted) if is_last else x
        kernel = KERNELS[use.kernel](**use.attributes)
        if is_last and kernel.precision == "same" and use.kernel not in _PROMOTING:
            inputs[0] = x = self._cast(node, x, wanted)
        types = [self.types[value] for value in inputs if value is not None]
        shapes = [() if value is None else self.types[value].shape for value in inputs]
        shape = self.sizes.shape(example(node)) if is_last else tuple(kernel.output_shape(shapes))
        for position, value in enumerate(inputs):
            has_rows = len(shapes[position]) == len(shape) and shapes[position][:1] == shape[:1] != (1,)
            is_weight = value is not None and value.producer() is None and value.name in self.weights.values()
            if is_weight and position not in kernel.weights and (has_rows or use.kernel == "concat"):
                assert value is not None  # regions never slice a weight
                inputs[position] = self._added(
                    self.names.of(node, "rows"), boundary.current, [value], self.types[value]
                )
        dtype = self._result_type(use, kernel.precision, types, wanted)
        flows = example(node).requires_grad and any(each.requires_grad for each in types)
        y = self._value(self.names.of(node, use.kernel), _Type(shape, dtype, flows))
        attributes = [ir.Attr(key, ir.AttributeType.UNDEFINED, value) for key, value in use.attributes.items()]
        while inputs[-1] is None:
            inputs.pop()
        self._append(ir.Node(KERNEL_DOMAIN, use.kernel, inputs, attributes, outputs=[y], name=y.name), _has_effect(use))
        if (
            is_last and kernel.precision == "full" and wanted.itemsize < 4 and self.may_autocast
        ):  # it is float32 under any autocast
            return self._kernel(node, cast(y, wanted))  # type: ignore[arg-type]
        return self._cast(node, y, wanted) if is_last else y

    @staticmethod
    def _result_type(use: Use, precision: str, types: Sequence[_Type], wanted: torch.dtype) -> torch.dtype:
        if use.kernel == "cast":
            return getattr(torch, use.attributes["dtype"])
        if precision != "same":
            return wanted
        dtype = types[0].dtype
        for other in types[1:] if use.kernel in _PROMOTING else ():
            dtype = torch.promote_types(dtype, other.dtype) if other.shape else dtype
        return dtype

    def _cast(self, node: fx.Node, x: ir.Value, dtype: torch.dtype) -> ir.Value:
        return x if self.types[x].dtype == dtype else self._kernel(node, cast(x, dtype))  # type: ignore[arg-type]

    def _operand(self, node: fx.Node, x: Operand | ir.Value) -> ir.Value:
        if isinstance(x, ir.Value):
            return x
        if isinstance(x, Use):
            return self._kernel(node, x)
        if isinstance(x, Helper):
            flows = any(example(source).requires_grad for source in _nodes_in(x))
            kind = _Type(tuple(map(self.sizes.at, x.shape)), x.like.dtype, flows)
            args = fx.node.map_aggregate(x.args, lambda each: self._helper_argument(node, each))
            y = self._added(self.names.of(node, x.function.__name__), x.function, args, kind, x.draws)
            self.nodes[-1].meta["is_view"] = x.is_view
            self.nodes[-1].meta["saved"] = [(args[i], 0, 0, False) for i in x.saves]
            self.nodes[-1].meta["workspace"] = x.workspace(self.types[args[0]].shape) if x.workspace else (0, 0)
            return y
        if x in self.inner:
            return self.inner[x]
        if writers := self.effects.writers_of(x):
            last = max(writers, key=self.effects.position.__getitem__)
            name, whole = self.names.of(last, "written"), self.whole[x]
            self.inner[x] = self._added(name, boundary.current, [whole, self.whole[last]], self.types[whole], True)
        return self.inner.get(x) or self.whole[x]

    def _helper_argument(self, node: fx.Node, x: Any) -> Any:
        if isinstance(x, torch.SymInt):
            return self._size(node, x)
        if isinstance(x, Helper | Use):
            return self._operand(node, x)
        return self.whole[x] if isinstance(x, fx.Node) else x

    def _size(self, node: fx.Node, length: torch.SymInt) -> ir.Value:
        """Read off the call's first argument, unless the graph's arguments have it."""
        origin, axis = self.sizes.origins.get(length.node.expr, (None, None))
        if origin is None:
            origin = node.all_input_nodes[0]
            axis = next(axis for axis, own in enumerate(example(origin).shape) if same(own, length))
        whole = self.whole[origin]
        return whole if axis is None else self._added(self.names.of(node, "size"), Tensor.size, [whole, axis], None)

    def _leave(self, node: fx.Node, y: ir.Value) -> ir.Value:
        result = example(node)
        # An axis of length 1 may have any stride, so among equals it goes inside.
        order = sorted(range(result.dim()), key=lambda i: (-self.sizes.at(result.stride(i)), same(result.shape[i], 1)))
        is_written = self.effects.is_written(node)
        if result.dim() < 2 and not is_written:
            return y
        name = self.names.unique(f"{y.name}/whole")
        whole = self._added(name, boundary.as_plain, [y, tuple(order), is_written], self.types[y])
        self.nodes[-1].meta["is_view"] = not is_written and order == _likely_order(y, result.dim())
        return whole

    def _original(self, node: fx.Node, is_spare: bool = False) -> ir.Value:
        inputs = [self.whole[x] for x in node.all_input_nodes]
        if node in self.effects.private:  # kernels may have kept the value, trusting that nothing writes to it
            name = self.names.of(node, "copy")
            inputs[0] = self._added(name, torch.clone, inputs[:1], self.types.get(inputs[0]))
        label = name_of(node) or getattr(node.target, "__name__", str(node.target))
        y = self._value(self.names.of(node, f"{label}/whole" if is_spare else label), self._type(example(node)))
        made = ir.Node(CALL_DOMAIN, label, inputs, outputs=[y], name=y.name)
        made.meta["fx"], made.meta["changes_mode"] = node, changes_mode(node)
        made.meta["is_view"] = self.effects.is_alias(node) or node.meta.get("is_view", False)
        self._append(made, not is_spare and not self.effects.is_pure(node))
        return y

    def _added(
        self, name: str, function: Callable[..., Any], args: Any, kind: _Type | None, ordered: bool = False
    ) -> ir.Value:
        stand_ins: dict[ir.Value, fx.Node] = {}

        def stand_in(x: Any) -> Any:
            if isinstance(x, ir.Value) and x not in stand_ins:
                stand_ins[x] = self.added.placeholder("x")
            return stand_ins[x] if isinstance(x, ir.Value) else x

        call = self.added.call_function(function, fx.node.map_aggregate(tuple(args), stand_in))
        y = self._value(name, kind)
        made = ir.Node(CALL_DOMAIN, function.__name__, list(stand_ins), outputs=[y], name=name)
        made.meta["fx"], made.meta["is_view"] = call, function is boundary.current
        self._append(made, ordered)
        return y

    def _append(self, node: ir.Node, ordered: bool) -> None:
        node.meta["ordered"] = ordered
        self.nodes.append(node)

    def _type(self, value: Any) -> _Type | None:
        return _Type(self.sizes.shape(value), value.dtype, value.requires_grad) if is_dense(value) else None

    def _value(self, name: str, kind: _Type | None) -> ir.Value:
        value = ir.Value(name=name)
        if kind is not None:
            self.types[value] = kind
            value.dtype, value.shape = _onnx_type(kind.dtype), ir.Shape(kind.shape)
            annotations.set_sizes(value, [(0, length) for length in kind.shape])
            if not kind.requires_grad:  # a guard notices when that changes
                annotations.set_role(value, Role.CONSTANT, "it needs no gradient")
        return value


def _likely_order(y: ir.Value, rank: int) -> list[int]:
    """Of a kernel's output in memory: channels-last once a convolution has been near, and else contiguous."""
    node = y.producer()
    while node is not None and is_kernel(node) and node.op_type not in ("linear", "matmul", "reshape"):
        if node.op_type.startswith("conv") and rank > 3:
            return [0, *range(2, rank), 1]
        if node.op_type == "transpose":
            return []
        node = next(present(node.inputs)).producer()
    return list(range(rank))


def _onnx_type(dtype: torch.dtype) -> ir.DataType:
    try:
        return tensor_adapters.from_torch_dtype(dtype)
    except TypeError:
        return ir.DataType.UINT8


def _nodes_in(x: Operand | None) -> list[fx.Node]:
    if isinstance(x, fx.Node):
        return [x]
    parts = x.inputs if isinstance(x, Use) else x.args if isinstance(x, Helper) else ()
    return [node for part in parts if isinstance(part, fx.Node | Use | Helper) for node in _nodes_in(part)]


def _has_effect(use: Use) -> bool:
    return use.kernel == "dropout" or bool(use.attributes.get("dropout"))

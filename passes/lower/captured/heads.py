"""Replaces each head of a captured graph by one call that takes it a tile of tokens at a time.

A head starts at projections onto many classes, treats each token alone, holds a softmax or the like, and ends in
*exits*, which leave a few numbers for each token. Logits that something else reads stay, and are an input of the head.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import networkx as nx
import torch
from torch import Tensor, fx

from comet_graph.passes.lower.captured import head_tiles
from comet_graph.passes.lower.captured.calls import example, fixed, is_float, name_of, storage_of, tensors_of
from comet_graph.passes.lower.captured.effects import Effects
from comet_graph.passes.lower.captured.head_tiles import Head, Projection
from comet_graph.passes.lower.captured.rules import Site, Use, lowers, rank, shape
from comet_graph.passes.lower.captured.sizes import Sizes
from comet_graph.passes.lower.captured.tokenwise import Move, Rows, Step, class_loss, find_steps, tokens_of

Moves = tuple[Move, ...]

_NORMALISING = (
    "softmax",
    "log_softmax",
    "logsumexp",
    "cross_entropy",
    "exp",
    "logsigmoid",
    "log_sigmoid",
    "binary_cross_entropy_with_logits",
)
_MANY_CLASSES, _MUCH_WIDER = 1024, 16  # with no softmax, such a projection is still no hidden layer


def tile_heads(graph: fx.Graph, effects: Effects, sizes: Sizes) -> bool:
    """Whether the graph has changed."""
    if effects.is_transformed:
        return False
    heads = _Heads(graph, effects, sizes)
    groups = [group for nodes in heads.components() for group in heads.groups(nodes)]
    weights = [heads.trained_weights(group) for group in groups]
    for index, group in enumerate(groups):
        # A gradient that is found in forward is held until backward, so only a weight's last head may do that.
        heads.replace(group, all(map(weights[index].isdisjoint, weights[index + 1 :])))
    exits = {node for group in groups for node in group}
    for node in reversed(heads.steps if groups else ()):
        if not node.users and node not in exits:
            graph.erase_node(node)
    return bool(groups)


@lowers("vocabulary_loss")
def _usual_head(site: Site, *args: Any) -> Use:
    *inputs, transposed, options, is_early = args
    return Use("linear_cross_entropy", *inputs, transposed=transposed, early=int(is_early), **options)


class _Heads:
    def __init__(self, graph: fx.Graph, effects: Effects, sizes: Sizes) -> None:
        self.graph, self.effects, self.sizes = graph, effects, sizes
        self.steps = find_steps(graph, effects)
        self.whole: set[fx.Node] = set()  # what something outside a head reads
        for node in reversed(self.steps):
            if not all(self._takes_tiles(user, node) for user in node.users):
                self.whole.add(node)
        self.last_write = {storage_of(example(x)): effects.position[x] for x in sorted(effects.private, key=self.place)}

    def place(self, node: fx.Node) -> int:
        return self.effects.position[node]

    def is_inner(self, x: Rows, step: Step) -> bool:
        return step.function is not None and x.node in self.steps and not self.effects.is_written(x.node)

    def _takes_tiles(self, user: fx.Node, node: fx.Node) -> bool:
        step = self.steps.get(user)
        if step is None or step.function is None or node in step.args or self.effects.is_written(node):
            return False
        return step.reduces or user not in self.whole

    def components(self) -> Iterator[list[fx.Node]]:
        links = nx.Graph()
        links.add_nodes_from(self.steps)
        for node, step in self.steps.items():
            links.add_edges_from((node, x.node) for x in step.rows if self.is_inner(x, step))
        for nodes in sorted(nx.connected_components(links), key=lambda nodes: min(map(self.place, nodes))):
            if any(name_of(node) in _NORMALISING or self._has_vocabulary(node) for node in nodes):
                yield sorted(nodes, key=self.place)

    def _has_vocabulary(self, node: fx.Node) -> bool:
        step = self.steps[node]
        if step.function is not None or node in self.whole:
            return False
        features, classes = (self.sizes.at(size) for size in (step.rows[0].width, shape(node)[-1]))
        return classes >= max(_MANY_CLASSES, _MUCH_WIDER * features)

    def trained_weights(self, exits: Sequence[fx.Node]) -> set[fx.Node]:
        layers = (self.steps[node] for node in _Program(self, exits).calls if self.steps[node].function is None)
        return {layer.args[1] for layer in layers if example(layer.args[1]).requires_grad}

    def groups(self, nodes: Sequence[fx.Node]) -> list[list[fx.Node]]:
        """Exits that one sweep serves: they see the same tokens, and all that they read exists before the first."""
        found: list[tuple[list[fx.Node], _Program]] = []
        for node in nodes:
            if self.steps[node].reduces and node in self.whole:
                own = _Program(self, [node])
                shared = (exits for exits, first in found if not first.made.keys().isdisjoint(own.made))
                if exits := next((exits for exits in shared if self._make_ready(own, exits[0], node)), None):
                    exits.append(node)
                elif self._make_ready(own, node, node):
                    found.append(([node], own))
        return [exits for exits, _ in found if _Program(self, exits).is_worthwhile]

    def _make_ready(self, program: "_Program", first: fx.Node, last: fx.Node) -> bool:
        """Brings what a program reads before `first`, if that changes nothing."""
        effects, start = self.effects, self.place(first)
        late, pending = set(), [x for x, _ in program.reads]
        while pending:
            if (node := pending.pop()) not in late and self.place(node) >= start:
                late.add(node)
                pending += node.all_input_nodes
        if any(node in self.steps or not effects.is_pure(node) for node in late):
            return False
        if any(effects.segment[node] != effects.segment[first] for node in (*late, last)):
            return False
        if any(self.is_changed(x, min(self.place(reader), start)) for x, reader in program.reads):
            return False
        for node in sorted(late, key=self.place):
            first.prepend(node)
            effects.position[node] = start - 1
        return True

    def is_changed(self, x: fx.Node, since: int) -> bool:
        writes = [self.last_write.get(storage_of(y), -1) for y in tensors_of(x)]
        return any(place >= since for place in (*writes, *map(self.place, self.effects.writers_of(x))))

    def replace(self, exits: Sequence[fx.Node], is_early: bool) -> None:
        first, program = exits[0], _Program(self, exits)
        if len(exits) == 1 and self._use_kernel(first, program, is_early):
            return
        plan, tokens = program.head(is_early), program.tokens
        inputs = [self._input(first, x, moves, tokens) for x, moves in program.inputs]
        columns = tuple(self._column(node, tokens) for node in exits)
        call = self._insert(first, head_tiles.head, (plan, *inputs), columns)
        is_kept = any(plan.flows)
        call.meta["keeps"] = [x for i, x in enumerate(inputs) if is_kept and i not in plan.remakes and tensors_of(x)]
        call.meta["workspace"] = program.workspace(plan, self.sizes.at(tokens), example(first).device.type)
        for index, node in enumerate(exits):
            step, column = self.steps[node], self._insert(node, operator.getitem, (call, index), columns[index])
            function, *args = step.total or (head_tiles.by_token, tokens_of(shape(node), step.axis), step.axis)
            self._redefine(node, function, (column, *args))

    def _use_kernel(self, node: fx.Node, program: "_Program", is_early: bool) -> bool:
        """For one projection and its cross-entropy, with nothing between but a cast to float32."""
        step = self.steps[node]
        if step.function is not class_loss or name_of(node) != "cross_entropy" or program.given:
            return False
        (layer, *between, _), (_, labels, classes, _, dtype, options) = program.calls, step.args
        if self.steps[layer].function is not None or self.effects.segment[layer] != self.effects.segment[node]:
            return False
        _, weight, bias, transposed = self.steps[layer].args
        types = [example(x).dtype for x in (layer, *between)]
        keeps_all = all(
            self.is_cast(x) and new in (old, dtype) for x, old, new in zip(between, types, types[1:], strict=False)
        )
        if not keeps_all or dtype != torch.promote_types(example(weight).dtype, torch.float32):
            return False
        if example(labels.node).dtype != torch.int64 or labels.node in self.steps or rank(node) > 1:
            return False
        if example(layer).requires_grad != example(node).requires_grad:
            return False
        targets = labels.node
        if rank(targets) > 1:
            targets = self._insert(node, torch.flatten, (targets,), _empty(example(targets), [program.tokens]))
        reduction = "none" if step.total is None else "sum" if step.total[0] is head_tiles.divided else "mean"
        rows = self._input(node, *program.inputs[0], program.tokens)
        args = (rows, weight, bias, targets, classes, transposed, options | {"reduction": reduction}, is_early)
        self._redefine(node, head_tiles.vocabulary_loss, args)
        return True

    def is_cast(self, node: fx.Node) -> bool:
        step = self.steps[node]
        return step.function == "to" or (name_of(node) == "getitem" and step.args[1] == slice(None))

    def _input(self, first: fx.Node, x: Rows | fx.Node, moves: Moves, tokens: Any) -> fx.Node:
        if isinstance(x, fx.Node):
            return x
        spread = None if x.is_shared or x.is_complete else tokens_of(x.like, x.axis)
        args = (x.node, len(x.like), x.axis, spread, () if x.is_shared else moves)
        made = _empty(example(x.node), (1 if x.is_shared else tokens, x.width))
        rows = self._insert(first, head_tiles.token_rows, args, made)
        rows.meta["is_view"] = spread is None and not moves
        return rows

    def _column(self, node: fx.Node, tokens: Any) -> Tensor:
        step = self.steps[node]
        return _empty(example(node), () if step.total else (tokens, 1 if step.axis is None else shape(node)[step.axis]))

    def _insert(self, reader: fx.Node, function: Callable[..., Any], args: Any, result: Any) -> fx.Node:
        args = self.sizes.as_nodes(args, reader)
        with self.graph.inserting_before(reader):
            node = self.graph.call_function(function, args)
        node.meta |= {"name": function.__name__, "example_value": result}
        node.meta["nn_module_stack"] = reader.meta.get("nn_module_stack")
        return node

    def _redefine(self, node: fx.Node, function: Callable[..., Any], args: Any) -> None:
        node.op, node.target, node.kwargs, node.args = "call_function", function, {}, self.sizes.as_nodes(args, node)
        node.meta |= {"name": function.__name__, "keeps": []}


def _empty(like: Tensor, sizes: Sequence[Any]) -> Tensor:
    with like.fake_mode:  # type: ignore[attr-defined]
        return torch.empty(sizes, dtype=like.dtype, device=like.device, requires_grad=like.requires_grad)


class _Program:
    """The calls that lead to some exits, on a tile. Whatever picks or reorders tokens is done to the inputs instead."""

    def __init__(self, heads: _Heads, exits: Sequence[fx.Node], parent: "_Program | None" = None, moves: Moves = ()):
        """With a parent, it makes one of that program's given logits again."""
        self.heads, self.exits, self.parent = heads, exits, parent
        self.inputs: list[tuple[Rows | fx.Node, Moves]] = [*parent.inputs] if parent else []
        self.projections: list[Projection] = [*parent.projections] if parent else []
        self.reads: list[tuple[fx.Node, fx.Node]] = []  # each input, and the call that read it
        self.calls: list[fx.Node] = []
        self.given: dict[int, tuple[fx.Node, Moves]] = {}  # by input: logits that exist anyway
        self.made: dict[tuple[fx.Node, str], fx.Node] = {}
        self.graph = fx.Graph()
        self.tile, self.layers = self.graph.placeholder("tile"), self.graph.placeholder("layers")
        self.graph.output([self._value(node, moves, node) for node in exits])

    @property
    def tokens(self) -> Any:
        step = self.heads.steps[self.exits[0]]
        sizes = (
            tokens_of(step.rows[0].like, step.rows[0].axis)
            if step.total
            else tokens_of(shape(self.exits[0]), step.axis)
        )
        return math.prod(sizes)

    @property
    def is_worthwhile(self) -> bool:
        return not self.given or any(name_of(node) in _NORMALISING for node in self.calls)

    def head(self, is_early: bool) -> Head:
        steps, remakes = self.heads.steps, {}
        flows = [example(node).requires_grad for node in self.exits]
        wide = [node for node, _ in self.made if steps[node].is_wide]
        classes = max(self.heads.sizes.at(shape(node)[steps[node].axis or 0]) for node in wide)
        for index, (node, moves) in self.given.items() if any(flows) else ():
            remake = _Program(self.heads, [node], self, moves)
            if remake.spares_memory(len(self.inputs), classes):
                self.inputs, self.projections, remakes[index] = remake.inputs, remake.projections, remake.function()
        rows = {i: x for i, (x, _) in enumerate(self.inputs) if isinstance(x, Rows) and not x.is_shared}
        weights = [shape(self.inputs[each.weight][0])[1 - each.transposed] for each in self.projections]  # type: ignore[arg-type]
        totals = [steps[node].total is not None for node in self.exits]
        features = max(map(self.heads.sizes.at, weights), default=classes)
        return Head(self.function(), self.projections, list(rows), totals, flows, classes, features, remakes, is_early)

    def spares_memory(self, known: int, classes: int) -> bool:
        heads = self.heads
        is_narrow = all(
            (fixed(x.width) or classes) < classes or x.is_shared for x, _ in self.inputs[known:] if isinstance(x, Rows)
        )
        return is_narrow and not any(heads.is_changed(x, heads.place(reader)) for x, reader in self.reads)

    def function(self) -> head_tiles.Program:
        return fx.GraphModule(torch.nn.Module(), self.graph).forward

    def workspace(self, plan: Head, tokens: int, device: str) -> tuple[int, int]:
        """Backward has what some of the calls save, and two gradients."""
        tile = 4 * min(plan.tokens_per_tile(tokens, device), tokens) * plan.classes
        saving = sum(not self.heads.is_cast(node) and self.heads.steps[node].is_wide for node in self.calls)
        backward = (3 + saving // 2 + len(plan.remakes)) * tile
        return backward if plan.finds_gradients_early else 2 * tile, backward

    def _value(self, node: fx.Node, moves: Moves, reader: fx.Node) -> fx.Node:
        key, step = (node, repr(moves)), self.heads.steps[node]
        if key not in self.made:
            if step.is_wide and node in self.heads.whole and self.parent is None:
                self.given[len(self.inputs)] = node, moves
                self.made[key] = self._fetch(self._input(Rows(node, shape(node), step.axis), moves, reader))
            else:
                self.made[key] = self._call(node, step, moves)
                self.calls.append(node)
        return self.made[key]

    def _call(self, node: fx.Node, step: Step, moves: Moves) -> fx.Node:
        result = example(node)
        if step.function is None:
            x, weight, bias, transposed = step.args
            rows = self._fetch(self._input(x, moves, node))
            places = self._input(weight, (), node), None if bias is None else self._input(bias, (), node)
            self.projections.append(Projection(*places, bool(transposed), result.dtype, result.requires_grad))
            layer = self.graph.call_function(operator.getitem, (self.layers, len(self.projections) - 1))
            return self.graph.call_method("__call__", (layer, rows))
        # Autocast runs some calls in a wider type than any argument has.
        types = [example(x.node).dtype for x in step.rows if is_float(example(x.node))]
        widens = is_float(result) and all(dtype.itemsize < result.dtype.itemsize for dtype in types)

        def operand(x: Any) -> Any:
            if isinstance(x, Rows):
                own = _after(step.move, moves) if x is step.args[0] else moves
                is_inner = self.heads.is_inner(x, step)
                value = self._value(x.node, own, node) if is_inner else self._fetch(self._input(x, own, node))
                if widens and is_float(example(x.node)):
                    value = self.graph.call_method("to", (value, result.dtype))
            elif isinstance(x, fx.Node):
                value = self._fetch(self._input(x, (), node))
            else:
                return x
            has_gradient = any(y.requires_grad for y in tensors_of(x.node if isinstance(x, Rows) else x))
            return self.graph.call_method("detach", (value,)) if has_gradient and not result.requires_grad else value

        args, kwargs = fx.node.map_aggregate((step.args, step.kwargs), operand)  # type: ignore[misc, arg-type]
        kind = "call_method" if isinstance(step.function, str) else "call_function"
        value = self.graph.create_node(kind, step.function, args, kwargs)
        return self.graph.call_method("to", (value, result.dtype)) if node in self.heads.effects.private else value

    def _input(self, x: Rows | fx.Node, moves: Moves, reader: fx.Node) -> int:
        read: list[fx.Node] = [x.node if isinstance(x, Rows) else x]
        fx.node.map_arg(moves, read.append)
        self.reads += [(each, reader) for each in read]
        self.inputs.append((x, moves))
        return len(self.inputs) - 1

    def _fetch(self, index: int) -> fx.Node:
        return self.graph.call_function(operator.getitem, (self.tile, index))


def _after(move: Move | None, later: Moves) -> Moves:
    """In the end the tokens are laid in one row, so a last reshape changes nothing."""
    is_idle = move is None or (move[0] == "reshape" and (not later or later[0][0] == "reshape"))
    return later if is_idle or move is None else (move, *later)

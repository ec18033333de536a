"""The user's own checkpoints are a hint: a graph is planned with their bodies in line, if that takes less memory."""

import dataclasses
import inspect
import operator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from comet_graph.estimation.planned_memory import planned_lifetimes
from comet_graph.ir.plan import Plan
from comet_graph.passes.lower.captured.calls import example, name_of, storage_of, tensors_of
from comet_graph.passes.lower.captured.effects import Effects
from comet_graph.wrapping.dynamo import corrects, end_graph, private
from comet_graph.wrapping.replays import count_inputs

_TAG = "tag_activation_checkpoint"
_UPDATING = {"batch_norm": "training", "instance_norm": "use_input_stats"}  # with the argument that turns that on
_MARGIN = 0.8  # for the error of the estimates
_BEFORE: list[dict[Any, list[Any]]] = []  # for each checkpoint being traced: attributes' first and latest values


@corrects("variables.higher_order_ops.CheckpointHigherOrderVariable", "call_function")
def _checkpoint(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Only a checkpoint that nobody can tell from its body is captured. PyTorch runs the others."""
    tensor = private("variables.TensorVariable")
    given = kwargs.get("use_reentrant")
    is_reentrant = torch.is_grad_enabled() and (given is None or given.as_python_constant() in (True, None))
    if is_reentrant and not any(isinstance(x.realize(), tensor) and x.requires_grad for x in args[1:]):
        end_graph("A reentrant checkpoint has no input that needs a gradient")
    before: dict[Any, list[Any]] = {}
    _BEFORE.append(before)
    try:
        result = original(variable, tx, args, kwargs)
    finally:
        _BEFORE.pop()
    if not all(_is_same(*values) for values in before.values()):
        end_graph("A checkpoint sets an attribute, and does so again in backward")
    parts = result.items if type(result) is private("variables.TupleVariable") else [result]
    if is_reentrant and not all(isinstance(y.realize(), tensor) or y.is_python_constant() for y in parts):
        end_graph("A reentrant checkpoint returns tensors inside another object")
    call = next(node for node in reversed(tx.output.graph.nodes) if _is_tag(node))
    if _has_effects(tx.output.nn_modules[call.args[0].target].graph):
        end_graph("A checkpoint changes its inputs or buffers, and does so again in backward")
    return result


@corrects("side_effects.SideEffects", "store_attr")
def _attribute(original: Any, effects: Any, item: Any, name: str, value: Any, *rest: Any, **more: Any) -> Any:
    """A checkpoint may set an attribute of an outside object, if it puts the old value back."""
    is_outside = item.source is not None and name in getattr(getattr(item, "value", None), "__dict__", ())
    if not (_BEFORE and is_outside):
        return original(effects, item, name, value, *rest, **more)
    output = effects.output_graph_weakref()
    if (key := (id(item), name)) not in _BEFORE[-1]:
        given = [item, private("variables.ConstantVariable").create(name)]
        getter = private("variables.VariableTracker").build(output.current_tx, getattr)
        _BEFORE[-1][key] = [getter.call_function(output.current_tx, given, {}), None]
    _BEFORE[-1][key][1] = value
    with mock.patch.object(output.current_tracer, "unsafe_allow_externally_visible_side_effects", True):
        return original(effects, item, name, value, *rest, **more)


def _is_same(old: Any, new: Any) -> bool:
    old, new = old.realize(), new.realize()
    are_constants = all(isinstance(x, private("variables.ConstantVariable")) for x in (old, new))
    return old is new or (are_constants and old.value == new.value)


def _is_tag(node: fx.Node) -> bool:
    return node.op == "call_function" and getattr(node.target, "__name__", "") == _TAG


def _has_effects(body: fx.Graph) -> bool:
    copy = fx.Graph()
    copy.output(copy.graph_copy(body, {}))
    effects = Effects(copy)
    return any(map(effects.is_written, copy.find_nodes(op="placeholder"))) or any(map(_updates_statistics, body.nodes))


def _updates_statistics(node: fx.Node) -> bool:
    if name_of(node) not in _UPDATING:
        return False
    given = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    given.apply_defaults()
    return given.arguments["running_mean"] is not None and bool(given.arguments[_UPDATING[name_of(node)]])


@corrects("variables.TensorVariable", "call_method")
def _requires_grad(original: Any, variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Libraries do this to a frozen embedding's output for the sake of checkpoints. Dynamo would end the graph."""
    if name != "requires_grad_":
        return original(variable, tx, name, args, kwargs)
    node = variable.as_proxy().node
    x = example(node)
    is_fresh = node.op != "placeholder" and not node.users and not x.requires_grad and x.is_floating_point()
    is_own = all(storage_of(x) != storage_of(y) for source in node.all_input_nodes for y in tensors_of(source))
    if not (is_fresh and is_own and all(each.as_python_constant() for each in (*args, *kwargs.values()))):
        return original(variable, tx, name, args, kwargs)
    proxy = tx.output.create_proxy("call_function", as_leaf, (variable.as_proxy(),), {})
    variable.proxy = private("variables.builder.wrap_fx_proxy")(tx, proxy).as_proxy()
    variable.requires_grad = True
    return variable


def as_leaf(x: Tensor, *_: Tensor) -> Tensor:
    return x.detach().requires_grad_()


def make_runnable(module: fx.GraphModule) -> None:
    arguments = module.graph.find_nodes(op="placeholder", sort=False)
    trained = [node for node in arguments if any(x.requires_grad for x in tensors_of(node))]
    for node in module.graph.find_nodes(op="call_function", target=as_leaf):
        node.args = (*node.args, *trained[:1])  # plans follow gradients from the arguments
    for part in module.modules():
        if isinstance(part, fx.GraphModule) and (calls := list(filter(_is_tag, part.graph.nodes))):
            for node in calls:
                node.target = checkpointed
            part.recompile()


def checkpointed(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    """Dynamo's form of a checkpoint leaves it to a compiler to draw the same dropout twice."""
    options = {"preserve_rng_state": options.get("preserve_rng_state", True)}
    if "_checkpoint_context_fn" in body.meta:
        options["context_fn"] = body.meta["_checkpoint_context_fn"]
    count_inputs("checkpoint", *args)
    return checkpoint(body, *args, use_reentrant=False, **options)


def count_in(module: fx.GraphModule) -> int:
    return sum(node.target is checkpointed for node in module.graph.nodes)


def inlined(module: fx.GraphModule) -> fx.GraphModule | None:
    """A copy with the same arguments, or None if it has no checkpoint that can go."""
    if not any(_body(module, node) for node in module.graph.nodes):
        return None
    graph = fx.Graph()
    graph.output(_copy(module, graph, None, ""))
    return fx.GraphModule(module, graph)


def _body(module: fx.GraphModule, node: fx.Node) -> fx.GraphModule | None:
    """A context, or draws that aren't repeated, make backward see another body than forward did."""
    if node.target is not checkpointed or not all(user.target is operator.getitem for user in node.users):
        return None
    body: Any = module.get_submodule(node.args[0].target)  # type: ignore[union-attr, arg-type]
    draws = any("dropout" in name_of(x) or "rand" in name_of(x) or "attention" in name_of(x) for x in body.graph.nodes)
    is_special = "_checkpoint_context_fn" in body.meta or (draws and not node.kwargs.get("preserve_rng_state", True))
    return None if is_special else body


def _copy(module: fx.GraphModule, graph: fx.Graph, arguments: Any, prefix: str) -> Any:
    """Appends the module's calls to the graph, and returns its results."""
    copies: dict[fx.Node, Any] = {}
    if arguments is not None:
        copies.update(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in module.graph.nodes:
        if node in copies or node.op == "output":
            continue
        if (body := _body(module, node)) is not None:
            name, *given = fx.node.map_arg(node.args, copies.__getitem__)  # type: ignore[misc]
            results = _copy(body, graph, given, f"{name.target}.")
            copies.update({user: results[user.args[1]] for user in node.users})
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node.op in ("get_attr", "call_module"):
                copies[node].target = f"{prefix}{node.target}"
    return fx.node.map_arg(module.graph.output_node().args[0], copies.__getitem__)


def takes_less(plan: Plan, kept: Plan, count: int) -> bool:
    """What is held matters too, since other graphs, or a loss, may come on top. A lone block is likely one of many."""
    probing = dataclasses.replace(plan.settings, memory_budget=2**40)  # a budget covers the steps that probe
    ours, theirs = (planned_lifetimes(each).timeline for each in (dataclasses.replace(plan, settings=probing), kept))
    peak, held = theirs.peak(kept.batch), theirs.held(kept.batch)
    most_held = held if count == 1 else held + (peak - held) / 4
    return ours.peak(plan.batch) <= _MARGIN * peak and ours.held(plan.batch) <= most_held

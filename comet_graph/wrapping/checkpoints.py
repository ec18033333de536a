"""The user's own checkpoints in a captured graph."""

import inspect
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from comet_graph.passes.lower.captured.calls import name_of
from comet_graph.passes.lower.captured.effects import Effects
from comet_graph.wrapping.dynamo import corrects, end_graph, private
from comet_graph.wrapping.replays import count_inputs

_TAG = "tag_activation_checkpoint"
_UPDATING = {"batch_norm": "training", "instance_norm": "use_input_stats"}  # with the argument that turns that on


@corrects("variables.higher_order_ops.CheckpointHigherOrderVariable", "call_function")
def _checkpoint(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Only a checkpoint that nobody can tell from its body is captured. PyTorch runs the others."""
    tensor = private("variables.TensorVariable")
    given = kwargs.get("use_reentrant")
    is_reentrant = torch.is_grad_enabled() and (given is None or given.as_python_constant() in (True, None))
    if is_reentrant and not any(isinstance(x.realize(), tensor) and x.requires_grad for x in args[1:]):
        end_graph("A reentrant checkpoint has no input that needs a gradient")
    result = original(variable, tx, args, kwargs)
    parts = result.items if result.python_type() is tuple else [result]
    if is_reentrant and not all(isinstance(y.realize(), tensor) or y.is_python_constant() for y in parts):
        end_graph("A reentrant checkpoint returns tensors inside another object")
    call = next(node for node in reversed(tx.output.graph.nodes) if _is_tag(node))
    if _has_effects(tx.output.nn_modules[call.args[0].target].graph):
        end_graph("A checkpoint changes its inputs or buffers, and does so again in backward")
    return result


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


def make_runnable(module: fx.GraphModule) -> None:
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

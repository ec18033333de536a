"""The lifetimes of plain PyTorch, running the same graph one operator at a time."""

from functools import partial

import onnx_ir as ir

from comet_graph.estimation.lifetimes import Lifetimes, cast_weight_bytes
from comet_graph.estimation.unfolding import unfolded_bytes
from comet_graph.ir import annotations
from comet_graph.ir.plan import Plan, Unit, elements, is_kernel, kernel_of, present, step_of, total_size


def baseline_lifetimes(plan: Plan) -> Lifetimes:
    """Reads only the plan's graph, whose swapped ReLUs and pools hold as much as in the file's order."""
    lifetimes = Lifetimes(plan, [Unit([node]) for node in plan.model.graph])
    for index, node in enumerate(plan.model.graph):
        if is_kernel(node):
            _add_kernel(lifetimes, index, node)
        else:
            lifetimes.add_generic(index, node)
    lifetimes.add_shared_gradients()
    return lifetimes


def _add_kernel(lifetimes: Lifetimes, index: int, node: ir.Node) -> None:
    plan, output = lifetimes.plan, node.outputs[0]
    name, on_cpu = str(output.name), plan.settings.device == "cpu"
    idle = step_of(node).attributes.get("ratio") == 0
    lifetimes.add_flow(index, list(present(node.inputs)), [output], kernel_of(node).plain_keeps == "view" or idle)
    if name not in plan.differentiated or idle:
        return
    if copy := cast_weight_bytes(node, plan):
        lifetimes.allocate(f"{name}/weight", "activation", lambda batch: copy, index)
        lifetimes.read(f"{name}/weight", "activation", lifetimes.backward(index))
    if node.op_type == "linear_cross_entropy":
        return _add_logits(lifetimes, index, node)
    for value in _kept(node, plan):
        lifetimes.read(str(value.name), "activation", lifetimes.backward(index))
    if mask_bytes := kernel_of(node).plain_mask_bytes(plan.settings.device):
        lifetimes.allocate(name, "mask", lambda batch: mask_bytes * elements(output, batch), index)
        lifetimes.read(name, "mask", lifetimes.backward(index))
    if unfolded_bytes(node, plan, 1):
        return lifetimes.workspace(index, partial(unfolded_bytes, node, plan), partial(unfolded_bytes, node, plan))
    # On a CPU, a convolution on plain tensors works on reordered copies.
    copies = [*present(node.inputs[:2]), output] if on_cpu and node.op_type.startswith("conv") else []
    lifetimes.workspace(
        index, partial(total_size, copies[1:]), partial(total_size, copies + lifetimes.trained_weights(node))
    )


def _add_logits(lifetimes: Lifetimes, index: int, node: ir.Node) -> None:
    """The log-softmax is held. Forward has the logits beside it, and backward two gradients of that size."""
    hidden, weight = list(present(node.inputs))[:2]
    features = max((annotations.shape_at(hidden, 1) or (1,))[-1], 1)

    def logits(batch: int) -> float:
        return 4 * elements(hidden, batch) * elements(weight, 1) / features**2

    name, trained = f"{node.name}/log_softmax", total_size(lifetimes.trained_weights(node), 1)
    lifetimes.allocate(name, "activation", logits, index)
    for each in (name, str(hidden.name)):
        lifetimes.read(each, "activation", lifetimes.backward(index))
    lifetimes.workspace(index, logits, lambda batch: max(2 * logits(batch), trained))


def _kept(node: ir.Node, plan: Plan) -> list[ir.Value]:
    keeps = kernel_of(node).plain_keeps
    if keeps == "output":
        return [node.outputs[0]]
    if keeps == "input":
        return list(present(node.inputs[:1]))
    needs = [name in plan.differentiated for name in step_of(node).inputs]
    read = list(present(node.inputs[position] for position in kernel_of(node).reads(needs)))
    return [*read, node.outputs[0]] if keeps == "both" else read

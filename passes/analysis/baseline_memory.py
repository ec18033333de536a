"""The lifetimes of plain PyTorch, running the same graph one operator at a time."""

from functools import partial

import onnx_ir as ir

from comet_graph.ir.plan import Plan, Unit, elements, is_kernel, kernel_of, present, size, step_of
from comet_graph.passes.analysis.lifetimes import Lifetimes


def baseline_lifetimes(plan: Plan) -> Lifetimes:
    """Reads only the plan's graph, whose swapped ReLUs and pools hold as much as in the file's order."""
    lifetimes = Lifetimes(plan, [Unit([node]) for node in plan.model.graph])
    for index, node in enumerate(plan.model.graph):
        if is_kernel(node):
            _add_kernel(lifetimes, index, node)
        else:
            lifetimes.add_generic(index, node)
    return lifetimes


def _add_kernel(lifetimes: Lifetimes, index: int, node: ir.Node) -> None:
    plan, output = lifetimes.plan, node.outputs[0]
    name, on_cpu = str(output.name), plan.settings.device == "cpu"
    idle = step_of(node).attributes.get("ratio") == 0
    lifetimes.add_flow(index, list(present(node.inputs)), [output], kernel_of(node).plain_keeps == "view" or idle)
    if name not in plan.differentiated or idle:
        return
    for value in _kept(node, plan):
        lifetimes.read(str(value.name), "activation", lifetimes.backward(index))
    if mask_bytes := kernel_of(node).plain_mask_bytes(plan.settings.device):
        lifetimes.allocate(name, "mask", lambda batch: mask_bytes * elements(output, batch), index)
        lifetimes.read(name, "mask", lifetimes.backward(index))
    # On a CPU, a convolution on plain tensors works on reordered copies.
    copies = [*present(node.inputs[:2]), output] if on_cpu and node.op_type.startswith("conv") else []
    lifetimes.workspace(index, partial(_total, copies[1:]), partial(_total, copies + lifetimes.trained_weights(node)))


def _kept(node: ir.Node, plan: Plan) -> list[ir.Value]:
    keeps = kernel_of(node).plain_keeps
    if keeps == "output":
        return [node.outputs[0]]
    if keeps == "input":
        return list(present(node.inputs[:1]))
    needs = [name in plan.differentiated for name in step_of(node).inputs]
    read = list(present(node.inputs[position] for position in kernel_of(node).reads(needs)))
    return [*read, node.outputs[0]] if keeps == "both" else read


def _total(values: list[ir.Value], batch: int) -> int:
    return sum(size(value, batch) for value in values)

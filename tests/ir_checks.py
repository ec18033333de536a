"""What must hold for a graph after every pass. `conftest` applies it wherever the tests run the pipeline."""

import collections

import onnx_ir as ir

from comet_graph.ir import annotations
from comet_graph.ir.facts import Facts
from comet_graph.ir.plan import Plan, present
from comet_graph.passes.schedule.verify_plan import plan_problems
from comet_graph.runtime.kernels import KERNELS

LARGEST = 2000  # nodes; larger graphs test speed


def problems(graph, is_prepared):
    is_captured = annotations.CALL_DOMAIN in graph.opset_imports  # its weights stay in the module
    known = {*graph.inputs, *graph.initializers.values()}
    for name, value in graph.initializers.items():
        if value.name != name or (value.const_value is None and not is_captured):
            yield f"initializer {name} is misnamed or empty"
        if is_prepared and annotations.role(value) is None:
            yield f"initializer {name} has no role"
    for node in graph:
        needs_types = is_prepared and node.domain != annotations.CALL_DOMAIN  # a call can return anything
        for value in node.inputs:
            if value is not None and value not in known:
                yield f"{node.name} reads {value.name} before anything defines it"
        for value in present(node.outputs):
            if any(reader.graph is None for reader in value.consumers()):
                yield f"a removed node still reads {value.name}"
            if needs_types and value.dtype is None and (value.uses() or value.is_graph_output()):
                yield f"{value.name} has no type"
        if node.domain == annotations.KERNEL_DOMAIN:
            if node.op_type not in KERNELS:
                yield f"there is no kernel {node.op_type}"
            if annotations.sizes(node.outputs[0]) is None:
                yield f"kernel {node.name} has no sizes"
        known.update(node.outputs)
    yield from (f"output {value.name} is undefined" for value in graph.outputs if value not in known)
    if is_prepared:
        counts = collections.Counter(value.name for value in present(known))
        yield from (f"{count} values are named {name}" for name, count in counts.items() if count > 1)


def checking(run):
    """`pipeline.run`, which then checks the graph that the pass was given."""

    def checked(step, *args, **kwargs):
        result = run(step, *args, **kwargs)
        subject = args[0].model if isinstance(args[0], Plan) else args[0]
        graph = getattr(subject, "graph", subject)
        if isinstance(graph, ir.Graph) and len(graph) <= LARGEST:
            is_prepared = isinstance(args[0], Plan | Facts)
            found = list(problems(graph, is_prepared))
            found += plan_problems(args[0]) if isinstance(args[0], Plan) else ()
            assert not found, f"after {getattr(step, '__name__', step)}: {found}"
        return result

    return checked

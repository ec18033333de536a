"""What the compiler knows about ONNX operators: how to check, run and emit a node, and what its backward reads."""

from comet_graph.ir.generic.calls import emit, evaluate
from comet_graph.ir.generic.support import check_supported
from comet_graph.ir.generic.traits import backward_reads, host_inputs, is_view

__all__ = ["backward_reads", "check_supported", "emit", "evaluate", "host_inputs", "is_view"]

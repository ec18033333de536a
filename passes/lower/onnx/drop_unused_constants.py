"""Drop the constants that kernels took in as attributes. Weights and statistics stay, for the state_dict."""

import onnx_ir as ir

from comet_graph.ir.annotations import Role, role
from comet_graph.ir.queries import is_used


def drop_unused_constants(graph: ir.Graph) -> None:
    for name, value in list(graph.initializers.items()):
        if role(value) == Role.CONSTANT and not is_used(value):
            del graph.initializers[name]

"""Lower a prepared graph to the kernels that the runtime's regions execute."""

import onnx_ir as ir

from comet_graph.ir import annotations
from comet_graph.ir.annotations import Role
from comet_graph.ir.rewriting import Editor, is_used
from comet_graph.passes.lower.fuse_activations import fuse_activations
from comet_graph.passes.lower.fuse_affine import fuse_affine
from comet_graph.passes.lower.fuse_attention import fuse_attention
from comet_graph.passes.lower.fuse_group_norm import fuse_group_norm
from comet_graph.passes.lower.fuse_keras_norm import fuse_keras_norm
from comet_graph.passes.lower.fuse_layer_norm import fuse_layer_norm
from comet_graph.passes.lower.fuse_lrn import fuse_lrn
from comet_graph.passes.lower.fuse_padding import fuse_padding
from comet_graph.passes.lower.onnx_rules import lower_node
from comet_graph.passes.lower.remove_identities import remove_identities


def lower_nodes(editor: Editor) -> None:
    editor.apply(lower_node)


STEPS = (
    remove_identities,
    # Patterns of ONNX operators.
    fuse_attention,
    fuse_activations,
    fuse_layer_norm,
    fuse_keras_norm,
    fuse_group_norm,
    fuse_lrn,
    lower_nodes,
    # Kernels that absorb a neighbour.
    fuse_padding,
    fuse_affine,
)


def lower(model: ir.Model) -> ir.Model:
    """A copy of a prepared model, sharing its tensors, in which every node that fits a kernel is that kernel.

    The values that remain keep their names, types, sizes and roles. Weights and statistics always remain.
    """
    lowered = model.clone()
    graph = lowered.graph
    graph.opset_imports[annotations.KERNEL_DOMAIN] = 1
    editor = Editor(graph)
    for step in STEPS:
        step(editor)
    for name, value in list(graph.initializers.items()):
        if annotations.role(value) == Role.CONSTANT and not is_used(value):
            del graph.initializers[name]
    return lowered

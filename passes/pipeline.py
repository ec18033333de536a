"""Every pass, in the order in which they run: `prepare`, then `lower`, then `schedule`.

Each goes through `run`, which names the pass that fails, and which the tests replace to check the graph after each.
"""

import contextlib
import dataclasses
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass
from torch import fx

from comet_graph.errors import faults_reported
from comet_graph.ir import annotations, generic, origin
from comet_graph.ir.editing import Editor, prune
from comet_graph.ir.plan import Plan
from comet_graph.passes.lower.captured.attention_dropout import tile_attention_dropout
from comet_graph.passes.lower.captured.convert import convert
from comet_graph.passes.lower.onnx.assume_autocast import assume_autocast
from comet_graph.passes.lower.onnx.drop_unused_constants import drop_unused_constants
from comet_graph.passes.lower.onnx.fuse_activations import fuse_activations
from comet_graph.passes.lower.onnx.fuse_affine import fuse_affine
from comet_graph.passes.lower.onnx.fuse_attention import fuse_attention
from comet_graph.passes.lower.onnx.fuse_group_norm import fuse_group_norm
from comet_graph.passes.lower.onnx.fuse_keras_norm import fuse_keras_norm
from comet_graph.passes.lower.onnx.fuse_layer_norm import fuse_layer_norm
from comet_graph.passes.lower.onnx.fuse_lrn import fuse_lrn
from comet_graph.passes.lower.onnx.fuse_padding import fuse_padding
from comet_graph.passes.lower.onnx.fuse_rotary import fuse_rotary
from comet_graph.passes.lower.onnx.fuse_vocabulary_loss import fuse_vocabulary_loss
from comet_graph.passes.lower.onnx.keep_rows import keep_rows_in_layers, keep_rows_in_transposes
from comet_graph.passes.lower.onnx.layout_rules import lower_layout
from comet_graph.passes.lower.onnx.remove_identities import remove_identities
from comet_graph.passes.lower.onnx.rules import lower_nodes
from comet_graph.passes.lower.pool_before_relu import pool_before_relu
from comet_graph.passes.prepare.assign_roles import assign_roles
from comet_graph.passes.prepare.check_nodes import check_nodes
from comet_graph.passes.prepare.choose_example import choose_example, match_input_shapes
from comet_graph.passes.prepare.contrib import expand_contrib
from comet_graph.passes.prepare.find_dropout_masks import find_dropout_masks
from comet_graph.passes.prepare.fold_constants import fold_constants
from comet_graph.passes.prepare.free_batch import free_batch
from comet_graph.passes.prepare.freeze_weights import freeze_weights
from comet_graph.passes.prepare.infer_sizes import infer_sizes
from comet_graph.passes.prepare.inline_branches import inline_branches
from comet_graph.passes.prepare.lift_constants import lift_constants
from comet_graph.passes.prepare.normalize_batch_norm import normalize_batch_norm
from comet_graph.passes.prepare.normalize_dropout import normalize_dropout
from comet_graph.passes.prepare.reinitialize import reinitialize
from comet_graph.passes.prepare.replace_classifier import replace_classifier
from comet_graph.passes.prepare.resolve_sequences import resolve_sequences
from comet_graph.passes.prepare.select_outputs import drop_unused, select_outputs
from comet_graph.passes.prepare.simplify_nodes import simplify_nodes
from comet_graph.passes.prepare.tracing import Tracer
from comet_graph.passes.prepare.untie_weights import untie_weights
from comet_graph.passes.prepare.upgrade_opset import upgrade_opset
from comet_graph.passes.prepare.warn_folded_batch_norm import warn_folded_batch_norm
from comet_graph.passes.schedule.cap_errors import cap_errors
from comet_graph.passes.schedule.choose_actions import choose_actions
from comet_graph.passes.schedule.choose_tiles import choose_tiles
from comet_graph.passes.schedule.find_fragile import find_fragile
from comet_graph.passes.schedule.find_readers import find_readers
from comet_graph.passes.schedule.fit_budget import fit_budget
from comet_graph.passes.schedule.form_regions import form_regions
from comet_graph.settings import Settings

DEFAULT_BATCH = 32

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def run(step: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
    with faults_reported(f"the pass {getattr(step, '__name__', type(step).__name__)}"):
        return step(*args, **kwargs)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Passes make many objects that stay alive, and on a large graph scanning them again and again doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def prepare(
    model: ir.Model,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    reinit: bool = False,
    classes: int | None = None,
    freeze: Sequence[str] = (),
    unfreeze: Sequence[str] = (),
) -> ir.Model:
    """Edit `model` in place into the prepared graph, and return it.

    That is a valid ONNX model with inference behaviour and a free batch size, in which every initializer has a
    role and every value a type and sizes (see `annotations`).
    """
    graph, foreign = model.graph, not origin.is_ours(model)
    with origin.refusals_naming(origin.source(model)):
        given = run(match_input_shapes, graph, input_shapes if foreign else None)
        graph.opset_imports.setdefault("", 13)

        # One form for what exporters write in many.
        run(select_outputs, graph, outputs)
        run(check_nodes, graph)
        run(lift_constants, model)
        run(upgrade_opset, model)
        run(resolve_sequences, graph)
        run(expand_contrib, model, given)
        run(inline_branches, graph, given)
        run(untie_weights, model)
        run(normalize_batch_norm, graph)
        run(normalize_dropout, graph)
        run(drop_unused, graph)
        run(generic.check_supported, model)

        # From here on, types and shapes are known.
        tracer = run(Tracer, graph)
        example, trace = run(choose_example, tracer, given)
        run(simplify_nodes, graph, trace)
        run(find_dropout_masks, model, trace)
        run(prune, graph)

        # What trains, and from where.
        trace = run(tracer.run, example.shapes)
        run(assign_roles, model)
        if foreign:
            run(warn_folded_batch_norm, model)
        if reinit and foreign:
            run(reinitialize, graph, trace)
        if classes is not None:
            run(replace_classifier, tracer, example.shapes, classes)
        run(freeze_weights, graph, freeze, unfreeze)

        # Any batch size.
        if annotations.fixed_batch(model) is None:
            example = run(free_batch, model, tracer, example, given)
        else:
            example = example.with_fixed_batch()
        traces = run(infer_sizes, tracer, example)
        run(fold_constants, graph, traces)
        run(NameFixPass(), model)
    return model


@collector_paused()
def lower(prepared: ir.Model) -> ir.Model:
    """A copy of a prepared model, sharing its tensors, in which every node that fits a kernel is that kernel.

    The values that remain keep their names, types, sizes and roles. Weights and statistics always remain.
    """
    model = prepared.clone()
    model.graph.opset_imports[annotations.KERNEL_DOMAIN] = 1
    editor = run(Editor, model.graph)
    run(remove_identities, editor)
    run(keep_rows_in_transposes, editor)

    # Patterns of ONNX operators, then single ones.
    run(fuse_attention, editor)
    run(fuse_activations, editor)
    run(fuse_layer_norm, editor)
    run(fuse_keras_norm, editor)
    run(fuse_group_norm, editor)
    run(fuse_lrn, editor)
    run(lower_nodes, editor)

    # Kernels that absorb a neighbour.
    run(fuse_padding, editor)
    run(fuse_affine, editor)

    # What moves elements comes last, since the patterns above hold such operators.
    run(keep_rows_in_layers, editor)
    run(lower_layout, editor)
    run(fuse_rotary, editor)
    run(fuse_vocabulary_loss, editor)
    run(drop_unused_constants, model.graph)
    return model


@collector_paused()
def schedule(plan: Plan) -> Plan:
    """Fill in, and return, a plan that so far holds only a lowered graph, its settings and its batch size."""
    run(pool_before_relu, plan.model)
    run(find_fragile, plan)
    run(choose_tiles, plan)
    run(form_regions, plan)
    run(find_readers, plan)
    run(choose_actions, plan)
    run(fit_budget, plan)
    run(cap_errors, plan)
    return plan


def make_plan(prepared: ir.Model, settings: Settings) -> Plan:
    """Decide how a prepared graph trains. The graph itself is left as it is."""
    fixed = annotations.fixed_batch(prepared)
    with origin.refusals_naming(origin.source(prepared)):
        model = lower(prepared)
        run(assume_autocast, model.graph, settings.precision)
        return schedule(Plan(model, settings, fixed[0] if fixed else settings.batch or DEFAULT_BATCH))


@collector_paused()
def plan_captured(
    module: fx.GraphModule,
    settings: Settings,
    names: Mapping[fx.Node, str] | None = None,
    scope: str = "",
    sizes: Mapping[Any, int] | None = None,
) -> Plan:
    """Decide how a graph from TorchDynamo trains. The graph itself is left as it is.

    `names` has the placeholders that are parameters or buffers, `scope` is the path of the submodule that was captured,
    and `sizes` gives symbolic sizes other values than the example's.
    """
    model, batch = run(convert, module, names or {}, scope, sizes or {})
    plan = Plan(model, dataclasses.replace(settings, batch=batch), batch, tile_batch=batch, is_partial=True)
    plan.is_repeated = any(part.isdigit() for part in scope.split("."))
    run(tile_attention_dropout, plan)
    return schedule(plan)

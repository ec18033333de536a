"""The passes in order: those that prepare an imported graph for training, then those that plan it."""

import contextlib
import gc
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from comet_graph.ir import annotations, generic, origin
from comet_graph.ir.editing import prune
from comet_graph.ir.plan import Plan
from comet_graph.passes.analysis.infer_sizes import infer_sizes
from comet_graph.passes.analysis.tracing import Tracer
from comet_graph.passes.lower.lower_kernels import lower
from comet_graph.passes.lower.pool_before_relu import pool_before_relu
from comet_graph.passes.prepare.assign_roles import assign_roles
from comet_graph.passes.prepare.check_nodes import check_nodes
from comet_graph.passes.prepare.choose_example import choose_example, match_input_shapes
from comet_graph.passes.prepare.find_dropout_masks import find_dropout_masks
from comet_graph.passes.prepare.fold_constants import fold_constants
from comet_graph.passes.prepare.free_batch import free_batch
from comet_graph.passes.prepare.freeze_weights import freeze_weights
from comet_graph.passes.prepare.inline_branches import inline_branches
from comet_graph.passes.prepare.lift_constants import lift_constants
from comet_graph.passes.prepare.normalize_batch_norm import normalize_batch_norm
from comet_graph.passes.prepare.normalize_dropout import normalize_dropout
from comet_graph.passes.prepare.reinitialize import reinitialize
from comet_graph.passes.prepare.replace_classifier import replace_classifier
from comet_graph.passes.prepare.resolve_sequences import resolve_sequences
from comet_graph.passes.prepare.select_outputs import drop_unused, select_outputs
from comet_graph.passes.prepare.simplify_nodes import simplify_nodes
from comet_graph.passes.prepare.untie_weights import untie_weights
from comet_graph.passes.prepare.upgrade_opset import upgrade_opset
from comet_graph.passes.prepare.warn_folded_batch_norm import warn_folded_batch_norm
from comet_graph.passes.schedule.choose_actions import choose_actions
from comet_graph.passes.schedule.find_readers import find_readers
from comet_graph.passes.schedule.fit_budget import fit_budget
from comet_graph.passes.schedule.form_regions import form_regions
from comet_graph.settings import Settings

DEFAULT_BATCH = 32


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
        given = match_input_shapes(graph, input_shapes if foreign else None)
        graph.opset_imports.setdefault("", 13)

        # One form for what exporters write in many.
        select_outputs(graph, outputs)
        check_nodes(graph)
        lift_constants(model)
        upgrade_opset(model)
        resolve_sequences(graph)
        inline_branches(graph, given)
        untie_weights(model)
        normalize_batch_norm(graph)
        normalize_dropout(graph)
        drop_unused(graph)
        generic.check_supported(model)

        # From here on, types and shapes are known.
        tracer = Tracer(graph)
        example, trace = choose_example(tracer, given)
        simplify_nodes(graph, trace)
        find_dropout_masks(model, trace)
        prune(graph)

        # What trains, and from where.
        trace = tracer.run(example.shapes)
        assign_roles(model)
        if foreign:
            warn_folded_batch_norm(model)
        if reinit and foreign:
            reinitialize(graph, trace)
        if classes is not None:
            replace_classifier(tracer, example.shapes, classes)
        freeze_weights(graph, freeze, unfreeze)

        # Any batch size.
        if annotations.fixed_batch(model) is None:
            example = free_batch(model, tracer, example, given)
        else:
            example = example.with_fixed_batch()
        fold_constants(graph, infer_sizes(tracer, example))
        NameFixPass()(model)
    return model


@collector_paused()
def make_plan(prepared: ir.Model, settings: Settings) -> Plan:
    """Decide how a prepared graph trains. The graph itself is left as it is."""
    fixed = annotations.fixed_batch(prepared)
    with origin.refusals_naming(origin.source(prepared)):
        plan = Plan(lower(prepared), settings, fixed[0] if fixed else settings.batch or DEFAULT_BATCH)
        pool_before_relu(plan.model)
        form_regions(plan)
        find_readers(plan)
        choose_actions(plan)
        fit_budget(plan)
    return plan

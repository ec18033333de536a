"""The passes that turn a prepared graph into a plan, in order."""

import onnx_ir as ir

from comet_graph import annotations
from comet_graph.passes import origin
from comet_graph.passes.choose_actions import choose_actions
from comet_graph.passes.find_readers import find_readers
from comet_graph.passes.fit_budget import fit_budget
from comet_graph.passes.form_regions import form_regions
from comet_graph.passes.lower_kernels import lower
from comet_graph.passes.pool_before_relu import pool_before_relu
from comet_graph.plan import Plan
from comet_graph.settings import Settings

DEFAULT_BATCH = 32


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

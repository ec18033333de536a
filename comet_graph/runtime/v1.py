"""All that a generated `model.py` imports."""

from comet_graph.runtime import operators as op
from comet_graph.runtime.network import Network
from comet_graph.runtime.spec import Budget, Constant, Edge, Input, Policy, Region, Step

__all__ = ["Budget", "Constant", "Edge", "Input", "Network", "Policy", "Region", "Step", "op"]

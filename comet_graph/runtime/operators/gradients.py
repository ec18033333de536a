"""Operators that only matter to backward."""

from torch import Tensor

from comet_graph.runtime.operators.registry import operator


@operator(view=True, domain="comet")
def StopGradient(x: Tensor) -> Tensor:
    return x.detach()

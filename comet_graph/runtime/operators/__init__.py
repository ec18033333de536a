"""ONNX operators as PyTorch functions, differentiated by autograd.

Generated code calls them as `op.Gather(x, indices, axis=1)`: inputs by position, attributes by their ONNX names.
Where opsets disagree, the compiler spells out the difference in the arguments.
"""

from collections.abc import Callable
from typing import Any

from comet_graph.runtime.operators import (  # noqa: F401 (importing a family registers its operators)
    activations,
    arithmetic,
    attention,
    convolution,
    creation,
    gradients,
    indexing,
    layout,
    logic,
    losses,
    normalization,
    pooling,
    products,
    recurrent,
    reductions,
    resize,
    sampling,
    spectra,
    stochastic,
)
from comet_graph.runtime.operators.registry import OPERATORS


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in OPERATORS:
        raise AttributeError(f"this release of comet-graph has no operator {name!r}")
    return OPERATORS[name].function

"""The rule for a mixture of experts' grouped product, in PyTorch's form and in Hugging Face's stand-in for it."""

from typing import Any

from torch.fx import Node

from comet_graph.passes.lower.captured.calls import example, name_of
from comet_graph.passes.lower.captured.rules import Site, Use, lowers, rank


@lowers("_grouped_mm", "grouped_mm", "")  # another library's operator has no name
def _grouped(
    site: Site, x: Node, weights: Node, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Use | None:
    if not site.name and not str(site.node.target).startswith("transformers.grouped_mm_fallback"):
        return None
    if not isinstance(offs, Node) or bias is not None or (rank(x), rank(weights)) != (2, 3):
        return None
    if not example(x).dtype == example(weights).dtype == site.result.dtype:
        return None
    is_turned = name_of(weights) == "transpose" and weights.args[1:] in ((-2, -1), (-1, -2), (1, 2), (2, 1))
    stored: Any = weights.args[0] if is_turned else weights
    return Use("grouped_linear", x, stored, offs, transposed=int(not is_turned), fused=int(bool(site.name)))

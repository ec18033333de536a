"""A pointwise chain as the calls that it stands for."""

import torch
from torch import Tensor

from comet_graph import native
from comet_graph.codec.chain import AXES, Chain, Link
from comet_graph.codec.layout import BLOCK
from comet_graph.codec.reference.bits import unpack_mask


def run_chain(chain: Chain, *tensors: Tensor) -> None:
    program, sizes, views = chain.program, chain.walk[:AXES], []
    for first, x in zip(range(AXES, len(chain.walk), AXES - 1), tensors, strict=True):
        if x.dtype is torch.int32:
            words, x = x, x.new_empty(x.numel() * BLOCK, dtype=torch.bool)
            unpack_mask(words, 0, x)
        views.append(x.as_strided(sizes, (*chain.walk[first : first + AXES - 1], 1)))
    values = views[: len(program.loads)]
    for link, number in zip(program.links, chain.numbers, strict=True):
        values.append(_apply(link, number, *(values[x] for x in link.inputs)).to(link.dtype, copy=True))
    for value, target in zip(program.stores, views[len(program.loads) :], strict=True):
        target.copy_(values[value])


def _apply(link: Link, number: float, a: Tensor, *rest: Tensor) -> Tensor:
    match link.operation:
        case "add" | "sub" | "mul":
            return getattr(torch, link.operation)(a, *rest)
        case "cast":
            return a
        case "scale":
            return a * number
        case "mask":
            return torch.where(rest[0], a * number, 0)
    kind: native.Activation = link.operation.removesuffix("_gradient")  # type: ignore[assignment]
    return native.activation_gradient(a, rest[0], kind) if rest else native.activate(a, kind)

"""One call of a PyTorch module, with its arguments taken apart into tensors and everything else."""

import dataclasses
import enum
import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree  # where Hugging Face registers its output classes

from comet_graph.errors import CometError

PLAIN = (bool, int, float, str, type(None), enum.Enum, torch.dtype, torch.device)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A nest of tuples, lists and dicts with its tensors taken out."""

    spec: pytree.TreeSpec
    others: tuple[tuple[int, Any], ...]  # the leaves that are not tensors, by place

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        others, remaining = dict(self.others), iter(tensors)
        leaves = [others[place] if place in others else next(remaining) for place in range(self.spec.num_leaves)]
        return pytree.tree_unflatten(leaves, self.spec)


def take_apart(nest: Any, what: str) -> tuple[list[Tensor], Layout]:
    leaves, spec = pytree.tree_flatten(nest)
    others = tuple((place, leaf) for place, leaf in enumerate(leaves) if not isinstance(leaf, Tensor))
    for _, leaf in others:
        if not isinstance(leaf, PLAIN):
            hint = " Set its config's use_cache to False." if "Cache" in type(leaf).__name__ else ""
            raise CometError(
                f"its {what} hold a {type(leaf).__name__}, but only tensors, numbers and strings in tuples, "
                f"lists and dicts can be traced.{hint}"
            )
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], Layout(spec, others)


@dataclasses.dataclass(frozen=True)
class Call:
    tensors: list[Tensor]
    layout: Layout
    names: list[str]

    @classmethod
    def of(cls, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        """The same call, whether an argument is given by position or by name. A wrong one raises TypeError."""
        bound = inspect.signature(module.forward).bind(*args, **kwargs)
        keywords = dict(sorted(bound.kwargs.items()))
        tensors, layout = take_apart((bound.args, keywords), "inputs")
        known = {id(value): name for name, value in (bound.arguments | keywords).items()}
        names = [known.pop(id(tensor), f"input_{index}") for index, tensor in enumerate(tensors)]
        return cls(tensors, layout, names)

    def run(self, module: nn.Module, tensors: Sequence[Tensor]) -> Any:
        args, kwargs = self.layout.fill(tensors)
        return module(*args, **kwargs)

    @property
    def batch(self) -> int | None:
        return next((len(tensor) for tensor in self.tensors if tensor.dim()), None)

    def has_batch(self, tensor: Tensor) -> bool:
        return tensor.dim() > 0 and len(tensor) == self.batch

    def with_batch(self, size: int) -> "Call":
        """Samples are dropped or repeated."""
        rows = [row % (self.batch or 1) for row in range(size)]
        return dataclasses.replace(self, tensors=[x[rows] if self.has_batch(x) else x for x in self.tensors])

    def key(self) -> Hashable:
        """What a trace takes for granted, apart from sizes."""
        kinds = tuple(
            (x.dim(), x.device, x.requires_grad, None if x.is_floating_point() else x.dtype) for x in self.tensors
        )
        return str(self.layout.spec), self.layout.others, kinds


def plain_attributes(module: nn.Module) -> tuple[tuple[str, str, Any], ...]:
    """Modes, dropout ratios and the like, which a trace takes as constants."""
    return tuple(
        (path, name, value)
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, bool | int | float)
    )

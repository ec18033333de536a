"""Notices optimizers such as Muon, which give every direction of a matrix's gradient the same say.

Our error is white and a gradient isn't, so in their updates its share can be thousands of times larger.
"""

import functools
import gc
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

_FAMILIES = ("muon", "shampoo", "soap")
_LARGEST_GAIN = 3.4445**5  # of Muon's five iterations, on a gradient of norm 1
_MOST_MATRICES = 16
_MOST_MAGNIFICATION = 1e4  # a finer error is lost in Muon's own rounding to bfloat16


class WhiteningWatch:
    """Any such optimizer in the process counts, since it may hold copies or shards of the weights."""

    def __init__(self) -> None:
        self.found = 0.0
        self._has_searched = self._is_guessing = False

    def listen(self) -> None:
        _register_hook()
        _LISTENERS.add(self)

    def revise(self, before: float, is_new: bool, has_stepped: bool) -> tuple[float, bool]:
        """The magnification from now on, and whether `before` was a guess: the worst, until a gradient is seen."""
        is_first, was_guess = is_new and not self._has_searched, self._is_guessing
        found, self.found, self._has_searched = self.found, 0.0, True
        if found:  # until then it goes on listening, since a step may have many passes
            _LISTENERS.discard(self)
        if found or (was_guess and has_stepped):
            self._is_guessing = False
            return max(found, 0 if was_guess else (found + before) / 2, 1), was_guess
        if is_first and _is_any_waiting():
            self._is_guessing = True
            return _MOST_MAGNIFICATION, was_guess
        return before, was_guess


_LISTENERS: weakref.WeakSet[WhiteningWatch] = weakref.WeakSet()


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _whitens(kind: type) -> bool:
    names = "".join([each.__name__ for each in kind.__mro__]).lower()
    return any([family in names for family in _FAMILIES])


def _is_any_waiting() -> bool:
    """Whether such an optimizer exists. The search is slow, so it needs PyTorch's mark on a class that was used."""
    kinds = [torch.optim.Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    used = [kind for kind in kinds if _whitens(kind) and getattr(kind.step, "hooked", False)]
    return bool(used) and any(type(each) in used for each in gc.get_referrers(*used))


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not _whitens(type(optimizer)) or not _LISTENERS:
        return
    weights = [x for group in optimizer.param_groups if group.get("use_muon", True) for x in group["params"]]
    grads = [x.grad for x in weights if x.grad is not None and x.dim() > 1]
    found = max(map(magnification, grads[:: len(grads) // _MOST_MATRICES + 1]), default=0.0)
    for watch in list(_LISTENERS):
        watch.found = max(watch.found, found)


@torch.no_grad()
def magnification(grad: Tensor) -> float:
    """About how many times a small white error's share of the square grows when the gradient is orthogonalised."""
    if type(grad) is not Tensor or grad.layout is not torch.strided:
        return _MOST_MAGNIFICATION  # a shard doesn't show the whole
    matrix = (grad.cpu() if grad.is_mps else grad).flatten(1).double()  # MPS has no float64
    matrix = (matrix if len(matrix) <= matrix.shape[1] else matrix.T) / matrix.norm()
    if not matrix.isfinite().all():
        return 0.0
    squares = torch.linalg.eigvalsh(matrix @ matrix.T).clamp(min=0)
    gains = squares.reciprocal().clamp(max=_LARGEST_GAIN**2)
    return min(float(gains.mean() / (gains * squares).sum()), _MOST_MAGNIFICATION)

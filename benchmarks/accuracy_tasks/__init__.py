"""The training tasks of accuracy.py. Each takes a `Prepare` and a seed, and returns its score and its loss."""

from collections.abc import Callable

from torch import nn

Prepare = Callable[..., nn.Module]  # takes a module and an example, as `wrap` does
Result = dict[str, float]

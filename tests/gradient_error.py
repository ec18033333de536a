"""The one measure by which tests judge gradients."""

import torch

_NEGLIGIBLE = 1e-3  # of the largest weight's gradient


def distance(found, wanted, floor=0.0):
    """The worst weight's error over the size of its own gradient, both as norms, so 0.1 is a tenth.

    A gradient that cancels out, as a bias's does before a norm, is only rounding. It is judged by the largest's size.
    Noise doesn't cancel with a gradient, so a test of coarse bounds may count each as at least `floor` of the largest.
    """
    assert found.keys() == wanted.keys()
    sizes = torch.stack([grad.double().norm() for grad in wanted.values()])
    errors = torch.stack([(found[name].double() - grad.double()).norm() for name, grad in wanted.items()])
    units = sizes.where(sizes > _NEGLIGIBLE * sizes.max(), sizes.max()).maximum(floor * sizes.max())
    return float((errors / units).max())

"""Moves what the host has worked out, such as shapes and index tables, to where the data is."""

import torch
from torch import Tensor


def moved_to(x: Tensor, device: torch.device) -> Tensor:
    """A plain `to` would wait until a GPU has finished all its work. So may one from memory that isn't pinned."""
    if not x.is_cpu or device.type not in ("cuda", "meta"):
        return x.to(device)
    return (x.contiguous().pin_memory() if device.type == "cuda" else x).to(device, non_blocking=True)

"""Chooses an edge's coder by trying each on one slice. They all decode to the same values."""

from torch import Tensor

from comet_graph import codec


def best_coder(value: Tensor, grid: codec.Grid) -> str:
    return min(codec.CODERS, key=lambda coder: codec.encode(value, grid, coder).nbytes)

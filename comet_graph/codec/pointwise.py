"""Runs pointwise chains, where a back end's kernel gives the same bits as the separate calls."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from comet_graph.codec import backends, reference
from comet_graph.codec.chain import Chain, Program, walk_of
from comet_graph.codec.exact import pack_mask

_SAMPLE = 2**16  # elements: as many as a 16-bit type has values


def run_chain(chain: Chain, strides: list[tuple[int, ...]], *tensors: Tensor) -> None:
    assert list(map(Tensor.stride, tensors)) == strides, "these are not the strides that the walk was made from"
    backends.backend_for(tensors[-1]).run_chain(chain, *tensors)


def has_kernel(program: Program, device: torch.device) -> bool:
    """On a GPU, the first call for a program compiles it, and waits."""
    backend = backends.backend_for(torch.empty(0, device=device))
    return backend is not reference and (device.type != "cuda" or _agrees(program, device, backend.run_chain))


@functools.cache
def _agrees(program: Program, device: torch.device, kernel: Callable[..., None]) -> bool:
    """How an activation rounds on a GPU is up to each build of PyTorch, so it is tried. A CPU's are our own."""
    draw, loaded = torch.Generator().manual_seed(0), []
    for dtype in program.loads:
        values = 3 * torch.randn(_SAMPLE, generator=draw, dtype=torch.float32, device="cpu").to(device)
        loaded.append(pack_mask(values).words if dtype is torch.bool else values.to(dtype))
    walk = walk_of([_SAMPLE], [[1]] * (len(loaded) + len(program.stores)))
    assert walk is not None
    chain, results = Chain(program, walk, (0.3,) * len(program.links)), []
    for run in (kernel, reference.run_chain):
        results.append([torch.empty(_SAMPLE, dtype=program.types[x], device=device) for x in program.stores])
        run(chain, *loaded, *results[-1])
    return all(bool((a.eq(b) | a.isnan() & b.isnan()).all()) for a, b in zip(*results, strict=True))

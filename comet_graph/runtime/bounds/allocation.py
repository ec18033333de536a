"""From noise shares to the bounds that take the fewest bits."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from comet_graph.runtime.bounds.findings import UPSTREAM, Term
from comet_graph.runtime.storage.bound import LOOSEST, LOOSEST_BELOW, LOOSEST_SMOOTH, TIGHTEST, Bound

_UPSTREAM_PART = 1 / 3  # of the share, for the error that norms and smooth kernels pass upstream, all together
_HOPELESS_PART = 0.1


def allocate(
    shares: Mapping[Term, float],
    elements: Mapping[str, int],
    bounds: Mapping[str, Bound],
    free: set[str],
    target: float,
    smooth: Collection[str] = (),
) -> dict[str, Bound]:
    """New bounds for the `free` edges that take the fewest bits while every weight meets the target.

    Bits fall with the logarithm of the bound, so this is reverse water-filling, solved through its dual.
    `smooth` names the edges that a smooth kernel reads.
    """
    terms = [term for term, share in shares.items() if term.edge in free and term.edge in elements and share > 0]
    if not terms:
        return {}
    weights = {name: i for i, name in enumerate(dict.fromkeys([UPSTREAM, *(term.weight for term in terms)]))}
    sides = {side: i for i, side in enumerate(dict.fromkeys(term[1:] for term in terms))}
    row, column = np.array([[weights[term.weight], sides[term[1:]]] for term in terms]).T
    gain = np.array([shares[term] for term in terms])
    size = np.array([elements[edge] / (2 if (edge, True) in sides else 1) for edge, _ in sides])
    loosest = np.square(
        [LOOSEST_BELOW if below else LOOSEST_SMOOTH if edge in smooth else LOOSEST for edge, below in sides]
    )

    price = np.full(len(weights), size.mean() / target)
    for _ in range(60):
        squared = np.clip(size / np.bincount(column, gain * price[row]), TIGHTEST**2, loosest)
        parts = gain * squared[column]
        # What even the tightest bound can't fix, such as noise on a true gradient of zero, mustn't drag the rest down.
        parts = np.where(squared[column] > TIGHTEST**2, parts, np.minimum(parts, _HOPELESS_PART * target))
        load = np.bincount(row, parts, len(weights))
        room = np.full(len(weights), target - min(load[0], _UPSTREAM_PART * target))
        room[0] = _UPSTREAM_PART * target
        price = np.clip(price * np.clip(load / room, 0.1, 10), 1e-30, 1e30)
    excess = np.ones(len(sides))
    np.maximum.at(excess, column, (load / room)[row])
    chosen = dict(zip(sides, np.sqrt(np.maximum(squared / excess, TIGHTEST**2)).tolist(), strict=True))
    return {
        edge: replace(bounds[edge], value=value, below=chosen.get((edge, True), 0.0))
        for (edge, below), value in chosen.items()
        if not below
    }

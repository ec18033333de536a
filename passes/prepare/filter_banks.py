"""Tells designed filters from learnt ones. Training leaves filters in no order, and none of them exactly symmetric."""

import numpy as np
import onnx_ir as ir

from comet_graph.ir.queries import LAYOUT, array_of, is_uniform, made_by, operand
from comet_graph.passes.prepare.weight_uses import LINEAR, Kind, Use

_LEAST_TAPS = 16
_LEAST_STEPS = 12  # from one filter to the next; so few fall into order by chance about once in a million
_STEPS_PER_TURN = 8  # cosines may come before sines, and a whole Fourier basis goes up and comes down
_SAMPLED = 64


def designed_filter(array: np.ndarray, uses: list[Use]) -> str | None:
    """What a stored tensor is, if every use shows it to be part of a fixed transform."""
    found = [_role_in(array, use) for use in uses]
    return found[0] if found and all(found) else None


def _role_in(array: np.ndarray, use: Use) -> str | None:
    node = use.node
    if node.op_type in LINEAR and use.kind is Kind.BIAS and not array.any():
        return "the bias of a fixed filter" if _is_filter(node) else None
    if node.op_type in LINEAR and use.kind is Kind.WEIGHT:
        return _filters(array, node)
    if node.op_type != "Mul":
        return None
    if _is_symmetric(taps := array.squeeze()):
        return "a window"
    is_sorted = taps.ndim == 1 and len(taps) >= _LEAST_TAPS and _are_in_order(taps.astype(np.float64))
    return "the gains of a fixed bank" if is_sorted and _follows_only_filters(operand(node, 1 - use.index)) else None


def _follows_only_filters(value: ir.Value) -> bool:
    pending, seen = [value.producer()], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += node.predecessors()
    layers = [node for node in seen if node.op_type in LINEAR]
    return bool(layers) and all(map(_is_filter, layers))


def _is_filter(layer: ir.Node) -> bool:
    return any(_filters(array, layer) for x in layer.inputs[:2] if (array := _stored(x)) is not None)


def _stored(value: ir.Value | None) -> np.ndarray | None:
    while node := made_by(value, *LAYOUT):
        value = operand(node, 0)
    return array_of(value)


def _filters(array: np.ndarray, node: ir.Node) -> str | None:
    array = array.squeeze()
    if array.ndim == 1 and node.op_type.startswith("Conv"):
        if array.size == 2 and 1 in np.abs(array) and -1 <= array[0] * array[1] < -0.9:
            return "a pre-emphasis filter"
        return "a resampling filter" if _is_symmetric(array) else None
    for bank in (array, array.T) if array.ndim == 2 else ():
        if bank.shape[1] < _LEAST_TAPS:
            continue
        filters = bank[:: -(-len(bank) // _SAMPLED)].astype(np.float32)
        sizes = np.abs(filters).max(1)
        if not np.isfinite(sizes).all():
            return None
        filters = filters[sizes > 1e-6 * sizes.max()]
        if _are_in_order(np.abs(np.fft.rfft(filters, 4 * bank.shape[1])).argmax(1)):
            return "a bank of filters in order of frequency, such as a Fourier or constant-Q basis"
        is_banded = len(bank) < bank.shape[1] and len(filters) < np.count_nonzero(filters) < filters.size / 2
        if is_banded and _are_in_order(np.abs(filters).argmax(1)):
            return "a bank of bands in order of frequency, such as a mel basis"
    return None


def _are_in_order(peaks: np.ndarray) -> bool:
    steps = np.sign(np.diff(peaks))
    steps = steps[steps != 0]
    return len(steps) >= _LEAST_STEPS and _STEPS_PER_TURN * int(np.count_nonzero(np.diff(steps))) <= len(steps)


def _is_symmetric(taps: np.ndarray) -> bool:
    """A periodic window is so without its first value."""
    if taps.ndim != 1 or len(taps) < _LEAST_TAPS or is_uniform(taps):
        return False
    taps = taps.astype(np.float64)
    return any(np.abs(each - each[::-1]).max() < 1e-5 * np.ptp(each) for each in (taps, taps[1:]))

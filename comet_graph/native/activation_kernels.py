"""Smooth activations in float32. Each is x times a gate that rises from 0 to 1."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from comet_graph.native.activations import Activation
from comet_graph.native.code import Array, Code
from comet_graph.native.kernels import Field, compiled, read_job, spans
from comet_graph.native.threads import run
from comet_graph.native.values import F32, I32, Value

_LANES = 32  # several registers at a time hide the latency of the polynomials
_LEAST_EXPONENT = -80.0  # below this the result counts as 0, which keeps slow subnormal numbers out
_LN2_HIGH = 0.693359375  # few enough bits that its multiples are exact
_ROUNDER = 1.5 * 2**23  # adding it leaves a whole number in the low bits
_EXP_SERIES = [1 / math.factorial(power) for power in range(7)]
# Abramowitz and Stegun's formula 7.1.26 for erfc, whose error is below 1.5e-7.
_ERFC_SCALE, _ERFC_SERIES = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_TANH_SCALE, _TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


class ActivationJob(NamedTuple):
    length: Field
    source: Field
    grad: Field
    output: Field


def launch(x: Tensor, grad: int, kind: Activation) -> Tensor:
    """The activation or, given the address of its output's gradient, its input's."""
    out, count = torch.empty_like(x), x.numel()
    run(compiled(activation, kind, grad != 0), (count, x.data_ptr(), grad, out.data_ptr()), count)
    return out


def activation(code: Code, fields: Array, kind: Activation, is_backward: bool) -> None:
    job = read_job(fields, ActivationJob)
    source, grad, output = (code.array(address, F32) for address in job[1:])
    with spans(code, fields, job.length) as (first, last), code.loop(first, last, _LANES) as element:
        lanes = (last - element).min(_LANES)
        loaded = [array.load_some(element, lanes, _LANES) for array in (source, grad)[: 1 + is_backward]]
        output.store_some(element, activated(kind, *loaded), lanes)


def activated(kind: str, x: Value, grad: Value | None = None) -> Value:
    """The activation or, given its output's gradient, its input's."""
    gate, slope = _normal_gate(x) if kind == "gelu" else _logistic_gate(x, kind)
    return x * gate if grad is None else grad * x.times_plus(slope, gate)


def _normal_gate(x: Value) -> tuple[Value, Value]:
    """The gate and its derivative."""
    bell, t = _exp(x * x * -0.5), x.like(1) / abs(x).times_plus(_ERFC_SCALE / math.sqrt(2), 1)
    tail = _polynomial(t, [term / 2 for term in _ERFC_SERIES]) * t * bell
    return (x < 0).select(tail, x.like(1) - tail), bell * (1 / math.sqrt(2 * math.pi))


def _logistic_gate(x: Value, kind: str) -> tuple[Value, Value]:
    argument = x if kind == "silu" else x * (x * x).times_plus(_TANH_SCALE * _TANH_CUBIC, _TANH_SCALE)
    odds = _exp(-abs(argument))
    larger = x.like(1) / (odds + 1)
    smaller = odds * larger
    slope = smaller * larger
    if kind != "silu":
        slope *= (x * x).times_plus(3 * _TANH_SCALE * _TANH_CUBIC, _TANH_SCALE)
    return (x < 0).select(smaller, larger), slope


def _exp(x: Value) -> Value:
    """For x <= 0."""
    bounded = x.max(_LEAST_EXPONENT)
    shifted = bounded.times_plus(1 / math.log(2), _ROUNDER)
    power = shifted - _ROUNDER
    rest = power.times_plus(_LN2_HIGH - math.log(2), power.times_plus(-_LN2_HIGH, bounded))
    scaled = (_polynomial(rest, _EXP_SERIES).view(I32) + (shifted.view(I32) << 23)).view(F32)
    return (x < _LEAST_EXPONENT).select(0, scaled)


def _polynomial(x: Value, terms: Sequence[float]) -> Value:
    total = x.like(terms[-1])
    for term in reversed(terms[:-1]):
        total = total.times_plus(x, term)
    return total

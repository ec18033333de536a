"""Read element-wise arithmetic as a polynomial, so that a pattern matches however an exporter ordered it."""

import collections
import math

import onnx_ir as ir

from comet_graph.ir.facts import Facts
from comet_graph.ir.queries import fusable, is_a, operands

Monomial = tuple[ir.Value, ...]
Polynomial = dict[Monomial, float]

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Pow")
_DEPTH = 6
_MOST_TERMS = 4


def close(a: float, b: float, value: ir.Value) -> bool:
    """Whether a constant is `b` as far as the value's type, or a hand-typed constant, can tell."""
    is_half = value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return math.isclose(a, b, rel_tol=8e-3 if is_half else 2e-5)


def equals(polynomial: Polynomial, *terms: tuple[Monomial, float]) -> bool:
    wanted = {_ordered(monomial): coefficient for monomial, coefficient in terms}
    if polynomial.keys() != wanted.keys():
        return False
    value = variables(polynomial)[0]
    return all(close(polynomial[monomial], wanted[monomial], value) for monomial in wanted)


def variables(polynomial: Polynomial) -> list[ir.Value]:
    return list(dict.fromkeys(value for monomial in polynomial for value in monomial))


def expand(facts: Facts, value: ir.Value, depth: int = _DEPTH) -> Polynomial:
    """A value in terms of those that a fusion may not swallow, or that aren't simple arithmetic."""
    number = facts.scalar(value)
    if number is not None:
        return {(): number}
    node = fusable(value, *ARITHMETIC) if depth else None
    return {(value,): 1.0} if node is None else expand_node(facts, node, depth)


def expand_node(facts: Facts, node: ir.Node, depth: int = _DEPTH) -> Polynomial:
    """The same for a node's output, whoever reads it."""
    result = _combine(facts, node, depth - 1) if is_a(node, *ARITHMETIC) else None
    return {(node.outputs[0],): 1.0} if result is None or len(result) > _MOST_TERMS else result


def unscaled(facts: Facts, value: ir.Value) -> tuple[ir.Value, float]:
    """Peel off multiplications and divisions by constant scalars that nothing else reads."""
    scale = 1.0
    while node := fusable(value, "Mul", "Div"):
        a, b = operands(node)
        if node.op_type == "Mul" and facts.scalar(b) is None:
            a, b = b, a
        factor = facts.scalar(b)
        if not factor:
            break
        value, scale = a, scale * factor if node.op_type == "Mul" else scale / factor
    return value, scale


def _combine(facts: Facts, node: ir.Node, depth: int) -> Polynomial | None:
    a, b = operands(node)[0], operands(node)[-1]
    if node.op_type == "Neg":
        return _product(expand(facts, a, depth), {(): -1.0})
    if node.op_type == "Div":
        divisor = facts.scalar(b)
        return _product(expand(facts, a, depth), {(): 1 / divisor}) if divisor else None
    if node.op_type == "Pow":
        exponent = facts.scalar(b)
        return {(a,) * int(exponent): 1.0} if exponent is not None and exponent in (2, 3) else None
    if node.op_type == "Mul":
        return {(a, a): 1.0} if a is b else _product(expand(facts, a, depth), expand(facts, b, depth))
    total = collections.defaultdict(float, expand(facts, a, depth))
    for monomial, coefficient in expand(facts, b, depth).items():
        total[monomial] += coefficient if node.op_type == "Add" else -coefficient
    return dict(total)


def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    total: Polynomial = collections.defaultdict(float)
    for first, a in left.items():
        for second, b in right.items():
            total[_ordered(first + second)] += a * b
    return dict(total)


def _ordered(monomial: Monomial) -> Monomial:
    return tuple(sorted(monomial, key=id))

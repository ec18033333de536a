"""Scalars and vectors of portable LLVM IR, with Python's operators. Using one appends an instruction."""

from collections.abc import Sequence
from typing import TypeAlias

from llvmlite import ir
from numba.core import cgutils

BIT, I8, I16, I32, I64 = (ir.IntType(width) for width in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
LANES = 8  # fills an AVX2 register; LLVM splits or keeps it elsewhere

Operand: TypeAlias = "Value | int | float"


def bits_in(element: ir.Type) -> int:
    return element.width if isinstance(element, ir.IntType) else {F16: 16, F32: 32, F64: 64}[element]


def type_suffix(kind: ir.Type) -> str:
    """How a type is spelled in the name of an LLVM intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{type_suffix(kind.element)}"
    return f"{'i' if isinstance(kind, ir.IntType) else 'f'}{bits_in(kind)}"


def call_intrinsic(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


class Value:
    """The right operand is converted to the left one's type; a scalar beside a vector goes to every lane.

    Comparisons are signed, or false for NaN. `>>`, `//` and `%` are unsigned. Floating-point operations
    carry no fast-math flags, so each rounds exactly as the reference's does.
    """

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder, self.raw = builder, raw
        self.lanes = raw.type.count if isinstance(raw.type, ir.VectorType) else 0
        self.element = raw.type.element if self.lanes else raw.type
        self.is_float = not isinstance(self.element, ir.IntType)

    def like(self, other: Operand) -> "Value":
        """`other` with this value's element type and lanes."""
        if not isinstance(other, Value):
            number = ir.Constant(self.element, float(other) if self.is_float else other)
            return self._new(ir.Constant(self.raw.type, [number] * self.lanes) if self.lanes else number)
        other = other.to(self.element)
        return other.splat(self.lanes) if self.lanes and not other.lanes else other

    def splat(self, lanes: int = LANES) -> "Value":
        single = self.builder.insert_element(ir.Constant(ir.VectorType(self.element, 1), None), self.raw, I32(0))
        return self._new(single).shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], second: "Value | None" = None) -> "Value":
        """Lanes by number, those of `second` counting after this value's."""
        mask = ir.Constant(ir.VectorType(I32, len(picks)), list(picks))
        return self._new(self.builder.shuffle_vector(self.raw, (self if second is None else second).raw, mask))

    def to(self, element: ir.Type, signed: bool = False) -> "Value":
        """A numeric conversion. Integers widen with zeros unless `signed`; floats truncate towards zero."""
        if element == self.element:
            return self
        build, wider = self.builder, bits_in(element) > bits_in(self.element)
        if isinstance(element, ir.IntType):
            widen = build.sext if signed else build.zext
            convert = build.fptosi if self.is_float else widen if wider else build.trunc
        else:
            convert = (build.fpext if wider else build.fptrunc) if self.is_float else build.sitofp
        return self._new(convert(self.raw, ir.VectorType(element, self.lanes) if self.lanes else element))

    def view(self, element: ir.Type) -> "Value":
        """The same bits as another element type."""
        lanes = self.lanes * bits_in(self.element) // bits_in(element)
        return self._new(self.builder.bitcast(self.raw, ir.VectorType(element, lanes) if lanes else element))

    def ballot(self) -> "Value":
        """A vector of conditions as the bits of one integer."""
        return self._new(self.builder.bitcast(self.raw, ir.IntType(self.lanes))).to(I64)

    def gathered_bytes(self, bits: "Value") -> "Value":
        """Of 64 bytes, those whose bit is set, moved to the front. Needs the feature "avx512vbmi2"."""
        operands = self.raw, self.like(0).raw, bits.spread(64).raw
        return self._new(call_intrinsic(self.builder, "x86.avx512.mask.compress.v64i8", self.raw.type, *operands))

    def spread(self, lanes: int) -> "Value":
        """The low bits of an integer as a vector of conditions."""
        return self._new(self.builder.bitcast(self.to(ir.IntType(lanes)).raw, ir.VectorType(BIT, lanes)))

    def select(self, yes: Operand, no: Operand) -> "Value":
        """Per lane, `yes` where this condition holds. Two plain numbers give 64-bit integers."""
        model = next((v for v in (yes, no) if isinstance(v, Value)), self._new(I64(0)))
        model = model.splat(self.lanes) if self.lanes and not model.lanes else model
        return self._new(self.builder.select(self.raw, model.like(yes).raw, model.like(no).raw))

    def reduce(self, operation: str) -> "Value":
        """One of LLVM's vector reductions, such as "add", "smin" or "fmax"."""
        start = [ir.Constant(self.element, 0.0)] if operation == "fadd" else []
        name = f"vector.reduce.{operation}.{type_suffix(self.raw.type)}"
        return self._new(call_intrinsic(self.builder, name, self.element, *start, self.raw))

    def min(self, other: Operand) -> "Value":
        return (self < other).select(self, other)

    def max(self, other: Operand) -> "Value":
        return (self > other).select(self, other)

    def times_plus(self, factor: Operand, term: Operand) -> "Value":
        """Rounds once or twice, as the processor prefers, so the codec itself must not use it."""
        return self._intrinsic("fmuladd", self.like(factor).raw, self.like(term).raw)

    def floor(self) -> "Value":
        return self._intrinsic("floor")

    def sqrt(self) -> "Value":
        return self._intrinsic("sqrt")

    def popcount(self) -> "Value":
        return self._intrinsic("ctpop")

    def lowest_bit(self) -> "Value":
        return self._intrinsic("cttz", BIT(0))

    def bit_length(self) -> "Value":
        return self.like(bits_in(self.element)) - self._intrinsic("ctlz", BIT(0))

    def signed_shift(self, other: Operand) -> "Value":
        return self._binary(other, "ashr")

    def unsigned_below(self, other: Operand) -> "Value":
        return self._new(self.builder.icmp_unsigned("<", self.raw, self.like(other).raw))

    def __abs__(self) -> "Value":
        return self._intrinsic("fabs") if self.is_float else self.max(-self)

    def __neg__(self) -> "Value":
        return self._new(self.builder.fneg(self.raw)) if self.is_float else self.like(0) - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __add__(self, other: Operand) -> "Value":
        return self._binary(other, "fadd" if self.is_float else "add")

    def __sub__(self, other: Operand) -> "Value":
        return self._binary(other, "fsub" if self.is_float else "sub")

    def __mul__(self, other: Operand) -> "Value":
        return self._binary(other, "fmul" if self.is_float else "mul")

    def __truediv__(self, other: Operand) -> "Value":
        return self._binary(other, "fdiv")

    def __floordiv__(self, other: Operand) -> "Value":
        return self._binary(other, "udiv")

    def __mod__(self, other: Operand) -> "Value":
        return self._binary(other, "urem")

    def __and__(self, other: Operand) -> "Value":
        return self._binary(other, "and_")

    def __or__(self, other: Operand) -> "Value":
        return self._binary(other, "or_")

    def __xor__(self, other: Operand) -> "Value":
        return self._binary(other, "xor")

    def __lshift__(self, other: Operand) -> "Value":
        return self._binary(other, "shl")

    def __rshift__(self, other: Operand) -> "Value":
        return self._binary(other, "lshr")

    def __lt__(self, other: Operand) -> "Value":
        return self._compare("<", other)

    def __le__(self, other: Operand) -> "Value":
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> "Value":
        return self._compare(">=", other)

    def __eq__(self, other: Operand) -> "Value":  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: Operand) -> "Value":  # type: ignore[override]
        return ~(self == other)

    def __bool__(self) -> bool:
        raise TypeError("This value exists only when the kernel runs. Use Code.when() or Value.select().")

    def _new(self, raw: ir.Value) -> "Value":
        return Value(self.builder, raw)

    def _raw_pair(self, other: Operand) -> tuple[ir.Value, ir.Value]:
        left = self.splat(other.lanes) if isinstance(other, Value) and other.lanes > self.lanes else self
        return left.raw, left.like(other).raw

    def _binary(self, other: Operand, instruction: str) -> "Value":
        return self._new(getattr(self.builder, instruction)(*self._raw_pair(other)))

    def _compare(self, operator: str, other: Operand) -> "Value":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self._new(compare(operator, *self._raw_pair(other)))

    def _intrinsic(self, name: str, *flags: ir.Value) -> "Value":
        kind = self.raw.type
        return self._new(call_intrinsic(self.builder, f"{name}.{type_suffix(kind)}", kind, self.raw, *flags))

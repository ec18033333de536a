"""Control flow and memory for kernels.

A kernel is a Python function that runs once, to write LLVM IR. So a Python `if` or `for` decides or unrolls
at compile time, and `with code.when(...)` or `with code.loop(...)` happens when the kernel runs.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir
from numba.core import cgutils

from comet_graph.native.values import BIT, I8, I32, I64, LANES, Operand, Value, bits_in, call_intrinsic, type_suffix


class Code:
    """The body of one function."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def value(self, number: Operand, element: ir.Type = I64) -> Value:
        return Value(self.builder, ir.Constant(element, None)).like(number)

    def zeros(self, element: ir.Type, lanes: int = LANES) -> Value:
        return self.value(0, element).splat(lanes)

    def lane_numbers(self, lanes: int = LANES) -> Value:
        return Value(self.builder, ir.Constant(ir.VectorType(I32, lanes), list(range(lanes))))

    def variable(self, first: Operand) -> "Variable":
        return Variable(first if isinstance(first, Value) else self.value(first))

    def array(self, address: Value, element: ir.Type) -> "Array":
        return Array(self, self.builder.inttoptr(address.raw, element.as_pointer()), element)

    def stack(self, element: ir.Type, count: int) -> "Array":
        """Uninitialised memory that lasts as long as the call."""
        with self.builder.goto_entry_block():
            pointer = self.builder.alloca(element, count)
        pointer.align = 64
        return Array(self, pointer, element)

    def spill(self, vector: Value) -> "Array":
        """A vector in memory, where its lanes can be indexed."""
        lanes = self.stack(vector.element, vector.lanes)
        lanes.store(0, vector)
        return lanes

    def table(self, name: str, element: ir.Type, numbers: Sequence[int]) -> "Array":
        constant = ir.Constant(ir.ArrayType(element, len(numbers)), list(numbers))
        return Array(self, cgutils.global_constant(self.builder.module, name, constant), element).view(element)

    def when(self, condition: Value, likely: bool | None = None) -> contextlib.AbstractContextManager[None]:
        return self.builder.if_then(condition.raw, likely)

    def branches(self, condition: Value) -> contextlib.AbstractContextManager[tuple]:
        """Gives two context managers: one for where `condition` holds, and one for where it doesn't."""
        return self.builder.if_else(condition.raw)

    def choose(self, condition: Value, yes: Callable[[], Value], no: Callable[[], Value]) -> Value:
        """Like `select`, but only one side runs."""
        ends = []
        with self.branches(condition) as sides:
            for side, compute in zip(sides, (yes, no), strict=True):
                with side:
                    ends.append((compute().raw, self.builder.block))
        merged = self.builder.phi(ends[0][0].type)
        for raw, block in ends:
            merged.add_incoming(raw, block)
        return Value(self.builder, merged)

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, end = (self.builder.append_basic_block(name) for name in ("test", "body", "end"))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test).set_metadata("llvm.loop", self._leave_loop_alone(test))
        self.builder.position_at_end(end)

    @contextlib.contextmanager
    def loop(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
        index = self.variable(self.value(start))
        with self.repeat_while(lambda: index.value < stop):
            yield index.value
            index.value += step

    @contextlib.contextmanager
    def set_bits(self, bits: Value) -> Iterator[Value]:
        """Loops over the positions of the bits that are set, lowest first."""
        left = self.variable(bits)
        with self.repeat_while(lambda: left.value != 0):
            yield left.value.lowest_bit()
            left.value &= left.value - 1

    def call(self, address: Value, job: Sequence[Operand]) -> None:
        """Run another kernel."""
        fields = self.stack(I64, len(job))
        for index, field in enumerate(job):
            fields[index] = field
        signature = ir.FunctionType(ir.VoidType(), [I64])
        self.builder.call(self.builder.inttoptr(address.raw, signature.as_pointer()), [fields.address.raw])

    def ask(self, address: Value) -> Value:
        """The result of the C function `int f(void)`."""
        function = self.builder.inttoptr(address.raw, ir.FunctionType(I32, []).as_pointer())
        return Value(self.builder, self.builder.call(function, [])).to(I64)

    def _leave_loop_alone(self, block: ir.Block) -> ir.MDValue:
        """The loops are already vectors. Unrolling them, or peeling, would only slow the compiler."""
        module = self.builder.module
        hint = module.add_metadata(["llvm.loop.disable_nonforced"])
        loop = module.add_metadata([block.name, hint])
        loop.operands = (loop, hint)  # LLVM tells loops apart by a reference to the node itself
        return loop


class Variable:
    """A value that changes across branches or iterations."""

    def __init__(self, first: Value) -> None:
        self._first = first
        with first.builder.goto_entry_block():
            self._slot = first.builder.alloca(first.raw.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._first.builder, self._first.builder.load(self._slot))

    @value.setter
    def value(self, new: Operand) -> None:
        self._first.builder.store(self._first.like(new).raw, self._slot)


class Array:
    """Memory with no alignment assumed. Single integers are read as unsigned, into 64 bits."""

    def __init__(self, code: Code, pointer: ir.Value, element: ir.Type) -> None:
        self._code, self._builder, self._pointer, self.element = code, code.builder, pointer, element

    @property
    def address(self) -> Value:
        return Value(self._builder, self._builder.ptrtoint(self._pointer, I64))

    def at(self, index: Operand) -> "Array":
        return Array(self._code, self._builder.gep(self._pointer, [self._code.value(index).raw]), self.element)

    def view(self, element: ir.Type) -> "Array":
        return Array(self._code, self._builder.bitcast(self._pointer, element.as_pointer()), element)

    def __getitem__(self, index: Operand) -> Value:
        item = Value(self._builder, self._builder.load(self.at(index)._pointer, align=1))
        return item if item.is_float else item.to(I64)

    def __setitem__(self, index: Operand, item: Operand) -> None:
        self._builder.store(self._code.value(item, self.element).raw, self.at(index)._pointer, align=1)

    def load(self, index: Operand, lanes: int = LANES) -> Value:
        return Value(self._builder, self._builder.load(self._vector_pointer(index, lanes), align=1))

    def store(self, index: Operand, vector: Value) -> None:
        self._builder.store(vector.to(self.element).raw, self._vector_pointer(index, vector.lanes), align=1)

    def load_some(self, index: Operand, count: Value, lanes: int = LANES) -> Value:
        """A vector of the first `count` lanes, then zeros. Touches no memory beyond them."""

        def masked() -> Value:
            zeros, mask = self._code.zeros(self.element, lanes).raw, self._code.lane_numbers(lanes) < count
            name, pointer = f"masked.load.{type_suffix(zeros.type)}.p0", self._vector_pointer(index, lanes)
            loaded = call_intrinsic(self._builder, name, zeros.type, pointer, I32(1), mask.raw, zeros)
            return Value(self._builder, loaded)

        return self._code.choose(count == lanes, lambda: self.load(index, lanes), masked)

    def store_some(self, index: Operand, vector: Value, count: Value) -> None:
        """A masked store takes tens of cycles on AMD, so half or a quarter of a vector gets a plain one too."""
        with contextlib.ExitStack() as otherwise:
            for lanes in (vector.lanes // share for share in (1, 2, 4) if vector.lanes >= 4 * share):
                whole, partial = otherwise.enter_context(self._code.branches(count == lanes))
                with whole:
                    self.store(index, vector.shuffle(range(lanes)))
                otherwise.enter_context(partial)
            raw, mask = vector.to(self.element).raw, self._code.lane_numbers(vector.lanes) < count
            name, pointer = f"masked.store.{type_suffix(raw.type)}.p0", self._vector_pointer(index, vector.lanes)
            call_intrinsic(self._builder, name, ir.VoidType(), raw, pointer, I32(1), mask.raw)

    def fill(self, count: int, item: Operand) -> None:
        """`count` is a multiple of 32."""
        vector = self._code.value(item, self.element).splat(32)
        with self._code.loop(0, count, 32) as index:
            self.store(index, vector)

    def copy_from(self, source: "Array", count: Value) -> None:
        size = count * (bits_in(self.element) // 8)
        target, origin = self.view(I8)._pointer, source.view(I8)._pointer
        call_intrinsic(self._builder, "memcpy.p0.p0.i64", ir.VoidType(), target, origin, size.raw, BIT(0))

    def prefetch(self, index: Operand) -> None:
        """Never faults, whatever the address."""
        pointer = self.at(index).view(I8)._pointer
        call_intrinsic(self._builder, "prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    def load_atomically(self, index: Operand) -> Value:
        return Value(self._builder, self._builder.load_atomic(self.at(index)._pointer, "monotonic", 8))

    def add_atomically(self, index: Operand, amount: Operand) -> Value:
        """Returns the value before."""
        raw = self._code.value(amount, self.element).raw
        return Value(self._builder, self._builder.atomic_rmw("add", self.at(index)._pointer, raw, "monotonic"))

    def _vector_pointer(self, index: Operand, lanes: int) -> ir.Value:
        return self._builder.bitcast(self.at(index)._pointer, ir.VectorType(self.element, lanes).as_pointer())

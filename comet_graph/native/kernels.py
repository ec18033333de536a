"""Compiles kernels with Numba, and caches them on disk.

Every kernel is `void kernel(int64 *job)`. A job is a NamedTuple: of integers and addresses on the caller's side,
and of `Value`s inside the kernel.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numba
from llvmlite import ir
from numba.extending import intrinsic

from comet_graph.native.code import Array, Code
from comet_graph.native.values import I64, Value

Field: TypeAlias = Any  # of a job: an int or a Value
Job = TypeVar("Job", bound=tuple)

COUNTER_STRIDE = 8  # words, so that each has a cache line of its own
PART = 2**15  # elements that a thread takes at a time

_digests: dict[str, str] = {}
_writers: dict[str, Callable[[Code, Array], None]] = {}
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit Numba's locks while another thread holds them
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


class Team(NamedTuple):
    """The words just before a job."""

    threads: Field
    thread_number: Field  # the address of `int f(void)`, or 0
    counters: Field  # the address of one per thread's share, which counts the parts taken from it


class MachineCode:
    def __init__(self, function: Any) -> None:
        self.function = function
        self.address: int = function.address
        self.call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)  # releases the GIL


def note_sources(package: str, files: Iterable[Path]) -> None:
    """What a package's kernels are made from, besides this kit. A change to any of it voids their cache.

    Call it on import, so that it describes the code in memory even if the package is upgraded meanwhile.
    """
    sources = sorted({*Path(__file__).parent.glob("*.py"), *files})
    _digests[package] = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


note_sources("comet_graph.native", ())


@functools.cache
def compiled(write: Callable[..., None], *options: object) -> MachineCode:
    """The kernel that `write(code, job, *options)` spells out."""
    name = re.sub(
        r"\W", "_", "_".join([write.__name__, *map(str, options), _digests[write.__module__.rpartition(".")[0]]])
    )
    _writers[name] = lambda code, job: write(code, job, *options)

    def entry(job: int) -> None:
        _run_writer(name, job)  # type: ignore[call-arg]  # Numba supplies the first argument

    # Numba names cache files after the function, and notices edits to this file alone.
    entry.__qualname__ = name
    signature = numba.void(numba.int64)
    with _compiling:
        try:
            return MachineCode(numba.cfunc(signature, cache=True)(entry))
        except (RuntimeError, OSError):  # nowhere to write the cache
            return MachineCode(numba.cfunc(signature)(entry))


def read_job(job: Array, kind: type[Job]) -> Job:
    named_tuple: Any = kind
    return named_tuple(*(job[index] for index in range(len(named_tuple._fields))))


@contextlib.contextmanager
def shared_parts(code: Code, job: Array, parts: Value, may_go_on: Callable[[], Value] | None = None) -> Iterator[Value]:
    """Loops over the parts that this thread takes: those of its own share, then what the others have left.

    Shares are cut as torch cuts its own work, so a core mostly touches memory that is already in its cache.
    """
    team = read_job(job.at(-len(Team._fields)), Team)
    own = code.choose(team.thread_number != 0, lambda: code.ask(team.thread_number), lambda: code.value(0))
    part = code.variable(0)
    with code.loop(own, own + team.threads) as turn:
        share = turn % team.threads
        first, stop = parts * share // team.threads, parts * (share + 1) // team.threads
        taken = code.array(team.counters, I64).at(share * COUNTER_STRIDE)

        def take() -> Value:
            part.value = first + taken.add_atomically(0, 1)
            return part.value < stop

        def take_if_allowed() -> Value:
            allowed = first + taken.load_atomically(0) < stop
            allowed = allowed if may_go_on is None else allowed & may_go_on()
            return code.choose(allowed, take, lambda: allowed)

        with code.repeat_while(take_if_allowed):
            yield part.value


@contextlib.contextmanager
def spans(code: Code, fields: Array, count: Value) -> Iterator[tuple[Value, Value]]:
    """Loops over the ranges of `count` elements that this thread takes."""
    with shared_parts(code, fields, (count + PART - 1) // PART) as part:
        yield part * PART, (part * PART + PART).min(count)


@intrinsic(prefer_literal=True)
def _run_writer(typing_context: Any, name: Any, job: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        body = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [I64]), name.literal_value)
        body.linkage = "internal"
        body.attributes.add("noinline")  # or Numba's wrappers would each get a copy to optimise
        code = Code(ir.IRBuilder(body.append_basic_block("entry")))
        start = body.append_basic_block("start")
        code.builder.branch(start)
        code.builder.position_at_end(start)
        _writers[name.literal_value](code, code.array(Value(code.builder, body.args[0]), I64))
        code.builder.ret_void()
        builder.call(body, [arguments[1]])
        return context.get_dummy_value()

    return numba.void(name, job), generate

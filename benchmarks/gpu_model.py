"""Models a bfloat16 training step on an H100 from counts on the meta device. Needs CuPy, but no GPU.

    python benchmarks/gpu_model.py [JOB...] [--min] [--kernels]

Each job of gpu_jobs.py runs in plain PyTorch, with its exact remedy, and wrapped. The figures are modelled, and replace
no measurement:

    a launch takes the GPU     2 µs + max(bytes / 2.4 TB/s, operations / 450 TFLOP/s)
    it takes the host          8 µs, and each Python call inside comet-graph 1 µs more
    a step takes               the longer of the two sums

Weights and inputs are bfloat16, but for BatchNorm's. A code counts 3.3 bits a value, and attention is one fused call.
"""

import argparse
import contextlib
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from gpu_jobs import JOBS, Draw, Job, in_channels_last
from stand_in_gpu import Gpu, stand_in_gpu
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

import comet_graph

LAUNCH_SECONDS, BYTES_PER_SECOND, OPERATIONS_PER_SECOND = 2e-6, 2.4e12, 450e12
QUEUE_SECONDS, CALL_SECONDS = 8e-6, 1e-6
SIDES = ("plain", "remedy", "wrapped")

aten = torch.ops.aten


class Step(NamedTuple):
    launches: Counter[str]
    bytes: int
    waits: int
    calls: int
    arithmetic_seconds: float  # beyond the time that the bytes take
    peak: int
    at_peak: Counter[str]  # bytes, by the operator that made them

    @property
    def gpu_seconds(self) -> float:
        return self.launches.total() * LAUNCH_SECONDS + self.bytes / BYTES_PER_SECOND + self.arithmetic_seconds

    @property
    def host_seconds(self) -> float:
        return self.launches.total() * QUEUE_SECONDS + self.calls * CALL_SECONDS

    @property
    def seconds(self) -> float:
        return max(self.gpu_seconds, self.host_seconds)


class Meter(TorchDispatchMode):
    """Adds arithmetic, live memory and Python calls to what the stand-in counts."""

    def __init__(self, gpu: Gpu, answer: bool) -> None:
        """`answer` is what the host reads back from the device. Libraries ask whether nothing is masked."""
        super().__init__()
        self.gpu, self.answer = gpu, answer
        self.live: dict[int, tuple[str, int]] = {}
        self.level = 0
        self.begin_step()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def begin_step(self) -> None:
        self.gpu.end_step()
        self.start = self.peak = self.level
        self.at_peak, self.calls, self.arithmetic_seconds = dict(self.live), 0, 0.0

    def step(self) -> Step:
        makers: Counter[str] = Counter()
        for maker, size in self.at_peak.values():
            makers[maker] += size
        counts = (self.gpu.launches, self.gpu.bytes, self.gpu.waits, self.calls)
        return Step(*counts, self.arithmetic_seconds, self.peak - self.start, makers)

    def count_call(self, frame: FrameType, event: str, argument: Any) -> None:
        self.calls += event == "call" and frame.f_globals.get("__name__", "").startswith("comet_graph")

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, kwargs, operator = self.gpu.bytes, kwargs or {}, function.overloadpacket
        if operator in (aten._local_scalar_dense, aten.equal) and args[0].is_meta:
            self.gpu.synchronize()
            return self.answer
        result = function(*args, **kwargs)
        if operator in flop_registry:
            operations = flop_registry[operator](*args, **kwargs, out_val=result)
            names = [argument.name for argument in function._schema.arguments]
            if (dict(zip(names, args, strict=False)) | kwargs).get("is_causal"):
                operations /= 2
            moving = (self.gpu.bytes - before) / BYTES_PER_SECOND
            self.arithmetic_seconds += max(operations / OPERATIONS_PER_SECOND - moving, 0)
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        for x in tree_leaves(result):
            if isinstance(x, Tensor) and x.is_meta and id(x.untyped_storage()) not in given:
                self._allocate(x.untyped_storage(), f"{operator.__name__} {list(x.shape) if x.dim() > 1 else x.dtype}")
        return result

    def _allocate(self, storage: torch.UntypedStorage, maker: str) -> None:
        if id(storage) not in self.live:
            self.live[id(storage)] = maker, storage.nbytes()
            weakref.finalize(storage, self._free, id(storage))
            self.level += storage.nbytes()
            if self.level > self.peak:
                self.peak, self.at_peak = self.level, dict(self.live)

    def _free(self, key: int) -> None:
        self.level -= self.live.pop(key)[1]


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Any = None, ratio: float = 0.0, causal: bool = False, **rest: Any
) -> Tensor:
    """Flash attention, or with a mask the memory-efficient kernel, which doesn't share heads."""
    scale = rest.get("scale")
    if mask is None:
        return aten._scaled_dot_product_flash_attention(query, key, value, ratio, causal, scale=scale)[0]
    if rest.get("enable_gqa"):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    bias = mask.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])
    return aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, ratio, causal, scale=scale)[0]


@contextlib.contextmanager
def metered_gpu(answer: bool) -> Iterator[Meter]:
    """Attention is replaced in the dispatcher, so that a captured graph still shows the call that the model makes."""
    written = F.scaled_dot_product_attention
    with torch.library._scoped_library("aten", "IMPL") as library, stand_in_gpu() as gpu:
        library.impl("scaled_dot_product_attention", _attention, "AutogradMeta")
        with mock.patch.object(F, "scaled_dot_product_attention", written), Meter(gpu, answer) as meter:
            yield meter


def settled_step(job: Job, side: str, toy: bool = False, **options: Any) -> Step:
    def place(x: Tensor) -> Tensor:
        x = x.to("meta", torch.bfloat16 if x.is_floating_point() else x.dtype)
        return x if side == "wrapped" else in_channels_last(x)

    with torch.device("meta"):
        module = job.build(toy).train().bfloat16()
    for weight in module.parameters():
        weight.data = place(weight.data)
    for norm in (part for part in module.modules() if isinstance(part, torch.nn.BatchNorm2d)):
        norm.float()  # as under autocast, which the meta device lacks
    batch = tree_map_only(Tensor, place, job.batch(Draw(0, toy)))
    call = job.remedy(module) if side == "remedy" else module
    if side == "wrapped":
        call = comet_graph.wrap(module, **job.options, **options)
    with metered_gpu(isinstance(batch.inputs, dict) and "attention_mask" not in batch.inputs) as meter:
        for _ in range(2 if side == "wrapped" else 1):
            job.loss(call, batch).backward()
            meter.begin_step()
        sys.setprofile(meter.count_call)
        try:
            job.loss(call, batch).backward()
        finally:
            sys.setprofile(None)
        return meter.step()


def cells(plain: Step, remedy: Step, ours: Step) -> list[str]:
    return [
        *(f"{step.seconds * 1e3:.0f}, {step.peak / 2**20:,.0f}" for step in (plain, remedy)),
        f"{ours.gpu_seconds * 1e3:.0f}, {ours.host_seconds * 1e3:.0f}, {ours.peak / 2**20:,.0f}",
        f"{plain.launches.total():,} → {ours.launches.total():,}",
        f"{ours.bytes / plain.bytes:.2f}",
        f"{ours.calls / ours.launches.total():.0f}",
        f"{plain.waits} → {ours.waits}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"default: {' '.join(JOBS)}")
    parser.add_argument("--min", action="store_true", help='wrap with memory_budget="min"')
    parser.add_argument("--kernels", action="store_true", help="also list the launches, and what made the peak")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"there is no job {min(unknown)!r}. Choose from {', '.join(JOBS)}.")
    warnings.simplefilter("ignore")
    print("Modelled, in ms and MiB.\n")
    titles = ["Job", "Plain: step, peak", "Remedy: step, peak", "Wrapped: GPU, host, peak", "Launches"]
    print("|", " | ".join([*titles, "Bytes over plain's", "Calls a launch", "Waits"]), "|\n" + "|---" * 8 + "|")
    for name in args.jobs or JOBS:
        steps = [settled_step(JOBS[name], side, **({"memory_budget": "min"} if args.min else {})) for side in SIDES]
        print("|", " | ".join([f"`{name}`", *cells(*steps)]), "|", flush=True)
        for side, step in zip(SIDES, steps, strict=True) if args.kernels else ():
            print(f"{side}, launches: {dict(step.launches.most_common(16))}")
            print(f"{side}, MiB at the peak: { {maker: size >> 20 for maker, size in step.at_peak.most_common(8)} }")


if __name__ == "__main__":
    main()

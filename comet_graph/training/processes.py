"""The processes that torchrun started, or just this one."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import distributed

from comet_graph.errors import CometError

_T = TypeVar("_T")


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    count: int = 1
    hosts: "distributed.ProcessGroup | None" = None  # talks without the devices, where the default group can't

    @property
    def leads(self) -> bool:
        """Only the first process prints and writes."""
        return self.rank == 0

    def mean(self, numbers: torch.Tensor) -> list[float]:
        if self.count > 1:
            distributed.all_reduce(numbers)
        return (numbers / self.count).tolist()

    def any_of(self, flag: bool) -> bool:
        """Whether the flag is set in any process. This waits for the other hosts, and for no device."""
        if self.count == 1:
            return flag
        flags = torch.tensor(int(flag))
        distributed.all_reduce(flags, group=self.hosts)
        return bool(flags)

    def gather(self, value: _T) -> list[_T]:
        """Every process's value, in every process. It also makes them wait for each other."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, value)
        return values

    def share_statistics(self, net: torch.nn.Module) -> None:
        """Give everyone the first process's running statistics."""
        if self.count > 1:
            kept = net.state_dict()
            for name, buffer in net.named_buffers():
                if name in kept:
                    distributed.broadcast(buffer, 0)


@contextlib.contextmanager
def join(device_name: str | None) -> Iterator[Processes]:
    device = _device(device_name)
    with contextlib.ExitStack() as stack:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not distributed.is_initialized():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(distributed.destroy_process_group)
        if distributed.is_available() and distributed.is_initialized():
            hosts: Any = None if distributed.get_backend() == "gloo" else distributed.new_group(backend="gloo")
            yield Processes(device, distributed.get_rank(), distributed.get_world_size(), hosts)
        else:
            yield Processes(device)


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda":
            if device.index is None:
                device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
            torch.cuda.set_device(device)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, AttributeError, ImportError) as error:  # it depends on how torch was built
        reason = str(error).partition("\n")[0]
        raise CometError(f"The device {name or 'cuda'!r} can't be used ({reason}). Try --device cpu.") from error
    return device

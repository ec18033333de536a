"""What it takes to run a graph again, without a trace, and to know that it did the same."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import _cur_sdpa_kernel_backends, sdpa_kernel

from comet_graph.runtime.bounds.sampling import sample, sketch

# Of a result's norm. Some GPU kernels sum in any order.
_TOLERANCE, _NARROW_TOLERANCE = 1e-3, 3e-2


class Arguments:
    """A run's arguments, as they were before it."""

    def __init__(self, given: Sequence[Any], written: Collection[int], copied: Collection[int]) -> None:
        self.written = written
        self.values = list(given)
        self.inner: set[int] = set()  # those that earlier code computed
        self.marks: dict[int, tuple[int, Tensor | None]] = {}
        self.activation_bytes = 0
        for position, x in enumerate(given):
            if not isinstance(x, Tensor):
                continue
            if not (isinstance(x, nn.Parameter) or _is_whole_view(x)):
                self.values[position] = _leaf(x)  # its node could come to own this object
                if x.grad_fn is not None:
                    self.inner.add(position)
                    self.activation_bytes += x.numel() * x.element_size()
            if position in written or position in copied:
                self.values[position] = _leaf(x, copy=True)
            elif x.layout is torch.strided and not x.is_inference():
                # NumPy, and `data`, can change a tensor and leave its version alone.
                self.marks[position] = x._version, None if isinstance(x, nn.Parameter) else sample(x)

    def is_weight(self, position: int) -> bool:
        return isinstance(self.values[position], nn.Parameter)

    def changed(self) -> list[int]:
        return [position for position, mark in self.marks.items() if not _is_intact(self.values[position], *mark)]

    def has_zero_factor(self, names: Sequence[str]) -> bool:
        """As a new adapter has, or a block that starts switched off. The gradients before it are then rightly zero."""
        weights = [x for x, name in zip(self.values, names, strict=True) if "bias" not in name]
        return any(not x.any() for x in weights if isinstance(x, nn.Parameter) and x.is_floating_point())

    def leaves(self) -> dict[int, Tensor]:
        """Stand-ins for all that gets a gradient. A tied table's gets none, since that would take too much memory."""
        trained = {i: x for i, x in enumerate(self.values) if isinstance(x, Tensor) and x.requires_grad}
        return {i: nn.Parameter(x.detach(), False) if _is_whole_view(x) else _leaf(x) for i, x in trained.items()}

    def again(self, leaves: Mapping[int, Tensor] | None = None) -> list[Any]:
        values = [x if leaves is None else leaves.get(i, x) for i, x in enumerate(self.values)]
        with torch.enable_grad():
            for position in self.written:
                x = values[position]
                values[position] = x.clone() if position in self.inner else _leaf(x, copy=True)
        return values


def _is_whole_view(x: Tensor) -> bool:
    return isinstance(x._base, nn.Parameter) and x._base.shape == x.shape and x._base.stride() == x.stride()


def _leaf(x: Tensor, copy: bool = False) -> Tensor:
    data = x.detach().clone() if copy else x.detach()
    return nn.Parameter(data, x.requires_grad) if isinstance(x, nn.Parameter) else data.requires_grad_(x.requires_grad)


def _is_intact(x: Tensor, version: int, values: Tensor | None) -> bool:
    if x._version != version or (x.numel() and not x.untyped_storage().size()):  # sharding frees a weight's memory
        return False
    return values is None or torch.allclose(sample(x), values, 0, 0, equal_nan=True)


class Circumstances:
    """The modes and the random state that a run begins in."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.devices = _devices(arguments)
        self.states = _random_states(self.devices)
        kinds = {device.type for device in self.devices if torch.amp.is_autocast_available(device.type)}
        self.autocast = [(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds]
        self.attention = _cur_sdpa_kernel_backends(with_priority=True)

    def has_drawn(self, outcome: "Outcome") -> bool:
        return not all(map(torch.equal, self.states, outcome.states))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(_set_random_states, self.devices, _random_states(self.devices))
            _set_random_states(self.devices, self.states)
            while (hooks := torch._C._autograd._top_saved_tensors_default_hooks(True)) is not None:
                torch._C._autograd._pop_saved_tensors_default_hooks()  # the caller's checkpoint counts what is saved
                stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
            stack.enter_context(torch.enable_grad())
            stack.enter_context(sdpa_kernel(self.attention))
            for kind, dtype, enabled in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield


class Outcome:
    """What a run gave, and where it left the generators."""

    def __init__(self, results: Sequence[Any], arguments: Sequence[Any]) -> None:
        devices = _devices(arguments)
        self.states = _random_states(devices)
        tensors = [y for y in results if isinstance(y, Tensor) and y.requires_grad]
        self.sketches = [sketch(y).cpu().double() for y in tensors]
        self.is_finite = all(each.isfinite() for each in self.sketches if each.numel() == 1)  # as a loss has
        floats = [x for x in arguments if isinstance(x, Tensor) and x.is_floating_point()]
        is_cast = any(torch.amp.is_autocast_available(d.type) and torch.is_autocast_enabled(d.type) for d in devices)
        self.tolerance = _NARROW_TOLERANCE if is_cast or any(x.element_size() < 4 for x in floats) else _TOLERANCE

    def matches(self, other: "Outcome") -> bool:
        for own, theirs in zip(self.sketches, other.sketches, strict=False):
            own, theirs = own.nan_to_num(0.0, 0.0, 0.0), theirs.nan_to_num(0.0, 0.0, 0.0)
            if own.shape != theirs.shape or (own - theirs).norm() > self.tolerance * own.norm():
                return False
        return all(map(torch.equal, self.states, other.states))


def _devices(arguments: Sequence[Any]) -> list[torch.device]:
    return list(dict.fromkeys([torch.device("cpu"), *(x.device for x in arguments if isinstance(x, Tensor))]))


def _random_states(devices: Sequence[torch.device]) -> list[Tensor]:
    return [torch.get_rng_state(), *(torch.get_device_module(each).get_rng_state(each) for each in devices[1:])]


def _set_random_states(devices: Sequence[torch.device], states: Sequence[Tensor]) -> None:
    torch.set_rng_state(states[0])
    for device, state in zip(devices[1:], states[1:], strict=True):
        torch.get_device_module(device).set_rng_state(state, device)

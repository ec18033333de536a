"""Captures a whole call of a module on fake tensors, so that its size doesn't matter."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_map_only

from comet_graph.errors import CometError, root_cause
from comet_graph.ir.plan import Plan
from comet_graph.settings import Settings
from comet_graph.wrapping import capture
from comet_graph.wrapping.examples import leaving_no_trace
from comet_graph.wrapping.outputs import Keys
from comet_graph.wrapping.planner import Scopes, planning
from comet_graph.wrapping.stand_in import made_plain


class Captured(capture.Listener):
    """What plans each graph of one call, in order, and what the code between them saves."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.scopes = Scopes()
        self.graphs: list[Callable[[Settings], Plan]] = []
        self.saved_outside: dict[int, torch.UntypedStorage] = {}

    def run_graph(self, graph: capture.Graph, arguments: Sequence[Any]) -> Any:
        self.graphs.append(planning(graph, self.module, self.scopes.of(graph, self.module, arguments), arguments))
        with saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            return graph.module(*arguments)

    def save_outside(self, tensor: Tensor) -> Tensor:
        if tensor.layout is torch.strided and not isinstance(
            tensor if tensor._base is None else tensor._base, nn.Parameter
        ):
            self.saved_outside[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor.detach()


def capture_from_shapes(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Keys | None, precision: str
) -> Captured:
    """A training call. The tensors may be anywhere, the meta device included."""
    listener = Captured(module)
    with (
        on_shapes_alone(module),
        as_fakes(module, (args, kwargs)) as (args, kwargs),
        capture.capturing(listener),
        autocasting(precision),
        saved_tensors_hooks(listener.save_outside, lambda tensor: tensor),
    ):
        capture.new_entry()(module, type(module).__call__, outputs, args, kwargs)
    return listener


@contextlib.contextmanager
def on_shapes_alone(module: nn.Module) -> Iterator[None]:
    try:
        yield
    except CometError:
        raise
    except Exception as error:
        raise CometError(
            f"{type(module).__name__} can't be run on shapes alone ({root_cause(error)}). If its code depends on the "
            "contents of tensors, estimate the submodules around that part."
        ) from error


def autocasting(precision: str) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast("cpu", getattr(torch, precision)) if precision != "float32" else contextlib.nullcontext()


@contextlib.contextmanager
def as_fakes(module: nn.Module, inputs: Any) -> Iterator[Any]:
    """Inside, the module is plain and trains, and its tensors and the yielded inputs are fake ones on the CPU."""
    mode, made = FakeTensorMode(allow_non_fake_inputs=True), {}

    def fake(x: Tensor) -> Tensor:
        if id(x) not in made:
            twin = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cpu")
            is_weight = isinstance(x, nn.Parameter)
            made[id(x)] = x, nn.Parameter(twin, x.requires_grad) if is_weight else twin.requires_grad_(x.requires_grad)
        return made[id(x)][1]

    with leaving_no_trace(module), made_plain(module), mode, torch.enable_grad():
        for part in module.modules():
            tables: list[dict[str, Any]] = [part._parameters, part._buffers, vars(part)]
            for table in tables:
                table.update({name: fake(x) for name, x in table.items() if isinstance(x, Tensor)})
        if not module.training:
            module.train()
        yield tree_map_only(Tensor, fake, inputs)

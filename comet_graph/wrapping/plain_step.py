"""The memory of one step of a plain module, from running its own code on fake tensors."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from comet_graph.estimation.recurrent import LSTM_WORKSPACE, saved_features
from comet_graph.estimation.timeline import Allocation, Timeline
from comet_graph.estimation.unfolding import is_unfolded, unfolded_elements
from comet_graph.wrapping.shapes import as_fakes, autocasting, on_shapes_alone

_aten = torch.ops.aten
_SMALL_SECTION = 20480


@dataclass
class _Block:
    name: str
    kind: str
    bytes: int
    first: int
    last: int = -1  # while it is alive


class _Recorder(TorchDispatchMode):
    def __init__(self, on_cpu: bool) -> None:
        super().__init__()
        self.on_cpu = on_cpu
        self.steps: list[str] = []
        self.blocks: list[_Block] = []
        self.path = [""]
        self.turn: int | None = None  # the first step of backward
        self.owners: dict[int, str] = {}  # by autograd's sequence number, the submodule

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _aten._grouped_mm.default:  # on shapes alone it refuses types that it really takes
            result = func(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **(kwargs or {})).to(args[0].dtype)
        else:
            result = func(*args, **(kwargs or {}))
        if func.is_view or not (outputs := _tensors(result)):
            return result
        inputs = _tensors((args, kwargs))
        known = {x.untyped_storage()._cdata for x in inputs}
        made = {y.untyped_storage()._cdata: y.untyped_storage() for y in outputs}
        name, step = self._name(func), len(self.steps)
        self.steps.append(f"{'forward' if self.turn is None else 'backward'} {name}")
        for key in made.keys() - known:
            self.blocks.append(
                _Block(name, "activation" if self.turn is None else "gradient", made[key].nbytes(), step)
            )
            weakref.finalize(made[key], self._free, self.blocks[-1])
        if self.on_cpu and func in (_aten.convolution.default, _aten.convolution_backward.default):
            self.blocks.append(
                _Block(name, "workspace", _convolution_workspace(inputs, outputs, self.turn), step, step)
            )
        elif func is _aten.mkldnn_rnn_layer.default:  # a fake one leaves out its gates and states
            hidden = outputs[0].shape[-1]
            features = saved_features("lstm", inputs[0].shape[-1], hidden, is_fused=True) - hidden
            self.blocks.append(_Block(name, "activation", outputs[0].nbytes // hidden * features, step))
            weakref.finalize(outputs[-1].untyped_storage(), self._free, self.blocks[-1])
        elif func is _aten.mkldnn_rnn_layer_backward.default:
            self.blocks.append(_Block(name, "workspace", round(LSTM_WORKSPACE * args[7].nbytes), step, step))
        return result

    def _name(self, func: Any) -> str:
        if self.turn is None:
            self.owners[torch.autograd._get_sequence_nr() - 1] = path = self.path[-1]
        else:
            node = torch._C._current_autograd_node()
            path = "" if node is None else self.owners.get(node._sequence_nr(), "")
        return f"{path}/{func.overloadpacket.__name__}".lstrip("/")

    def _free(self, block: _Block) -> None:
        block.last = len(self.steps) - 1

    def follow(self, module: nn.Module) -> Iterator[Any]:
        def leave(*_: Any) -> None:
            self.path.pop()

        for name, part in module.named_modules():
            yield part.register_forward_pre_hook(lambda *_, name=name: self.path.append(name))
            yield part.register_forward_hook(leave)


def _convolution_workspace(inputs: list[Tensor], outputs: list[Tensor], turn: int | None) -> int:
    """A CPU works on reordered copies. A lone volume with a small cross-section is unfolded instead."""
    y, x, weight = (outputs[0], *inputs[:2]) if turn is None else inputs[:3]
    is_lone = (
        x.dim() == 5 and len(x) == 1 and math.prod(x.shape[:4]) <= _SMALL_SECTION and weight.shape[1] == x.shape[1]
    )
    if is_lone or is_unfolded(y.dtype):
        return unfolded_elements(y.shape, weight.shape) * y.element_size()
    sizes = [x.nbytes, y.nbytes, weight.nbytes]
    return sum(sorted(sizes)[1:] if turn is None else [*sizes, weight.nbytes])


class _AsReallyRun(TorchFunctionMode):
    """Fake CPU tensors take other paths than real ones, and than a GPU's."""

    def __init__(self, on_cpu: bool, has_masks: bool) -> None:
        super().__init__()
        self.on_cpu, self.has_masks = on_cpu, has_masks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is F.scaled_dot_product_attention:
            kwargs |= dict(zip(("attn_mask", "dropout_p", "is_causal"), args[3:], strict=False))
            args = args[:3]
            if not self.has_masks:  # libraries spell out a causal mask when they can't look at the data
                kwargs["attn_mask"] = None
            if not self.on_cpu:  # a GPU's fused kernels keep no scores for dropout
                kwargs["dropout_p"] = 0.0
        elif func is F.dropout and not self.on_cpu and kwargs["training"] and 0 < kwargs["p"] < 1:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)


def plain_timeline(
    module: nn.Module, call: Any, batch: int, device: str, precision: str, has_masks: bool, other_batches: bool
) -> Timeline:
    """`call` is the arguments and keywords. With `other_batches`, a second run tells how sizes follow the batch."""
    record = functools.partial(_record, module, on_cpu=device == "cpu", precision=precision, has_masks=has_masks)
    with on_shapes_alone(module):
        found = record(call)
    slopes = [block.bytes / batch for block in found.blocks]
    if other_batches and (doubled := _doubled(record, call, batch)) and doubled.steps == found.steps:
        slopes = [(b.bytes - a.bytes) / batch for a, b in zip(found.blocks, doubled.blocks, strict=False)]
    turn, count = found.turn or 0, len(found.steps)
    half = max(turn, count - turn)

    def place(step: int) -> int:
        """Stretches the shorter of forward and backward, as a timeline has as many steps for each."""
        return step * half // turn if step < turn else half + (step - turn) * half // max(count - turn, 1)

    def sizer(size: int, slope: float) -> Callable[[int], float]:
        return lambda other: size + slope * (other - batch)

    steps = [name for step, name in enumerate(found.steps) for _ in range(place(step + 1) - place(step))]
    allocations = [
        Allocation(block.name, block.kind, sizer(block.bytes, slope), place(block.first), place(block.last + 1) - 1)
        for block, slope in zip(found.blocks, slopes, strict=False)
    ]
    return Timeline(steps, allocations)


def _doubled(record: Callable[[Any], _Recorder], call: Any, batch: int) -> _Recorder | None:
    def double(x: Tensor) -> Tensor:
        if not x.dim() or len(x) != batch:
            return x
        return torch.empty((2 * batch, *x.shape[1:]), dtype=x.dtype, device="meta", requires_grad=x.requires_grad)

    try:
        return record(tree_map_only(Tensor, double, call))
    except Exception:  # its batch isn't simply the first dimension
        return None


def _record(module: nn.Module, call: Any, on_cpu: bool, precision: str, has_masks: bool) -> _Recorder:
    recorder = _Recorder(on_cpu)
    with as_fakes(module, call) as (args, kwargs):
        for weight in module.parameters():
            weight.grad = torch.empty_like(weight) if weight.requires_grad else None
        hooks = list(recorder.follow(module))
        try:
            with recorder, _AsReallyRun(on_cpu, has_masks):
                with autocasting(precision):
                    ends = [y for y in _tensors(module(*args, **kwargs)) if y.requires_grad]
                ends = [y for y in ends if not y.dim()] or ends  # a loss, if it returns one
                recorder.turn = len(recorder.steps)
                loss = sum(y.mean() for y in ends)
                del ends
                if isinstance(loss, Tensor):  # `backward()` would leave the mode, which a checkpoint's replay needs
                    options = {"allow_unreachable": True, "accumulate_grad": True}
                    _engine_run_backward((loss,), (torch.ones_like(loss),), False, False, (), **options)
        finally:
            for hook in hooks:
                hook.remove()
    for block in recorder.blocks:
        block.last = len(recorder.steps) - 1 if block.last < 0 else block.last
    return recorder


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.layout is torch.strided]

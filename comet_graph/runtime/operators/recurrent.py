"""RNN, GRU and LSTM. The forms that PyTorch exports run on its fused kernels, and the others step by step."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.errors import CometError
from comet_graph.runtime.operators.common import Outputs, first, matching
from comet_graph.runtime.operators.layout import ReverseSequence
from comet_graph.runtime.operators.registry import Keeps, operator

Direction = Literal["forward", "reverse", "bidirectional"]
Activation = Callable[[Tensor], Tensor]
State = list[Tensor]  # the hidden state, then an LSTM's cell state

# name: the function, and the defaults of as many of alpha and beta as it takes
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (torch.relu, ()),
    "tanh": (torch.tanh, ()),
    "sigmoid": (torch.sigmoid, ()),
    "softsign": (F.softsign, ()),
    "softplus": (F.softplus, ()),
    "leakyrelu": (F.leaky_relu, (0.01,)),
    "elu": (F.elu, (1.0,)),
    "thresholdedrelu": (lambda x, alpha: F.threshold(x, alpha, 0.0), (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * torch.tanh(beta * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: F.hardtanh(alpha * x + beta, 0.0, 1.0), (0.2, 0.5)),
}


@dataclasses.dataclass
class _Cell:
    """One direction's recurrent weights and activations."""

    weight: Tensor
    bias: Tensor
    activations: list[Activation]
    clip: float | None
    peepholes: Tensor | None

    def gate(self, position: int, x: Tensor) -> Tensor:
        return self.activations[position](x if self.clip is None else x.clamp(-self.clip, self.clip))


@dataclasses.dataclass
class _Layer:
    gates: int
    step: Callable[[_Cell, Tensor, State], State]
    activations: list[Activation]  # of all directions
    clip: float | None
    direction: str
    layout: int
    fused: tuple[Callable, list[int]] | None  # torch's kernel, and ONNX's gates in the order that it wants
    peepholes: Tensor | None = None

    def run(
        self, x: Tensor, w: Tensor, r: Tensor, b: Tensor | None, lengths: Tensor | None, initial: list[Tensor | None]
    ) -> list[Tensor]:
        self._check(x, w, r, b, lengths, initial)
        if self.layout:
            x, initial = x.transpose(0, 1), [None if s is None else s.transpose(0, 1) for s in initial]
        x, b = matching(x, w), w.new_zeros(len(w), 2 * w.shape[1]) if b is None else b
        each = len(self.activations) // len(w)
        results = []
        for side in range(len(w)):
            state = [x.new_zeros(x.shape[1], r.shape[2]) if s is None else s[side].to(x.dtype) for s in initial]
            input_bias, hidden_bias = b[side].chunk(2)
            peepholes = None if self.peepholes is None else self.peepholes[side]
            cell = _Cell(r[side], hidden_bias, self.activations[side * each :], self.clip, peepholes)
            is_reversed = side == 1 or self.direction == "reverse"
            y, *state = self._scan(
                cell, _reversed(x, lengths) if is_reversed else x, w[side], input_bias, lengths, state
            )
            results.append([_reversed(y, lengths) if is_reversed else y, *state])
        y, *final = (torch.stack(parts, -3) for parts in zip(*results, strict=True))
        return [y.permute(2, 0, 1, 3), *(s.transpose(0, 1) for s in final)] if self.layout else [y, *final]

    def _check(
        self, x: Tensor, w: Tensor, r: Tensor, b: Tensor | None, lengths: Tensor | None, initial: list[Tensor | None]
    ) -> None:
        """Torch's fused kernels leave this to nn.LSTM, and write out of bounds if the shapes disagree."""
        if x.ndim != 3 or r.ndim != 3:
            raise CometError(f"A recurrent layer's input {list(x.shape)} and weights {list(r.shape)} need three axes.")
        sides, batch, width = 1 + (self.direction == "bidirectional"), x.shape[0 if self.layout else 1], r.shape[2]
        wanted = [
            ("input weights", w, [sides, self.gates * width, x.shape[2]]),
            ("recurrent weights", r, [sides, self.gates * width, width]),
            ("bias", b, [sides, 2 * self.gates * width]),
            ("lengths", lengths, [batch]),
            ("peepholes", self.peepholes, [sides, 3 * width]),
            *(("state", s, [batch, sides, width] if self.layout else [sides, batch, width]) for s in initial),
        ]
        for name, tensor, shape in wanted:
            if tensor is not None and list(tensor.shape) != shape:
                raise CometError(
                    f"For an input of shape {list(x.shape)}, whose batch is {batch}, a recurrent layer needs its "
                    f"{name} to have shape {shape}, not {list(tensor.shape)}."
                )

    def _scan(self, cell: _Cell, x: Tensor, w: Tensor, b: Tensor, lengths: Tensor | None, state: State) -> list[Tensor]:
        if x.is_meta and len(x) > 1:  # one step gives the shapes
            y, *state = self._scan(cell, x[:1], w, b, lengths, state)
            return [y.repeat(len(x), 1, 1), *state]
        if self.fused and lengths is None and not x.is_meta and not torch.is_autocast_enabled(x.device.type):
            kernel, order = self.fused
            weights = [v.unflatten(0, (len(order), -1))[order].flatten(0, 1) for v in (w, cell.weight, b, cell.bias)]
            hidden = [s[None].contiguous() for s in state]
            y, *state = kernel(x, hidden if len(hidden) > 1 else hidden[0], weights, True, 1, 0.0, True, False, False)
            return [y, *(s[0] for s in state)]
        steps = []
        for t, projected in enumerate(F.linear(x, w, b)):
            new = self.step(cell, projected, state)
            if lengths is None:
                state = new
                steps.append(new[0])
            else:
                is_running = (t < lengths)[:, None]
                state = [torch.where(is_running, now, before) for now, before in zip(new, state, strict=True)]
                steps.append(torch.where(is_running, new[0], 0))
        return [torch.stack(steps), *state]


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    return x.flip(0) if lengths is None else ReverseSequence(x, lengths)


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each activation takes the next alpha and beta, if it has a use for them."""
    given = (iter(alphas), iter(betas))
    found: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"unknown activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        numbers = [next(source, default) for source, default in zip(given, defaults, strict=False)]
        found.append(functools.partial(_activate, function, numbers))
    return found


def _activate(function: Callable[..., Tensor], numbers: list[float], x: Tensor) -> Tensor:
    return function(x, *numbers)


def _rnn_step(cell: _Cell, x: Tensor, state: State) -> State:
    return [cell.gate(0, x + F.linear(state[0], cell.weight, cell.bias))]


def _gru_step(linear_before_reset: int, cell: _Cell, x: Tensor, state: State) -> State:
    (hidden,) = state
    split = 2 * hidden.shape[1]
    update, reset = cell.gate(0, x[:, :split] + F.linear(hidden, cell.weight[:split], cell.bias[:split])).chunk(2, 1)
    if linear_before_reset:
        recalled = reset * F.linear(hidden, cell.weight[split:], cell.bias[split:])
    else:
        recalled = F.linear(reset * hidden, cell.weight[split:], cell.bias[split:])
    return [(1 - update) * cell.gate(1, x[:, split:] + recalled) + update * hidden]


def _lstm_step(input_forget: int, cell: _Cell, x: Tensor, state: State) -> State:
    hidden, memory = state
    write, read, keep, candidate = (x + F.linear(hidden, cell.weight, cell.bias)).chunk(4, 1)
    peepholes = None if cell.peepholes is None else cell.peepholes.chunk(3)
    if peepholes:
        write, keep = write + peepholes[0] * memory, keep + peepholes[2] * memory
    write = cell.gate(0, write)
    memory = (1 - write if input_forget else cell.gate(0, keep)) * memory + write * cell.gate(1, candidate)
    if peepholes:
        read = read + peepholes[1] * memory
    return [cell.gate(0, read) * cell.activations[2](memory), memory]


@operator(Keeps.BOTH, ignores=("hidden_size",))
def RNN(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    layout: int = 0,
    outputs: int = 1,
) -> Outputs:
    names = list(activations[: len(w)]) or ["Tanh"] * len(w)
    fused = (torch.rnn_tanh, [0]) if set(names) == {"Tanh"} and clip is None else None
    layer = _Layer(1, _rnn_step, _activations(names, activation_alpha, activation_beta), clip, direction, layout, fused)
    return first(outputs, *layer.run(x, w, r, b, lengths, [initial_h]))


@operator(Keeps.BOTH, ignores=("hidden_size",))
def GRU(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    layout: int = 0,
    linear_before_reset: int = 0,
    outputs: int = 1,
) -> Outputs:
    usual = ["Sigmoid", "Tanh"] * len(w)
    names = list(activations) or usual
    fused = (torch.gru, [1, 0, 2]) if names == usual and clip is None and linear_before_reset else None
    step = functools.partial(_gru_step, linear_before_reset)
    layer = _Layer(3, step, _activations(names, activation_alpha, activation_beta), clip, direction, layout, fused)
    return first(outputs, *layer.run(x, w, r, b, lengths, [initial_h]))


@operator(Keeps.BOTH, ignores=("hidden_size",))
def LSTM(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    input_forget: int = 0,
    layout: int = 0,
    outputs: int = 1,
) -> Outputs:
    usual = ["Sigmoid", "Tanh", "Tanh"] * len(w)
    names = list(activations) or usual
    is_plain = names == usual and clip is None and peepholes is None and not input_forget
    fused = (torch.lstm, [0, 2, 3, 1]) if is_plain else None
    functions = _activations(names, activation_alpha, activation_beta)
    layer = _Layer(4, functools.partial(_lstm_step, input_forget), functions, clip, direction, layout, fused, peepholes)
    return first(outputs, *layer.run(x, w, r, b, lengths, [initial_h, initial_c]))

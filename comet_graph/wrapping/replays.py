"""Recurrent layers in a captured graph, which run their forward again in backward."""

import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from comet_graph.estimation.recurrent import LSTM_WORKSPACE, saved_features
from comet_graph.passes.lower.captured.calls import example
from comet_graph.runtime.steps.saved import LEAST_BYTES, SavedValues
from comet_graph.runtime.tiles import has_data

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_SLICES = 4

SAVED: ContextVar[SavedValues | None] = ContextVar("saved", default=None)  # of the call in progress


def replace_recurrent_layers(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if node.op == "call_function" and node.target in _RECURRENT and not node.kwargs:
            node.meta["replay_bytes"] = _replay_bytes(node.target.__name__, example(node)[0], *example(node.args))
            node.target, node.args = recurrent, (node.target.__name__, *node.args)
    module.recompile()


def recurrent(name: str, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """A recurrent layer saves many times its input, so it keeps just that, and is replayed a slice at a time."""
    layer, saved = getattr(torch, name), SAVED.get()
    if saved is None or saved.current.exact or not torch.is_grad_enabled() or x.nbytes < LEAST_BYTES or not has_data(x):
        return layer(x, *rest)  # type: ignore[no-any-return]
    count_inputs(name, x)
    replayed = functools.partial(checkpoint, layer, use_reentrant=False)
    if not _is_sliced(rest):
        return replayed(x, *rest)  # type: ignore[no-any-return]
    state, *_, bidirectional, batch_first = rest
    cut = _by_samples if bidirectional else _by_time
    return cut(lambda piece, state: replayed(piece, state, *rest[1:]), x, state, int(batch_first))


def _is_padded(rest: Sequence[Any]) -> bool:
    """A packed sequence has its batch sizes before the state."""
    return isinstance(rest[2], bool)


def _is_sliced(rest: Sequence[Any]) -> bool:
    layers, dropout, training = rest[3:6]
    return _is_padded(rest) and not (dropout and training and layers > 1)  # slices would draw other masks


def _replay_bytes(name: str, y: Tensor, x: Tensor, *rest: Any) -> tuple[Any, Any]:
    """Beside its input, in forward and in backward. The sizes may be symbolic."""
    weights, _, layers, dropout, training, bidirectional = rest[1:7] if _is_padded(rest) else rest[2:8]
    sides, is_fused = 1 + bidirectional, name == "lstm" and _is_padded(rest)
    hidden, inputs = weights[1].shape[1], weights[0].shape[1]
    saved = [saved_features(name, n, hidden, is_fused) for n in (inputs, *[sides * hidden] * (layers - 1))]
    outputs, masks = sides * hidden, 2 * (layers - 1) * bool(dropout and training)
    replayed = inputs + sides * sum(saved) + masks * outputs + round(LSTM_WORKSPACE * hidden) * is_fused
    slices, step = _SLICES if _is_sliced(rest) else 1, math.prod(y.shape[:-1]) * y.element_size()
    sums = 2 * sum(w.numel() for w in weights) * y.element_size()  # of the slices' gradients, and reordered copies
    forward = max(2 * outputs, outputs + inputs + max(saved) // slices)
    return step * forward, step * (outputs + replayed // slices) + sums


def _by_time(run: Callable[..., Any], x: Tensor, state: Any, time: int) -> tuple[Tensor, ...]:
    pieces = []
    for piece in x.chunk(_SLICES, time):
        y, *final = run(piece, state)
        state = final[0] if isinstance(state, Tensor) else final
        pieces.append(y.transpose(0, time))
    return torch.cat(pieces).transpose(0, time), *final  # time is outermost in memory, as PyTorch has it


def _by_samples(run: Callable[..., Any], x: Tensor, state: Any, time: int) -> tuple[Tensor, ...]:
    states = (
        state.chunk(_SLICES, 1)
        if isinstance(state, Tensor)
        else zip(*(s.chunk(_SLICES, 1) for s in state), strict=True)
    )
    ys, *finals = zip(*map(run, x.chunk(_SLICES, 1 - time), states), strict=True)
    return torch.cat([y.transpose(0, time) for y in ys], 1).transpose(0, time), *(torch.cat(s, 1) for s in finals)


def count_inputs(name: str, *values: Any) -> None:
    if (saved := SAVED.get()) is not None:
        for value in values:
            if isinstance(value, Tensor):
                saved.note(f"{name}:input", value)

"""Run a PyTorch module once on a few samples, to learn what a graph of it could not reproduce."""

import contextlib
import dataclasses
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from comet_graph.errors import CometError
from comet_graph.wrapping.torch_call import Call, Layout, plain_attributes, take_apart


@dataclasses.dataclass(frozen=True)
class Trial:
    outputs: list[Tensor]
    layout: Layout
    written: set[str]  # the buffers that the call changed
    counted: dict[str, int]  # what it added to each of BatchNorm's num_batches_tracked
    is_random: bool


@contextlib.contextmanager
def leaving_no_trace(module: nn.Module) -> Iterator[None]:
    """Inside, the module works on copies of its buffers. Its attributes and the random generators are put back."""
    saved = [(part, dict(vars(part)), dict(part._buffers)) for part in module.modules()]
    copies = {buffer: buffer.detach().clone() for buffer in module.buffers()}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        for part, _, buffers in saved:
            part._buffers.update({name: copies[buffer] for name, buffer in buffers.items() if buffer is not None})
        with torch.random.fork_rng(devices=_gpus(module)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for part, attributes, buffers in saved:
            vars(part).clear()
            vars(part).update(attributes)
            part._buffers.clear()
            part._buffers.update(buffers)


def try_out(module: nn.Module, call: Call) -> Trial:
    _refuse_unusual_embeddings(module)
    with leaving_no_trace(module):
        before = {name: (buffer, buffer._version, buffer.clone()) for name, buffer in _buffers(module).items()}
        attributes, host_state, torch_state = plain_attributes(module), _host_random_state(), _random_state(module)
        outputs, layout = take_apart(_run(module, call), "outputs")
        _refuse_custom_backward(outputs)
        if _host_random_state() != host_state:
            raise CometError("it draws from Python's or NumPy's random numbers, which can't be traced. Use torch's.")
        written = {name for name, now in _buffers(module).items() if name in before and _changed(now, *before[name])}
        counters = [name for name in written if name.endswith("num_batches_tracked")]
        counted = {name: int(module.get_buffer(name) - before[name][2]) for name in counters}
        is_random = _random_state(module) != torch_state
        if (after := plain_attributes(module)) != attributes:
            _refuse_counters(module, call, after)
    return Trial([y.detach() for y in outputs], layout, written, counted, is_random)


def _run(module: nn.Module, call: Call) -> object:
    """With an autograd graph to look at, but with nothing kept for a backward pass."""
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing):
        return call.run(module, [x.clone() for x in call.tensors])


def _buffers(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_buffers(remove_duplicate=False))


def _changed(now: Tensor, buffer: Tensor, version: int, contents: Tensor) -> bool:
    if now.shape != contents.shape or (now is buffer and now._version != version):
        return True
    return not torch.equal(now.nan_to_num(), contents.nan_to_num())


def _gpus(module: nn.Module) -> list[torch.device]:
    return list({weight.device for weight in module.parameters() if weight.is_cuda})


def _random_state(module: nn.Module) -> list[bytes]:
    states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus(module))]
    return [state.numpy().tobytes() for state in states]


def _host_random_state() -> object:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


def _refuse_unusual_embeddings(module: nn.Module) -> None:
    for name, part in module.named_modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and (
            part.max_norm or part.scale_grad_by_freq or part.sparse
        ):
            raise CometError(f"the embedding {name!r} uses max_norm, scale_grad_by_freq or sparse. Turn that off.")


def _refuse_custom_backward(outputs: list[Tensor]) -> None:
    pending = [y.grad_fn for y in outputs if y.grad_fn is not None]
    seen = set(pending)
    while pending:
        function = pending.pop()
        if isinstance(function, BackwardCFunction):
            raise CometError(
                f"it has a backward of its own ({function.name()}), which a trace would lose. Use plain operations "
                "without backward hooks or checkpointing there, or wrap the parts around it."
            )
        fresh = {earlier for earlier, _ in function.next_functions if earlier is not None} - seen
        seen |= fresh
        pending += fresh


def _refuse_counters(module: nn.Module, call: Call, after_one_call: tuple[tuple[str, str, object], ...]) -> None:
    """An attribute that only changes in the first call is a cache, and harmless."""
    _run(module, call)
    for path, name, _ in set(plain_attributes(module)) - set(after_one_call):
        place = f"{path}.{name}".lstrip(".")
        raise CometError(
            f"each call changes its attribute {place!r}, which a trace would not. Do that outside forward."
        )

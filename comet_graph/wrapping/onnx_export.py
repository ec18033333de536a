"""`export_onnx` for a wrapped module: PyTorch's exporter, and a check of the file against the module."""

import contextlib
import inspect
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from comet_graph.errors import CometError, root_cause
from comet_graph.export.onnx_file import replace_onnx
from comet_graph.wrapping.examples import example_call, leaving_no_trace
from comet_graph.wrapping.outputs import Keys, without_others
from comet_graph.wrapping.signatures import made_up
from comet_graph.wrapping.stand_in import plain_of, session_of

_CHECKED_BATCH = 2
_TOLERANCE = {torch.float16: 0.02, torch.bfloat16: 0.1}  # of an output's norm
_USUAL_TOLERANCE = 1e-3


class _Flat(nn.Module):
    """Takes a call's tensors by position, and returns the tensors of its result."""

    def __init__(self, module: nn.Module, call: tuple[Any, Any], keys: Keys | None) -> None:
        super().__init__()
        self.module, self.keys = module, keys
        leaves, self.spec = pytree.tree_flatten(call)
        self.others = {place: leaf for place, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        rest = iter(tensors)
        leaves = [self.others[place] if place in self.others else next(rest) for place in range(self.spec.num_leaves)]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        result = self.module(*args, **kwargs)
        result = result if self.keys is None else without_others(result, self.keys)[1]
        return tuple(y for y in pytree.tree_leaves(result) if isinstance(y, Tensor))


def export_wrapped(net: nn.Module, path: Path, example_inputs: Any) -> None:
    session, module = session_of(net), plain_of(net)
    assert session is not None
    if example_inputs is not None:
        call = example_call(module, example_inputs)
    elif session.last_call is not None:
        weight = next((w for w in module.parameters() if w.is_floating_point()), torch.empty(0))
        call = made_up(session.last_call, torch.Generator().manual_seed(0))
        call = pytree.tree_map_only(
            Tensor, lambda x: x.to(weight) if x.is_floating_point() else x.to(weight.device), call
        )
    else:
        raise CometError("The inputs of this module aren't known. Pass some: export_onnx(net, path, example_inputs).")
    flat = _Flat(module, call, session.outputs)
    tensors = [x.detach() for x in pytree.tree_leaves(call) if isinstance(x, Tensor)]
    with leaving_no_trace(module), torch.no_grad(), _quietly(), _refusing(type(net).__name__):
        flat.eval()
        model, samples = _export(flat, tensors, _input_names(module, call))
        _check(model, flat, samples)
    replace_onnx(model, path)


def _input_names(module: nn.Module, call: tuple[Any, Any]) -> list[str]:
    named = inspect.signature(module.forward).bind(*call[0], **call[1]).arguments | call[1]
    names = {id(value): name for name, value in named.items()}
    tensors = [x for x in pytree.tree_leaves(call) if isinstance(x, Tensor)]
    return [names.pop(id(x), f"input_{index}") for index, x in enumerate(tensors)]


def _export(flat: _Flat, tensors: list[Tensor], names: list[str]) -> tuple[ir.Model, list[list[Tensor]]]:
    """The model, and inputs to check it on. The batch is free if the code allows, and so are lengths of tokens."""
    batch = next((len(x) for x in tensors if x.dim()), 0)
    batched = [x.dim() > 0 and len(x) == batch for x in tensors]

    def at(size: int) -> list[Tensor]:
        rows = torch.arange(size) % max(batch, 1)
        return [x[rows.to(x.device)] if is_batched else x for x, is_batched in zip(tensors, batched, strict=True)]

    def exported(inputs: list[Tensor], free: list[dict[int, Any]]) -> ir.Model:
        program = torch.export.export(flat, (inputs,), dynamic_shapes=(free,), strict=False)
        converted = torch.onnx.export(program, (), input_names=names, dynamo=True, optimize=False, verbose=False)
        assert converted is not None
        return converted.model

    free = [
        dict.fromkeys([0] * is_batched + [1] * (x.dim() == 2 and not x.is_floating_point()), torch.export.Dim.AUTO)
        for x, is_batched in zip(tensors, batched, strict=True)
    ]
    try:
        model, samples = exported(at(_CHECKED_BATCH), free), [at(_CHECKED_BATCH), at(_CHECKED_BATCH + 1)]
        first = model.graph.inputs[batched.index(True)].shape
    except Exception:  # the first dimension is no batch, or the code only works at fixed sizes
        first = None
    if first is None or first.is_static(0):
        model, samples = exported(tensors, [{} for _ in tensors]), [tensors]
    for value in list(model.graph.initializers.values()):
        if (name := str(value.name).removeprefix("module.")) not in names:
            value.name = name
    return model, samples


def _check(model: ir.Model, flat: _Flat, samples: Sequence[list[Tensor]]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        ir.save(model, Path(folder, "model.onnx"), external_data="weights")
        runner = onnxruntime.InferenceSession(Path(folder, "model.onnx"), providers=["CPUExecutionProvider"])
        for tensors in samples:
            feed = {str(value.name): x.cpu().numpy() for value, x in zip(model.graph.inputs, tensors, strict=True)}
            pairs = zip(runner.run(None, feed), flat([x.clone() for x in tensors]), strict=True)
            for index, (got, want) in enumerate(pairs):
                if not _agrees(torch.from_numpy(np.asarray(got)), want.cpu()):
                    raise CometError(f"in onnxruntime its output {index} differs from the module's")


def _agrees(got: Tensor, want: Tensor) -> bool:
    if got.shape != want.shape or not torch.equal(got.isfinite(), want.isfinite()):
        return False
    tolerance = _TOLERANCE.get(want.dtype, _USUAL_TOLERANCE)
    got, want = got.double().nan_to_num(0, 0, 0), want.double().nan_to_num(0, 0, 0)
    return bool((got - want).norm() <= tolerance * want.norm() + 1e-6)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter prints whole graphs when it fails."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        why = error if isinstance(error, CometError) else root_cause(error)
        raise CometError(
            f"{name} can't be written as ONNX: {why}. Nothing was written. Try other example_inputs, or export the "
            "submodules around that part with torch.onnx.export."
        ) from error

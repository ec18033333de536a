"""Measures, during one backward pass, how each edge's error would reach the gradients.

On a slice or two per region, the probe adds noise of the edge's bound to the decoded value, derives
everything that follows from it again, and asks each kernel what changes. All sums stay on the device until
the pass ends.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from comet_graph import codec
from comet_graph.runtime.bounds.findings import UPSTREAM, Findings, Layer, Term
from comet_graph.runtime.kernels.base import Gradients, Inputs, energy, other_than_channels, per_channel
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.kernels.weighted import Conv, Weighted
from comet_graph.runtime.regions.runner import StepRunner
from comet_graph.runtime.regions.slices import Part, moved
from comet_graph.runtime.storage.sources import Coded, Normalised, NormOutput, Reader, Source

_SAMPLED_ELEMENTS = 8192
_SIDE_BRANCH = 16  # a gradient this many times smaller than the one it comes from is followed through its layers
_NOISE_PERIOD = 65537  # prime, so that the pattern lines up with no dimension


@dataclass
class StepBackward:
    """One kernel's backward on one tile."""

    call: StepRunner
    part: Part  # of the output
    parts: Sequence[Part]  # of the inputs
    reader: Reader
    grad: Tensor
    inputs: Inputs
    output: Tensor | None
    needs: Sequence[bool]
    results: Gradients
    read: Mapping[int, Source]
    output_source: Source | None


class _StandIn(NamedTuple):
    """One slice of a gradient's error, sized to stand for the whole batch's."""

    code: Normalised
    error: Tensor
    part: Part
    unit: Tensor  # of its square
    is_white: bool


def _sums() -> dict[Any, Any]:
    return defaultdict(float)


@dataclass
class _Record:
    """What one kernel showed. The `close` sums cover only the slices that were perturbed."""

    grad_energy: Any = 0.0  # per channel for a BatchNorm
    close_grad_energy: Any = 0.0
    largest_grads: Any = 0.0  # each sample's largest, summed
    close_slices: int = 0
    errors: dict[Term, Any] = field(default_factory=_sums)  # over the close slices
    averages: dict[Term, Any] = field(default_factory=_sums)  # estimates for the whole batch, one per close slice
    upstream_errors: dict[tuple[str, int], Any] = field(default_factory=_sums)
    upstream_energy: dict[int, Any] = field(default_factory=_sums)
    input_errors: dict[str, Any] = field(default_factory=_sums)

    def add_white(self, weight: str, code: Coded, error: Tensor) -> None:
        """For error from every value of a code, about half of which lie on each side of a split grid."""
        self.averages[Term(weight, code.name)] += error / 2
        self.averages[Term(weight, code.name, below=code.symbols is codec.Symbols.SPLIT)] += error / 2


class Probe:
    def __init__(self, batch: int, with_layers: bool) -> None:
        self.batch = batch
        self.with_layers = with_layers  # also collect what the paper's rule needs
        self.records: dict[StepRunner, _Record] = defaultdict(_Record)
        self.corrections: dict[str, tuple[Normalised, Tensor, Tensor]] = {}
        self.samples: dict[str, Any] = _sums()
        self.sizes: dict[str, int] = {}
        self.rms: dict[str, Tensor] = {}
        self.elements: dict[str, int] = {}
        self.carried: dict[str | None, list[tuple[str, Tensor, Part, int]]] = defaultdict(list)
        self.stand_ins: dict[str | None, list[_StandIn]] = defaultdict(list)  # by the value whose gradient they enter
        self.finished: list[tuple[Any, bool, _Record]] = []

    def see(self, seen: StepBackward, closely: bool) -> None:
        call, grad = seen.call, seen.grad
        kernel = call.kernel
        has_weights = any(need and shared for need, shared in zip(seen.needs, call.is_shared, strict=True))
        for edge, error, part, largest in self.carried.pop(call.step.output, ()):
            if part[:2] != seen.part[:2]:
                continue
            results = kernel.backward(seen.part, _on(seen.part, error, part), seen.inputs, seen.output, seen.needs)
            for position, result in _fitted(seen, results):
                self._follow(seen, position, edge, result, largest)
        for stand_in in self.stand_ins.pop(call.step.output, ()):
            if stand_in.part[:2] == seen.part[:2]:
                self._follow_stand_in(seen, stand_in)
        if not (has_weights or kernel.smooth or isinstance(kernel, LiveNorm)) or not grad.numel():
            return
        record = self.records[call]
        grad_energy = energy(grad, other_than_channels(grad) if isinstance(kernel, LiveNorm) else None)
        record.grad_energy = record.grad_energy + grad_energy
        if self.with_layers and has_weights:
            record.largest_grads += grad.abs().amax(tuple(range(1, grad.dim()))).float().sum()
        if not closely:
            return
        record.close_grad_energy += grad_energy.sum()
        record.close_slices += 1
        sources = [*seen.read.values(), *filter(None, [seen.output_source])]
        codes = dict.fromkeys(leaf for source in sources for leaf in source.leaves if isinstance(leaf, Coded))
        for code in codes:
            self._perturb(seen, record, code)
        if codes and kernel.smooth:
            for position, result in _fitted(seen, seen.results):
                record.upstream_energy[position] += energy(result)
        if isinstance(kernel, Weighted) and seen.needs[1] and call.step.output in self.corrections:
            self._see_next_norm(seen, record)

    def _perturb(self, seen: StepBackward, record: _Record, code: Coded) -> None:
        call, grad, part = seen.call, seen.grad, seen.part
        kernel, names = call.kernel, call.step.inputs
        shifted = _ShiftedReader(seen.reader, code)
        inputs = list(seen.inputs)
        for position, source in seen.read.items():
            inputs[position] = call.prepare(position, shifted.get(source, seen.parts[position]))
        self.elements[code.name] = code.elements
        if self.with_layers and code.name not in self.rms and not isinstance(code, Normalised):
            self.rms[code.name] = codec.statistics(seen.reader.get(code, next(iter(code.chunks.items))))[0]
        per_bound = code.bound.value**-2
        if isinstance(kernel, Weighted | LiveNorm):
            if seen.needs[1]:
                error = inputs[0] - seen.inputs[0]
                if isinstance(kernel, Weighted):
                    found = kernel.weight_error(grad, error, inputs[1])
                else:
                    error = error * per_channel(kernel.sets[kernel.place(part)].inverse_std, error)
                    found = energy(grad * error)
                record.errors[Term(str(names[1]), code.name)] += found * per_bound
                if self.with_layers:
                    record.input_errors[code.name] += energy(error) * (per_bound / error.numel())
            return
        output = seen.output_source and shifted.get(seen.output_source, part)
        results = kernel.backward(part, grad, inputs, output, seen.needs)
        for (position, new), (_, old) in zip(_fitted(seen, results), _fitted(seen, seen.results), strict=True):
            error = (new - old) / code.bound.value
            self._follow(seen, position, code.name, error, grad.numel() // _SIDE_BRANCH)
            if kernel.smooth and not call.is_shared[position]:
                record.upstream_errors[code.name, position] += energy(error)

    def _follow(self, seen: StepBackward, position: int, edge: str, error: Tensor, largest: int) -> None:
        """Books the error in a weight's gradient, or carries a small gradient's error on to the step before.

        In a squeeze-excite branch the true gradient can nearly cancel while its error doesn't, so assuming that both
        pass through alike would miss most of the noise.
        """
        call = seen.call
        name = call.step.inputs[position]
        if call.is_shared[position]:
            self.records[call].errors[Term(str(name), edge)] += energy(error)
        elif error.numel() <= largest:
            self.carried[name].append((edge, error, seen.parts[position], largest))

    def see_correction(self, call: StepRunner, source: Source, corrections: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Notes how a BatchNorm's error enters the gradient of its input, for the layer that made that input."""
        if isinstance(source, Normalised) and call in self.records:
            norm, units = source.norm.sets[0], source.units[0]
            # The error in Σ dy·x̂ moves the whole gradient along x̂; each value's own error adds white noise.
            along = source.norm.pooled(
                self.records[call].grad_energy * (norm.gain * norm.inverse_std * units).square() / 3
            )
            white = sum((scale * unit).square() for (scale, _), unit in zip(corrections, source.units, strict=True))
            white = white * (norm.count / 3)
            self.corrections[source.name] = (source, along, white)
            record = self.records[call]
            to_relative = record.close_slices / (record.grad_energy * norm.gain.square()).sum().clamp(min=1e-37)
            record.add_white(UPSTREAM, source, white.sum() * to_relative)
            record.averages[Term(UPSTREAM, source.name)] += along.sum() / norm.count * to_relative

    def _see_next_norm(self, seen: StepBackward, record: _Record) -> None:
        call, part, inputs = seen.call, seen.part, seen.inputs
        kernel, weight = call.kernel, str(call.step.inputs[1])
        assert isinstance(kernel, Weighted)
        code, along, white = self.corrections[call.step.output]
        y = kernel.replay(part, inputs[:2]).float()
        y -= y.mean(other_than_channels(y), keepdim=True)
        # The weight's gradient for this stand-in is the covariance of x̂ and the input, weighted per channel.
        # Unit size keeps it inside float16's range.
        size = along.max().clamp(min=1e-30)
        y *= per_channel(code.norm.sets[code.norm.place(part)].inverse_std * (along / size).sqrt(), y) * (
            y.shape[1] / y.numel()
        )
        source = seen.read.get(0)
        after_norm = source is not None and any(isinstance(leaf, Normalised) for leaf in source.leaves)
        grouped = isinstance(kernel, Conv) and kernel.groups > 1 and after_norm and seen.needs[0]
        dx, covariance = kernel.backward(part, y.to(inputs[0].dtype), inputs[:2], None, [grouped, True])[:2]
        assert covariance is not None
        record.averages[Term(weight, code.name)] += energy(covariance) * size
        record.add_white(weight, code, white.sum() * energy(inputs[0]) * (kernel.fan_in(inputs[1]) / inputs[0].numel()))
        if grouped:
            loudest = white.max().clamp(min=1e-30)
            y = _noise_like(y).mul_(per_channel((white / loudest).sqrt(), y))
            noise = kernel.backward(part, y.to(inputs[0].dtype), inputs[:2], None, [True, False])[0]
            assert dx is not None and noise is not None
            self.stand_ins[call.step.inputs[0]] += [
                _StandIn(code, dx, seen.parts[0], size, is_white=False),
                _StandIn(code, noise, seen.parts[0], loudest * (3 * y.shape[1] / y.numel()), is_white=True),
            ]

    def _follow_stand_in(self, seen: StepBackward, stand_in: _StandIn) -> None:
        """Carries a BatchNorm's error back from a grouped convolution to the BatchNorm before it.

        The later norm undoes each group's scale, so the earlier γ's true gradient nearly cancels. This error doesn't.
        """
        call, (code, error, part, unit, is_white) = seen.call, stand_in
        if isinstance(call.kernel, Weighted):
            return
        results = call.kernel.backward(seen.part, _on(seen.part, error, part), seen.inputs, seen.output, seen.needs)
        for position, result in _fitted(seen, results):
            name = str(call.step.inputs[position])
            if not isinstance(call.kernel, LiveNorm):
                self.stand_ins[name].append(stand_in._replace(error=result, part=seen.parts[position]))
            elif call.is_shared[position] and is_white:
                self.records[call].add_white(name, code, energy(result) * unit)
            elif call.is_shared[position]:
                self.records[call].averages[Term(name, code.name)] += energy(result) * unit

    def see_weights(self, grads: Mapping[str, Tensor]) -> None:
        """Ends a region. Its calls are let go, so that what they saved is freed on time."""
        for name, grad in grads.items():
            self.samples[name] = self.samples[name] + sample(grad)
            self.sizes[name] = grad.numel()
        for call, record in self.records.items():
            self.finished.append((call.step, isinstance(call.kernel, Weighted), record))
            self.corrections.pop(call.step.output, None)
        self.records.clear()
        self.carried.clear()
        self.stand_ins.clear()

    def findings(self) -> Findings:
        """Reads everything back to the host."""
        found = Findings(self.batch, sizes=self.sizes, elements=self.elements)
        found.samples = {name: values.cpu().numpy() for name, values in self.samples.items()}
        found.rms = {name: float(value) for name, value in self.rms.items()}
        for step, is_weighted, record in self.finished:
            close = float(record.close_grad_energy)
            to_batch = float(record.grad_energy.sum()) / close if close else 0.0
            for term, error in record.errors.items():
                found.errors[term] += float(error) * to_batch
            for term, error in record.averages.items():
                found.errors[term] += float(error) / record.close_slices
            for (edge, position), error in record.upstream_errors.items():
                total = float(record.upstream_energy[position])
                found.errors[Term(UPSTREAM, edge)] += float(error) / total if total else 0.0
                found.smooth.add(edge)
            for edge, error in record.input_errors.items():
                spread = 3 * float(error) / record.close_slices
                largest = float(record.largest_grads) / self.batch
                found.layers.append(Layer(step.inputs[1], edge, is_weighted, largest, spread))
        return found


def _fitted(seen: StepBackward, results: Gradients) -> list[tuple[int, Tensor]]:
    """The gradients that are wanted, by input."""
    return [
        (position, seen.call.fitted(position, seen.parts[position], result))
        for position, result in enumerate(results[: len(seen.needs)])
        if result is not None and seen.needs[position]
    ]


def _on(wanted: Part, error: Tensor, held: Part) -> Tensor:
    """An error in a tile's input, without its halo."""
    return error if held.axis is None else moved(error, held.axis, held.span, wanted.span)


class _ShiftedReader(Reader):
    """Reads as if one code had been rounded once more."""

    def __init__(self, base: Reader, code: Coded) -> None:
        super().__init__()
        self.base = base
        self.code = code

    def load(self, source: Source, part: Part) -> Tensor:
        code = self.code
        if code not in source.leaves:
            return self.base.get(source, part)
        if source is not code and not isinstance(source, NormOutput):
            return source.read(self, part)
        value = self.base.get(source, part)
        unit = code.unit(part, value)
        if isinstance(code, Normalised):
            unit = per_channel(unit if source is code else unit * code.norm.sets[code.norm.place(part)].gain, value)
        noise = _noise_like(value).mul_(unit * code.bound.value)
        if source.rectify if isinstance(source, NormOutput) else not isinstance(code, Normalised):
            noise = torch.ops.aten.hardshrink_backward(noise, value, 0.0)  # zeros stay exact
        return noise.add_(value)


def _noise_like(value: Tensor) -> Tensor:
    """Uniform in ±1, from a fixed table, so that torch's generator is left alone."""
    noise = torch.empty_like(value)
    table = _noise_table(value.device).to(value.dtype)
    flat = noise.as_strided((noise.numel(),), (1,))
    whole = len(flat) - len(flat) % len(table)
    flat[:whole].view(-1, len(table)).copy_(table)
    flat[whole:] = table[: len(flat) - whole]
    return noise


@functools.cache
def _noise_table(device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, _NOISE_PERIOD).astype(np.float32)).to(device)


def sample(tensor: Tensor) -> Tensor:
    """The same few thousand elements of any tensor of this shape, whatever its layout."""
    if tensor.numel() <= _SAMPLED_ELEMENTS:
        return tensor.detach().flatten().to(torch.float32, copy=True)
    return torch.take(tensor.detach(), _places(tensor.numel(), tensor.device)).float()


@functools.lru_cache(maxsize=256)
def _places(count: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(count, size=_SAMPLED_ELEMENTS)).to(device)

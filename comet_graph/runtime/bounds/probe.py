"""Finds, during one backward pass, how each edge's error reaches the gradients.

On a tile or two per region, the probe changes one code, derives everything that follows from it again, and asks each
kernel what changes. All sums stay on the device until the pass ends.
"""

import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comet_graph import codec
from comet_graph.runtime.bounds.findings import UPSTREAM, Findings, Layer, Term
from comet_graph.runtime.bounds.layer_error import LayerTile, emphasis
from comet_graph.runtime.bounds.noisy_reader import NoisyReader
from comet_graph.runtime.bounds.sampling import noise_like, sample
from comet_graph.runtime.kernels.base import Gradients, Inputs, energy, other_than_channels, per_channel
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.kernels.weighted import Conv, Weighted
from comet_graph.runtime.runner import StepRunner
from comet_graph.runtime.storage.bound import Bound
from comet_graph.runtime.storage.sources import Coded, Kept, Normalised, Reader, Source
from comet_graph.runtime.tiles import Part, moved

_SIDE_BRANCH = 16  # a gradient this many times smaller than the one it comes from is followed through its layers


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


class _Kind(enum.Enum):
    PREDICTED = enum.auto()  # on the close tiles, per squared bound
    WHOLE_BATCH = enum.auto()  # predicted for the whole batch, once by each close tile


class _Cause(NamedTuple):
    """Where an error comes from, and how its square is booked."""

    kind: _Kind
    edge: str
    scale: Any = 1.0
    both_sides: bool = False  # it comes from every value of a split grid, about half of which lie on each side


class _Carried(NamedTuple):
    """An error in a part of a value's gradient, on its way to the step that made the value."""

    cause: _Cause
    error: Tensor
    part: Part
    largest: int  # with at most this many elements it is in a side branch, and goes through any step
    to_norm: bool = False  # a larger one goes on too, as far as the next norm or layer


def _sums() -> dict[Any, Any]:
    return defaultdict(float)


@dataclass
class _Record:
    """What one kernel showed. The `close` sums cover only the tiles that were perturbed."""

    grad_energy: Any = 0.0  # per channel for a BatchNorm
    close_grad_energy: Any = 0.0
    largest_grads: Any = 0.0  # each sample's largest, summed
    close_tiles: int = 0
    errors: dict[tuple[_Kind, Term], Any] = field(default_factory=_sums)
    upstream_errors: dict[tuple[str, int], Any] = field(default_factory=_sums)
    upstream_energy: dict[int, Any] = field(default_factory=_sums)
    input_errors: dict[str, Any] = field(default_factory=_sums)
    channel_errors: Any = 0.0  # of a layer's weight, by input channel
    channel_signals: Any = None

    def book(self, weight: str, cause: _Cause, square: Tensor) -> None:
        sides = (False, True) if cause.both_sides else (False,)
        for below in sides:
            self.errors[cause.kind, Term(weight, cause.edge, below)] += square * (cause.scale / len(sides))


def _white(code: Coded, scale: Any = 1.0) -> _Cause:
    return _Cause(_Kind.WHOLE_BATCH, code.name, scale, code.symbols is codec.Symbols.SPLIT)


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
        self.bounds: dict[str, Bound] = {}
        self.checksums: dict[bool, dict[str, Tensor]] = {True: {}, False: {}}  # by whether weights affect the value
        self.carried: dict[str | None, list[_Carried]] = defaultdict(list)
        self.finished: list[tuple[Any, bool, _Record]] = []

    def see(self, seen: StepBackward, closely: bool) -> None:
        call, grad = seen.call, seen.grad
        kernel = call.kernel
        has_weights = any(need and shared for need, shared in zip(seen.needs, call.is_shared, strict=True))
        for carried in self.carried.pop(call.step.output, ()):
            self._carry_on(seen, carried)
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
        record.close_tiles += 1
        sources = [*seen.read.values(), *filter(None, [seen.output_source])]
        codes = list(dict.fromkeys(leaf for source in sources for leaf in source.leaves if isinstance(leaf, Coded)))
        self._note(seen, codes)
        if isinstance(kernel, Weighted | LiveNorm):
            if codes and any(seen.needs[1:2]):
                self._see_layer(seen, record, codes)
            if isinstance(kernel, Weighted) and seen.needs[1] and call.step.output in self.corrections:
                self._see_next_norm(seen, record)
        elif codes:
            self._see_other(seen, record, codes)

    def _note(self, seen: StepBackward, codes: Sequence[Coded]) -> None:
        if isinstance(source := seen.read.get(0), Kept) and not seen.needs[0]:
            self.checksums[False][source.name] = sample(seen.inputs[0]).nan_to_num(0.0, 0.0, 0.0).sum()
        for code in codes:
            if code.name in self.bounds:
                continue
            self.elements[code.name], self.bounds[code.name] = code.elements, code.bound
            if code.checksum is not None:
                self.checksums[seen.needs[0]][code.name] = code.checksum
            if self.with_layers and not isinstance(code, Normalised):
                self.rms[code.name] = codec.statistics(seen.reader.get(code, next(iter(code.chunks.items))))[0]

    def _changes(self, seen: StepBackward, codes: Sequence[Coded]) -> Iterator[tuple[_Cause, Reader]]:
        for code in codes:
            yield _Cause(_Kind.PREDICTED, code.name, code.bound.value**-2), NoisyReader(seen.reader, code)

    def _see_layer(self, seen: StepBackward, record: _Record, codes: Sequence[Coded]) -> None:
        """A layer or a norm, whose weight's gradient is linear in its input."""
        call, grad, part = seen.call, seen.grad, seen.part
        kernel = call.kernel
        tile = LayerTile(kernel, part, grad, seen.inputs[1]) if isinstance(kernel, Weighted) else None
        for cause, reader in self._changes(seen, codes):
            error = call.prepare(0, reader.get(seen.read[0], seen.parts[0])) - seen.inputs[0]
            reader.cache.clear()
            if tile is not None:
                found = tile.error(error)
                record.channel_errors = record.channel_errors + found
            else:
                assert isinstance(kernel, LiveNorm)
                error = error * per_channel(kernel.sets[kernel.place(part)].inverse_std, error)
                found = energy(grad * error)
            record.book(str(call.step.inputs[1]), cause, found.sum())
            if self.with_layers:
                record.input_errors[cause.edge] += energy(error) * (cause.scale / error.numel())
        if tile is not None and seen.results[1] is not None and (signals := tile.signal(seen.results[1])) is not None:
            record.channel_signals = signals if record.channel_signals is None else record.channel_signals + signals

    def _see_other(self, seen: StepBackward, record: _Record, codes: Sequence[Coded]) -> None:
        """Any other kernel runs its backward again."""
        call, grad, part = seen.call, seen.grad, seen.part
        kernel, before = call.kernel, _fitted(seen, seen.results)
        for position, result in before.items() if kernel.smooth else ():
            record.upstream_energy[position] += energy(result)
        for cause, reader in self._changes(seen, codes):
            inputs = list(seen.inputs)
            for position, source in seen.read.items():
                inputs[position] = call.prepare(position, reader.get(source, seen.parts[position]))
            output = seen.output_source and reader.get(seen.output_source, part)
            reader.cache.clear()
            after = _fitted(seen, kernel.backward(part, grad, inputs, output, seen.needs))
            del inputs, output
            for position, old in before.items():
                error = (after.pop(position) - old).mul_(cause.scale**0.5)  # or it could underflow in float16
                carried = _Carried(cause._replace(scale=1.0), error, part, grad.numel() // _SIDE_BRANCH)
                self._follow(seen, position, carried)
                if kernel.smooth and not call.is_shared[position]:
                    record.upstream_errors[cause.edge, position] += energy(error)
                del error, carried

    def _follow(self, seen: StepBackward, position: int, carried: _Carried) -> None:
        """Books the error in a weight's gradient, or hands it to the step before.

        In a squeeze-excite branch, or at a norm before a grouped convolution, the true gradient can nearly cancel
        while its error doesn't. Assuming that both pass through alike would miss most of the noise.
        """
        call = seen.call
        name = call.step.inputs[position]
        if call.is_shared[position]:
            self.records[call].book(str(name), carried.cause, energy(carried.error))
        elif carried.error.numel() <= carried.largest or (carried.to_norm and not isinstance(call.kernel, LiveNorm)):
            self.carried[name].append(carried._replace(part=seen.parts[position]))

    def _carry_on(self, seen: StepBackward, carried: _Carried) -> None:
        kernel, held, error = seen.call.kernel, carried.part, carried.error
        if held[:2] != seen.part[:2] or (error.numel() > carried.largest and isinstance(kernel, Weighted)):
            return
        if held.axis is not None:  # without its halo
            error = moved(error, held.axis, held.span, seen.part.span)
        results = kernel.backward(seen.part, error, seen.inputs, seen.output, seen.needs)
        for position, result in _fitted(seen, results).items():
            self._follow(seen, position, carried._replace(error=result))

    def see_correction(self, call: StepRunner, source: Source, corrections: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Notes how a BatchNorm's error enters the gradient of its input, for the layer that made that input."""
        if isinstance(source, Normalised) and call in self.records:
            norm, units = source.norm.sets[0], source.units[0]
            # The error in Σ dy·x̂ moves the whole gradient along x̂; each value's own error adds white noise.
            along = source.norm.pooled(
                self.records[call].grad_energy * (norm.gain * norm.inverse_std * units).square() / 3
            )
            slopes = [scale * unit for (scale, _), unit in zip(corrections, source.units, strict=True)]
            white = energy(torch.stack(slopes), [0]) * (norm.count / 3)
            self.corrections[source.name] = (source, along, white)
            record = self.records[call]
            to_relative = record.close_tiles / (record.grad_energy * norm.gain.square()).sum().clamp(min=1e-37)
            record.book(UPSTREAM, _white(source), white.sum() * to_relative)
            record.book(UPSTREAM, _Cause(_Kind.WHOLE_BATCH, source.name), along.sum() / norm.count * to_relative)
            self.elements[source.name], self.bounds[source.name] = source.elements, source.bound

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
        inverse_std = code.norm.sets[code.norm.place(part)].inverse_std
        y *= per_channel(inverse_std * (along / size).sqrt(), y) * (y.shape[1] / y.numel())
        source = seen.read.get(0)
        after_norm = source is not None and any(isinstance(leaf, Normalised) for leaf in source.leaves)
        grouped = isinstance(kernel, Conv) and kernel.groups > 1 and after_norm and seen.needs[0]
        dx, covariance = kernel.backward(part, y.to(inputs[0].dtype), inputs[:2], None, [grouped, True])[:2]
        assert covariance is not None
        along_cause = _Cause(_Kind.WHOLE_BATCH, code.name, size)
        record.book(weight, along_cause, energy(covariance))
        record.book(weight, _white(code, kernel.fan_in(inputs[1]) / inputs[0].numel()), white.sum() * energy(inputs[0]))
        if grouped:  # the later norm undoes each group's scale, so the earlier γ's true gradient nearly cancels
            loudest = white.max().clamp(min=1e-30)
            y = noise_like(y).mul_(per_channel((white / loudest).sqrt(), y))
            noise = kernel.backward(part, y.to(inputs[0].dtype), inputs[:2], None, [True, False])[0]
            assert dx is not None and noise is not None
            white_cause = _white(code, loudest * (3 * y.shape[1] / y.numel()))
            self.carried[call.step.inputs[0]] += [
                _Carried(cause, error, seen.parts[0], error.numel() // _SIDE_BRANCH, to_norm=True)
                for cause, error in ((along_cause, dx), (white_cause, noise))
            ]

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

    def findings(self) -> Findings:
        """Reads everything back to the host."""
        found = Findings(self.batch, sizes=self.sizes, elements=self.elements, bounds=self.bounds)
        found.samples = {name: values.cpu().numpy() for name, values in self.samples.items()}
        found.rms = {name: float(value) for name, value in self.rms.items()}
        found.data = sum(map(float, (self.checksums[False] or self.checksums[True]).values()))
        for step, is_weighted, record in self.finished:
            close = float(record.close_grad_energy)
            to_batch = float(record.grad_energy.sum()) / close if close else 0.0
            for (kind, term), error in record.errors.items():
                factor = 1 / max(record.close_tiles, 1) if kind is _Kind.WHOLE_BATCH else to_batch
                found.errors[term] += float(error) * factor
            for (edge, position), error in record.upstream_errors.items():
                total = float(record.upstream_energy[position])
                relative = float(error) / total if total else 0.0
                found.errors[Term(UPSTREAM, edge)] += relative
                found.smooth.add(edge)
            if record.channel_signals is not None:
                by_channel = (x.cpu().double().numpy() for x in (record.channel_errors, record.channel_signals))
                found.emphasis[step.inputs[1]] = emphasis(*by_channel)
            for edge, error in record.input_errors.items():
                spread = 3 * float(error) / record.close_tiles
                largest = float(record.largest_grads) / self.batch
                found.layers.append(Layer(step.inputs[1], edge, is_weighted, largest, spread))
        return found


def _fitted(seen: StepBackward, results: Gradients) -> dict[int, Tensor]:
    """The gradients that are wanted, by input."""
    return {
        position: seen.call.fitted(position, seen.parts[position], result)
        for position, result in enumerate(results[: len(seen.needs)])
        if result is not None and seen.needs[position]
    }

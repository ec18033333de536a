"""A region's backward pass, a slice at a time."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from comet_graph.runtime.bounds.probe import Probe, StepBackward
from comet_graph.runtime.kernels.base import Gradients, per_channel
from comet_graph.runtime.kernels.batch_norm import BatchNorm, scales_quickly
from comet_graph.runtime.regions.forward import Run
from comet_graph.runtime.regions.runner import StepRunner
from comet_graph.runtime.regions.slices import Collector, Rows, address, take
from comet_graph.runtime.storage.sources import Reader


class Backward:
    def __init__(self, run: Run, probe: Probe | None) -> None:
        self.run = run
        self.probe = probe
        self.shared_grads: dict[str, Tensor] = {}
        self.norm_sums: dict[StepRunner, Tensor] = {}  # per BatchNorm, its weight's and bias's gradients, stacked
        self.deferred: dict[StepRunner, bool] = {}
        self.borrowed: set[int] = set()  # addresses of the incoming gradients

    def gradients(self, incoming: Mapping[str, Tensor]) -> dict[str, Tensor]:
        run, region = self.run, self.run.region
        donors = [grad for name, grad in incoming.items() if name in region.private]
        collector = Collector(run.rows, donors, incoming.values())
        self.borrowed = {address(grad) for grad in incoming.values()}
        for rows in run.slices:
            collector.add(rows, self._slice(rows, incoming))
        results = collector.results | {name: collector.own(grad) for name, grad in self.shared_grads.items()}
        for call, sums in self.norm_sums.items():
            self._correct(call, sums, results)
        run.release_weights()
        if self.probe is not None:
            self.probe.see_weights({name: results[name] for name in region.shared if name in results})
        return results

    def _slice(self, rows: Rows, incoming: Mapping[str, Tensor]) -> dict[str, Tensor]:
        run = self.run
        grads = {name: grad if run.ragged else take(grad, rows) for name, grad in incoming.items()}
        reader = Reader(rows)
        for index in reversed(range(len(run.calls))):
            name = run.calls[index].step.output
            if name in grads:
                self._step(index, reader, grads.pop(name), grads)
            if name in run.sources:
                reader.cache.pop(run.sources[name], None)
        return grads

    def _step(self, index: int, reader: Reader, grad: Tensor, grads: dict[str, Tensor]) -> None:
        run, rows = self.run, reader.rows
        call, needs = run.calls[index], run.schedule.needs[index]
        step, kernel = call.step, call.kernel
        read = {position: run.sources[str(step.inputs[position])] for position in run.schedule.reads[index]}
        inputs = [
            call.prepare(position, reader.get(read[position])) if position in read
            else call.placeholder(position, rows, grad)
            for position in range(len(step.inputs))
        ]  # fmt: skip
        output_source = run.sources[step.output] if kernel.reads_output else None
        output = None if output_source is None else reader.get(output_source)
        corrected = isinstance(kernel, BatchNorm) and kernel.uses_batch and needs[0]
        if corrected and self._defers_gain(call, grad):
            results: Gradients = (grad, *kernel.backward(rows, grad, inputs, output, [False, True, True])[1:])
        else:
            results = kernel.backward(rows, grad, inputs, output, needs)
        if self.probe is not None:
            seen = StepBackward(call, reader, grad, inputs, output, needs, results, read, output_source)
            self.probe.see(seen, closely=rows in (run.slices[0], run.slices[len(run.slices) // 2]))
        if corrected:
            self.norm_sums[call] = torch.stack(
                [sums for sums in results[1:3] if sums is not None]
            ) + self.norm_sums.get(call, 0)
        for position, result in enumerate(results[: len(needs)]):
            if needs[position] and result is not None:
                self._accumulate(str(step.inputs[position]), call.fitted(position, rows, result), grads)

    def _defers_gain(self, call: StepRunner, grad: Tensor) -> bool:
        """Whether BatchNorm's second pass applies its gain too, which spares the first a trip through memory."""
        if call not in self.deferred:
            steps, name = self.run.region.steps, call.step.inputs[0]
            alone = sum(step.inputs.count(name) for step in steps) == 1
            # A gradient that is passed on unchanged keeps its memory from being reused.
            fresh = address(grad) not in self.borrowed
            self.deferred[call] = len(self.run.slices) > 1 and alone and fresh and scales_quickly(grad)
        return self.deferred[call]

    def _accumulate(self, name: str, grad: Tensor, grads: dict[str, Tensor]) -> None:
        if name not in self.run.shared:
            grads[name] = grads[name] + grad if name in grads else grad
        elif len(self.run.slices) == 1:
            self.shared_grads[name] = self.shared_grads[name] + grad if name in self.shared_grads else grad
        elif name in self.shared_grads:
            self.shared_grads[name].add_(grad)
        else:  # summed over slices in at least float32; autograd casts it back
            self.shared_grads[name] = grad.to(torch.promote_types(grad.dtype, torch.float32), copy=True)

    def _correct(self, call: StepRunner, sums: Tensor, results: Mapping[str, Tensor]) -> None:
        """BatchNorm's second pass: add the gradient that flows through the batch's statistics."""
        norm, name = call.kernel, str(call.step.inputs[0])
        assert isinstance(norm, BatchNorm)
        scale, offset = norm.correction(sums[0], sums[1])
        source = self.run.sources[name]
        for rows in reversed(self.run.slices):  # the last slices are still in cache, and the first are needed next
            target = results[name] if self.run.ragged else take(results[name], rows)
            through_statistics = source.affine(rows, norm.mean, scale, offset)
            if self.deferred[call]:
                torch.addcmul(through_statistics, target, per_channel(norm.gain, target), out=target)
            else:
                target.add_(through_statistics)
        if self.probe is not None:
            self.probe.see_correction(call, source, scale)


def traced_gradients(run: Run, tensors: Sequence[Tensor], incoming: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gradients that autograd can differentiate again, from a replay on the region's exact arguments."""
    # Views keep one argument's gradient from also following its path through another.
    arguments = {name: x.view_as(x) for name, x in zip(run.region.arguments, tensors, strict=True)}
    values = dict(arguments)
    for call in run.calls:
        inputs = call.prepared([None if name is None else values[name] for name in call.step.inputs])
        values[call.step.output] = call.kernel.trace((0, run.rows), inputs)
    run.release_weights()
    wanted = [name for name in arguments if name in run.schedule.flows]
    found = torch.autograd.grad(
        [values[name] for name in incoming],
        [arguments[name] for name in wanted],
        list(incoming.values()),
        create_graph=True,
        allow_unused=True,
    )
    return dict(zip(wanted, found, strict=True))

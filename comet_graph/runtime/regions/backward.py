"""A region's backward pass, a tile at a time."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from comet_graph.runtime.bounds.probe import Probe, StepBackward
from comet_graph.runtime.kernels.base import Gradients, channels_last, per_channel
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.kernels.weighted import Weighted
from comet_graph.runtime.regions.assembly import Collector, Pieces
from comet_graph.runtime.regions.chains import Chain
from comet_graph.runtime.regions.forward import Run
from comet_graph.runtime.regions.fused import FusedGradient
from comet_graph.runtime.regions.runner import StepRunner
from comet_graph.runtime.regions.slices import WHOLE, Part, address, empty_like, shape_of, take
from comet_graph.runtime.regions.tiling import Action, Tile
from comet_graph.runtime.storage.sources import Reader


class Backward:
    def __init__(self, run: Run, probe: Probe | None, needs: Sequence[Sequence[bool]] | None = None) -> None:
        """`needs` says by step which inputs get a gradient, if not all that the schedule says."""
        self.run = run
        self.probe = probe
        self.needs = run.schedule.needs if needs is None else needs
        self.shared_grads: dict[str, Tensor] = {}
        self.grads: dict[str, Tensor] = {}  # of values that aren't cut inside a sample, for the rows at hand
        self.pieces = {name: Pieces(axis) for name, axis in run.tiling.axes.items()}  # of those that are
        self.reached: dict[str, tuple[torch.dtype, torch.device]] = {}  # the values that get any gradient
        # Per norm and set of statistics: the gradients of its weight and its bias, stacked.
        self.norm_sums: dict[StepRunner, dict[int, Tensor]] = {}
        self.corrections: dict[StepRunner, Sequence[tuple[Tensor, Tensor]]] = {}  # of the norms inside the region
        self.fused: dict[int, FusedGradient] = {}  # by the index of each step in a chain
        self.chains: dict[str, FusedGradient] = {}  # the same, by their output
        self.gated_in: dict[
            FusedGradient, str
        ] = {}  # the result that holds a chain's gradient until its sums are whole
        if probe is not None:  # it looks at every step, and a second backward should round as this one does
            run.fused = {}
        self._fuse()

    def _fuse(self) -> None:
        run = self.run
        for index, fused in run.fused.items():
            chain = fused.chain
            if index != chain.norm or not (fused.reads_code and self.needs[index][0]):
                continue
            is_late = fused.norm.uses_batch and chain.input in run.region.inputs
            if is_late and chain.input not in chain.sole_reader_of:
                continue
            gradient = self.chains[chain.output] = FusedGradient(fused, run.sources.get(chain.output))
            self.fused.update(dict.fromkeys(chain.steps, gradient))
            if is_late:
                alone = chain.addend in run.region.inputs and chain.addend in chain.sole_reader_of
                self.gated_in[gradient] = str(chain.addend) if alone and self._reaches_addend(chain) else chain.input

    def _reaches_addend(self, chain: Chain) -> bool:
        return chain.add is not None and self.needs[chain.add][chain.addend_position]

    def gradients(self, incoming: Mapping[str, Tensor]) -> dict[str, Tensor]:
        run, region = self.run, self.run.region
        if run.schedule.needs_for_sums is not None:
            self._find_inner_corrections(incoming)
        donors = {name: grad for name, grad in incoming.items() if name in region.private}
        collector = Collector(run.tiling, donors, list(incoming.values()))
        self._sweep(incoming, collector)
        for gradient in self.chains.values():
            for position, grad in gradient.finish_sums():
                name = str(gradient.call.step.inputs[position])
                self.shared_grads[name] = self.shared_grads[name] + grad if name in self.shared_grads else grad
        results = collector.results | {name: collector.own(grad) for name, grad in self.shared_grads.items()}
        for gradient, name in self.gated_in.items():
            if gradient.sums:
                if name != (source := gradient.chain.input):
                    results[source] = collector.allocate(source, results[name])
                gradient.whole_input_gradient(results[name], results[source])
        for call, sums in self.norm_sums.items():
            self._correct(call, sums, results)
        run.release_weights()
        if self.probe is not None:
            self.probe.see_weights({name: results[name] for name in region.shared if name in results})
        return results

    def _find_inner_corrections(self, incoming: Mapping[str, Tensor]) -> None:
        """A norm whose input is never whole can't be corrected afterwards, so a first sweep finds its sums."""
        first = Backward(self.run, None, self.run.schedule.needs_for_sums)
        first._sweep(incoming, None)
        for gradient in first.chains.values():
            gradient.finish_sums()
        for call, sums in first.norm_sums.items():
            assert isinstance(call.kernel, LiveNorm)
            self.corrections[call] = call.kernel.corrections(sums)

    def _sweep(self, incoming: Mapping[str, Tensor], collector: Collector | None) -> None:
        if self.pieces:
            self._find_reached(incoming)
        for tile in reversed(self.run.tiling.tiles):
            found = self._tile(tile, incoming, collector)
            if collector is not None:
                collector.add(found, tile.unread_gradients)
            del found

    def _find_reached(self, incoming: Mapping[str, Tensor]) -> None:
        like = next(iter(incoming.values()))
        self.reached = {name: (grad.dtype, grad.device) for name, grad in incoming.items()}
        for call, needs in zip(reversed(self.run.calls), reversed(self.needs), strict=True):
            if call.step.output in self.reached:
                inputs = zip(call.step.inputs, call.dtypes, needs, strict=True)
                self.reached |= {str(name): (dtype, like.device) for name, dtype, need in inputs if need}

    def _tile(
        self, tile: Tile, incoming: Mapping[str, Tensor], collector: Collector | None
    ) -> dict[str, tuple[Part, Tensor]]:
        run, reader = self.run, Reader()
        for name, grad in incoming.items():
            if name in tile.parts:
                self._accumulate(name, tile.parts[name], take(grad, tile.parts[name]), is_fresh=False)
        for action in reversed(tile.actions):
            name = run.calls[action.index].step.output
            if action.index not in self.fused:
                self._step(action, reader, self._complete(name, action.part))
            elif name in self.chains:
                self._chain(self.chains[name], action.part, reader, collector)
            if name in run.sources:
                reader.cache.pop(run.sources[name], None)
        parts = {name: tile.parts[name] for name in run.region.inputs if name in tile.parts}
        for gradient, name in self.gated_in.items():
            if name != gradient.chain.input:
                parts.pop(gradient.chain.input, None)
        return {name: (part, grad) for name, part in parts.items() if (grad := self._complete(name, part)) is not None}

    def _chain(self, gradient: FusedGradient, part: Part, reader: Reader, collector: Collector | None) -> None:
        chain, holder = gradient.chain, self.gated_in.get(gradient)
        if (grad := self._complete(chain.output, part)) is not None:
            gradient.add_term(grad, False)
        if not gradient.terms:
            return
        del grad
        to_addend = self._reaches_addend(chain) and holder != chain.addend
        if collector is None:  # only the sums are wanted
            gated = gradient.gated(part, reader, None, is_wanted=to_addend)
        elif holder is None:
            gated = gradient.gated(part, reader, None)
            dx = gradient.input_gradient(part, gated, torch.empty_like(gated) if to_addend else gated)
            self._accumulate(chain.input, part, dx, is_fresh=True)
        else:
            placed = None
            if len(self.run.tiling.tiles) > 1 or not any(is_fresh for _, is_fresh in gradient.terms):
                placed = collector.place(holder, part, gradient.laid_out(part), self._pending_memory(gradient))
            gated = gradient.gated(part, reader, placed)
            if placed is None:
                self._accumulate(holder, part, gated, is_fresh=False)
        if to_addend:
            self._accumulate(str(chain.addend), part, gated, is_fresh=False)

    def _pending_memory(self, current: FusedGradient) -> set[int]:
        """The addresses of the gradients that other steps have yet to read."""
        terms = [grad for other in self.chains.values() if other is not current for grad, _ in other.terms]
        return set(map(address, (*self.grads.values(), *self.shared_grads.values(), *terms)))

    def _complete(self, name: str, part: Part) -> Tensor | None:
        """The gradient of a part whose readers have all had their turn."""
        grad = self.pieces[name].pop(part.span) if name in self.pieces else self.grads.pop(name, None)
        if grad is None and name in self.pieces and name in self.reached:  # rows that nothing read, as under a stride
            dtype, device = self.reached[name]
            grad = torch.zeros(shape_of(part, self.run.tiling.shapes[name]), dtype=dtype, device=device)
            grad = grad.contiguous(memory_format=channels_last(grad))
        return grad

    def _step(self, action: Action, reader: Reader, grad: Tensor | None) -> None:
        run, part = self.run, action.part
        call, needs = run.calls[action.index], self.needs[action.index]
        if grad is None or not any(needs):
            return
        step, kernel = call.step, call.kernel
        positions = run.schedule.reads[action.index]
        if needs is not run.schedule.needs[action.index]:
            positions = [position for position in positions if position in kernel.reads(needs)]
        read = {position: run.sources[str(step.inputs[position])] for position in positions}
        inputs = [
            call.prepare(position, reader.get(read[position], wanted)) if position in read
            else call.placeholder(position, wanted, grad)
            for position, wanted in enumerate(action.inputs)
        ]  # fmt: skip
        output_source = run.sources[step.output] if kernel.reads_output else None
        output = None if output_source is None else reader.get(output_source, part)
        if isinstance(kernel, LiveNorm) and kernel.uses_batch and needs[0]:
            results = self._through_norm(call, part, grad, inputs)
        else:
            results = kernel.backward(part, grad, inputs, output, needs)
        if self.probe is not None:
            seen = StepBackward(
                call, part, action.inputs, reader, grad, inputs, output, needs, results, read, output_source
            )
            self.probe.see(seen, closely=action.is_probed)
            if call in self.corrections and part == run.tiling.parts[step.output][0]:
                self.probe.see_correction(call, read[0], self.corrections[call])
        is_fresh = isinstance(kernel, Weighted)
        for position, result in enumerate(results[: len(needs)]):
            if needs[position] and result is not None:
                wanted = action.inputs[position]
                self._accumulate(str(step.inputs[position]), wanted, call.fitted(position, wanted, result), is_fresh)

    def _through_norm(self, call: StepRunner, part: Part, grad: Tensor, inputs: Sequence[Tensor]) -> Gradients:
        norm = call.kernel
        assert isinstance(norm, LiveNorm)
        place, only_sums = norm.place(part), self.needs is not self.run.schedule.needs
        dx, *sums = norm.backward(part, grad, inputs, None, [not only_sums, True, True])
        if call in self.corrections:
            assert dx is not None
            scale, offset = (per_channel(vector, dx) for vector in self.corrections[call][place])
            dx.add_(offset).addcmul_(inputs[0] - per_channel(norm.sets[place].mean, dx), scale)
        else:
            totals = self.norm_sums.setdefault(call, {})
            totals[place] = torch.stack(sums).add_(totals[place]) if place in totals else torch.stack(sums)  # type: ignore[arg-type]
        return () if only_sums else (dx, *sums)

    def _accumulate(self, name: str, part: Part, grad: Tensor, is_fresh: bool) -> None:
        tiling = self.run.tiling
        if name in self.pieces:
            self.pieces[name].items.append((part.span, grad, is_fresh))
        elif name in tiling.shared and len(tiling.tiles) > 1:
            self._add_over_tiles(self.shared_grads, name, part, grad, is_fresh)
        elif tiling.axes:
            self._add_over_tiles(self.grads, name, part, grad, is_fresh)
        elif name in self.chains:
            self.chains[name].add_term(grad, is_fresh)
        else:
            sums = self.shared_grads if name in tiling.shared else self.grads
            sums[name] = sums[name] + grad if name in sums else grad

    def _add_over_tiles(self, sums: dict[str, Tensor], name: str, part: Part, grad: Tensor, is_fresh: bool) -> None:
        """Weights are summed in at least float32, which autograd casts back."""
        inside = Part(None, part.axis, part.span)
        dtype = torch.promote_types(grad.dtype, torch.float32) if sums is self.shared_grads else grad.dtype
        if name in sums:
            take(sums[name], inside).add_(grad)
        elif part.axis is None:
            sums[name] = grad.to(dtype, copy=not is_fresh)
        else:
            sums[name] = empty_like(grad, shape_of(Part(part.rows), self.run.tiling.shapes[name]), dtype).zero_()
            take(sums[name], inside).copy_(grad)

    def _correct(self, call: StepRunner, sums: Mapping[int, Tensor], results: Mapping[str, Tensor]) -> None:
        """A norm's second pass: add the gradient that flows through its statistics."""
        norm, name = call.kernel, str(call.step.inputs[0])
        assert isinstance(norm, LiveNorm)
        corrections, source = norm.corrections(sums), self.run.sources[name]
        for part in self.run.tiling.parts[call.step.output]:
            target, place = take(results[name], part), norm.place(part)
            target.add_(source.affine(part, norm.sets[place].mean, *corrections[place]))
        if self.probe is not None:
            self.probe.see_correction(call, source, corrections)


def traced_gradients(run: Run, tensors: Sequence[Tensor], incoming: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gradients that autograd can differentiate again, from a replay on the region's exact arguments."""
    # Views keep one argument's gradient from also following its path through another.
    arguments = {name: x.view_as(x) for name, x in zip(run.region.arguments, tensors, strict=True)}
    values = dict(arguments)
    for call in run.calls:
        inputs = call.prepared([None if name is None else values[name] for name in call.step.inputs])
        values[call.step.output] = call.kernel.trace(WHOLE, inputs)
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

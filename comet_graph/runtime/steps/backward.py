"""A region's backward pass, a tile at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from comet_graph.runtime.bounds.probe import Probe, StepBackward
from comet_graph.runtime.kernels.base import Gradients, channels_last, per_channel
from comet_graph.runtime.kernels.layout import Slice
from comet_graph.runtime.kernels.norms import BatchNorm, LiveNorm
from comet_graph.runtime.runner import StepRunner
from comet_graph.runtime.steps.assembly import Collector, Pieces, Slices
from comet_graph.runtime.steps.chains import Chain
from comet_graph.runtime.steps.forward import Run
from comet_graph.runtime.steps.fused import FusedGradient, FusedNorm
from comet_graph.runtime.steps.script import Operand, Reversal
from comet_graph.runtime.steps.tiling import Tile
from comet_graph.runtime.storage.sources import Reader
from comet_graph.runtime.tiles import WHOLE, Part, address, empty_like, shape_of, take

_NARROW_TERMS = 4  # so few add about as much rounding in bfloat16 as they have already
_MOST_TERMS = 2**15  # elements that wait to be summed, for one weight


class Backward:
    def __init__(self, run: Run, probe: Probe | None, only_sums: bool = False) -> None:
        """With `only_sums`, it finds just the gradients that lead to the norms inside the region."""
        self.run = run
        self.probe = probe
        self.only_sums = only_sums
        self.needs = run.schedule.needs_for_sums or () if only_sums else run.schedule.needs
        self.shared_grads: dict[str, Tensor] = {}
        # The terms of short weights' gradients, and their type. One sum at the end saves a launch for each tile.
        self.short_terms: dict[tuple[str, torch.dtype], list[Tensor]] = {}
        self.fresh: set[str] = set()  # the gradients, here and above, whose memory nothing else sees
        self.grads: dict[str, Tensor] = {}  # of values that aren't cut inside a sample, for the rows at hand
        self.pieces = {name: Pieces(axis) for name, axis in run.tiling.axes.items()}  # of those that are
        self.slices: dict[str, Slices] = {}  # of values that are read in slices, as a fused projection's output is
        self.reached: dict[str, tuple[torch.dtype, torch.device]] = {}  # the values that get any gradient
        # Per norm and set of statistics: the gradients of its weight and its bias, stacked.
        self.norm_sums: dict[StepRunner, dict[int, Tensor]] = {}
        self.corrections: dict[StepRunner, Sequence[tuple[Tensor, Tensor]]] = {}  # of the norms inside the region
        self.fused: dict[int, FusedGradient] = {}  # by the index of each step in a chain
        self.chains: dict[str, FusedGradient] = {}  # the same, by their output
        # The result that holds a chain's gradient until its sums are whole.
        self.gated_in: dict[FusedGradient, str] = {}
        run.is_probed |= probe is not None  # a probe looks at every step, and a second backward must round alike
        if not run.is_probed:
            for chain in run.script.chains:
                self._fuse(run.fused[chain.norm])

    def _fuse(self, fused: FusedNorm) -> None:
        run, chain = self.run, fused.chain
        is_late = fused.norm.uses_batch and chain.input in run.region.inputs
        if not (fused.reads_code and self.needs[chain.norm][0]) or (
            is_late and chain.input not in chain.sole_reader_of
        ):
            return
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
        for (name, dtype), terms in self.short_terms.items():
            self._add(self.shared_grads, name, torch.stack(terms).sum(0, dtype=dtype), is_fresh=True)
        for gradient in self.chains.values():
            for position, grad in gradient.finish_sums():
                self._add(self.shared_grads, str(gradient.call.step.inputs[position]), grad, is_fresh=True)
        collector.adopt(self.shared_grads, self.fresh)
        results = collector.results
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
        first = Backward(self.run, None, only_sums=True)
        first._sweep(incoming, None)
        for gradient in first.chains.values():
            gradient.finish_sums()
        for call, sums in first.norm_sums.items():
            assert isinstance(call.kernel, LiveNorm)
            self.corrections[call] = call.kernel.corrections(sums)

    def _sweep(self, incoming: Mapping[str, Tensor], collector: Collector | None) -> None:
        if self.pieces:
            self._find_reached(incoming)
        script = self.run.script
        steps = script.backward_for_sums or () if self.only_sums else script.backward
        for tile, reversals in zip(reversed(script.tiling.tiles), steps, strict=True):
            found = self._tile(tile, reversals, incoming, collector)
            if collector is not None:
                collector.add(found, tile.unread_gradients, self.fresh)
            del found

    def _find_reached(self, incoming: Mapping[str, Tensor]) -> None:
        like = next(iter(incoming.values()))
        self.reached = {name: (grad.dtype, grad.device) for name, grad in incoming.items()}
        for call, needs in zip(reversed(self.run.calls), reversed(self.needs), strict=True):
            if call.step.output in self.reached:
                inputs = zip(call.step.inputs, call.dtypes, needs, strict=True)
                self.reached |= {str(name): (dtype, like.device) for name, dtype, need in inputs if need}

    def _tile(
        self, tile: Tile, reversals: Sequence[Reversal], incoming: Mapping[str, Tensor], collector: Collector | None
    ) -> dict[str, tuple[Part, Tensor]]:
        run, reader, parts = self.run, Reader(), tile.parts
        is_whole = len(run.tiling.tiles) == 1
        for name, grad in incoming.items():
            if name in parts:
                self._accumulate(name, parts[name], grad if is_whole else take(grad, parts[name]), is_fresh=False)
        for reversal in reversals:
            action, name = reversal.action, reversal.output
            if action.index not in self.fused:
                self._step(reversal, reader, self._complete(name, action.part))
            elif name in self.chains:
                self._chain(self.chains[name], action.part, reader, collector)
            if name in run.sources:
                reader.cache.pop(run.sources[name], None)
        for name in list(self.slices):
            self._join_slices(name)
        later = [gradient.chain.input for gradient, name in self.gated_in.items() if name != gradient.chain.input]
        found = {}
        for name in run.region.inputs:
            if name in parts and name not in later and (total := self._complete(name, parts[name])) is not None:
                found[name] = parts[name], total
        return found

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
                self._accumulate(holder, part, gated, is_fresh=not to_addend)
        if to_addend:
            self._accumulate(str(chain.addend), part, gated, is_fresh=False)

    def _pending_memory(self, current: FusedGradient) -> set[int]:
        """The addresses of the gradients that other steps have yet to read."""
        terms = [grad for other in self.chains.values() if other is not current for grad, _ in other.terms]
        return set(map(address, (*self.grads.values(), *self.shared_grads.values(), *terms)))

    def _complete(self, name: str, part: Part) -> Tensor | None:
        """The gradient of a part whose readers have all had their turn."""
        if name in self.slices:
            self._join_slices(name)
        grad = self.pieces[name].pop(part.span) if name in self.pieces else self.grads.pop(name, None)
        if grad is None and name in self.pieces and name in self.reached:  # rows that nothing read, as under a stride
            dtype, device = self.reached[name]
            grad = torch.zeros(shape_of(part, self.run.tiling.shapes[name]), dtype=dtype, device=device)
            grad = grad.contiguous(memory_format=channels_last(grad))
        return grad

    def _step(self, reversal: Reversal, reader: Reader, grad: Tensor | None) -> None:
        action, name, needs, reads, skips, targets = reversal
        if grad is None or not targets:
            return
        run, part = self.run, action.part
        call = run.calls[action.index]
        step, kernel = call.step, call.kernel
        if (
            isinstance(kernel, Slice)
            and part.axis != kernel.axis
            and targets[0].name not in run.shared
            and not self.probe
        ):
            return self._add_slice(kernel, call, targets[0], grad)
        inputs: list[Any] = [None] * len(needs)
        for position, source, wanted, _ in reads:
            inputs[position] = call.prepare(position, reader.get(run.sources[source], wanted))
        is_norm = isinstance(kernel, LiveNorm) and kernel.uses_batch and needs[0]
        for position, _, _, shape in () if is_norm else skips:  # a norm has its vectors in a table
            inputs[position] = call.placeholder(position, shape, grad)
        output_source = run.sources[name] if kernel.reads_output else None
        output = None if output_source is None else reader.get(output_source, part)
        if is_norm:
            results = self._through_norm(call, part, grad, inputs)
        else:
            results = kernel.backward(part, grad, inputs, output, needs)
        if self.probe is not None:
            read = {operand.position: run.sources[operand.name] for operand in reads}
            seen = StepBackward(
                call, part, action.inputs, reader, grad, inputs, output, needs, results, read, output_source
            )
            self.probe.see(seen, closely=action.is_probed)
            if call in self.corrections and part == run.tiling.parts[step.output][0]:
                self.probe.see_correction(call, read[0], self.corrections[call])
        is_fresh, is_whole = is_norm or name in run.script.layer_outputs, len(run.tiling.tiles) == 1
        for position, target, wanted, shape in targets:
            if position < len(results) and (result := results[position]) is not None:
                # A weight's sum over tiles is wide already, so a cast would only cost a launch.
                is_weight = target in run.shared
                if result.shape != shape or not (result.dtype is call.dtypes[position] or (is_weight and not is_whole)):
                    result = call.fitted(position, wanted, result)
                if is_weight and is_whole:
                    self._add(self.shared_grads, target, result, is_fresh)
                elif is_weight and _is_short(result, wanted, len(run.tiling.tiles)):
                    self.short_terms.setdefault((target, call.dtypes[position]), []).append(result)
                else:
                    self._accumulate(target, wanted, result, is_fresh)

    def _add_slice(self, kernel: Slice, call: StepRunner, target: Operand, grad: Tensor) -> None:
        """Each slice's own backward would make a whole gradient, mostly of zeros."""
        name, form = target.name, (target.part, kernel.axis)
        if name in self.slices and self.slices[name].form != form:
            self._join_slices(name)
        found = self.slices.setdefault(name, Slices(form, target.shape, call.strides, call.dtypes[0]))
        found.items.append((kernel.span(target.shape), grad))

    def _join_slices(self, name: str) -> None:
        found = self.slices.pop(name)
        self._accumulate(name, found.form[0], found.total(), is_fresh=True)

    def _through_norm(self, call: StepRunner, part: Part, grad: Tensor, inputs: Sequence[Tensor]) -> Gradients:
        norm, run, only_sums = call.kernel, self.run, self.only_sums
        assert isinstance(norm, LiveNorm)
        is_whole = len(run.tiling.tiles) == 1 and not (only_sums or run.is_probed)
        if is_whole and isinstance(norm, BatchNorm) and call not in self.corrections:
            return norm.whole_backward(grad, inputs[0])
        place = norm.place(part)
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
            self._add(self.shared_grads if name in tiling.shared else self.grads, name, grad, is_fresh)

    def _add(self, sums: dict[str, Tensor], name: str, grad: Tensor, is_fresh: bool) -> None:
        if name in sums:
            grad, is_fresh = sums[name] + grad, True
        sums[name] = grad
        if is_fresh:
            self.fresh.add(name)

    def _add_over_tiles(self, sums: dict[str, Tensor], name: str, part: Part, grad: Tensor, is_fresh: bool) -> None:
        """Weights are summed in at least float32, which autograd casts back, unless there are only a few terms."""
        inside = Part(None, part.axis, part.span)
        is_brief = grad.dtype is torch.bfloat16 and len(self.run.tiling.tiles) <= _NARROW_TERMS
        is_wide = sums is self.shared_grads and not is_brief
        dtype = torch.promote_types(grad.dtype, torch.float32) if is_wide else grad.dtype
        self.fresh.add(name)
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


def _is_short(grad: Tensor, part: Part, tiles: int) -> bool:
    """A view is left out, since it would hold its base or change with it."""
    is_own_vector = grad.dim() == 1 and part.axis is None and grad._base is None
    return is_own_vector and tiles > 2 and tiles * len(grad) <= _MOST_TERMS


def traced_gradients(run: Run, tensors: Sequence[Tensor], incoming: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Gradients by PyTorch's own formulas, which it can batch and differentiate, from the region's exact arguments."""
    with torch.enable_grad():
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
        create_graph=torch.is_grad_enabled(),
        allow_unused=True,
    )
    return dict(zip(wanted, found, strict=True))

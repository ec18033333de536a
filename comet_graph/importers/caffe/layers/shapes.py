"""Layers that move, select or reduce elements."""

import itertools
import math

import numpy as np
import onnx_ir as ir

from comet_graph.importers.caffe import schema
from comet_graph.importers.caffe.alignment import Axis, aligning_offsets
from comet_graph.importers.caffe.conversion import Step
from comet_graph.ir.builder import BATCH, Shape, describe, is_free


def split(step: Step) -> list[ir.Value]:
    return [step.x] * len(step.spec.top)


def concat(step: Step) -> ir.Value:
    settings = step.spec.concat_param
    axis = step.axis(settings.concat_dim if settings.HasField("concat_dim") else settings.axis)
    shapes = [step.shape(x) for x in step.bottoms]
    for shape in shapes:
        if len(shape) != len(shapes[0]) or _replaced(shape, axis, 1) != _replaced(shapes[0], axis, 1):
            raise step.misfit(
                f"its bottoms have shapes {describe(shapes[0])} and {describe(shape)}, which may differ only on axis "
                f"{axis}. Check the input shape and the layers before it."
            )
    total = sum(shape[axis] for shape in shapes)
    step.mixes([total])
    return step.node("Concat", step.bottoms, _replaced(shapes[0], axis, total), axis=axis)


def slice_(step: Step) -> list[ir.Value]:
    settings, parts = step.spec.slice_param, len(step.spec.top)
    axis = step.axis(settings.slice_dim if settings.HasField("slice_dim") else settings.axis)
    size = step.shape()[axis]
    step.mixes([size])
    if not settings.slice_point:
        if not _divides(parts, size):
            raise step.misfit(f"{describe(step.shape())} has no {parts} equal parts on axis {axis}. Give slice_point.")
        shapes = [_replaced(step.shape(), axis, size // parts)] * parts
        return step.nodes("Split", [step.x], shapes, axis=axis, num_outputs=parts)
    step.fixed([size])
    sizes = [end - start for start, end in itertools.pairwise([0, *settings.slice_point, size])]
    if len(sizes) != parts or min(sizes) < 1:
        raise step.misfit(
            f"slice_point is {list(settings.slice_point)}. Give {parts - 1} rising positions from 1 to {size - 1}."
        )
    shapes = [_replaced(step.shape(), axis, part) for part in sizes]
    return step.nodes("Split", [step.x, step.integers(sizes)], shapes, axis=axis)


def flatten(step: Step) -> ir.Value:
    settings, shape = step.spec.flatten_param, step.shape()
    start, end = step.axis(settings.axis), step.axis(settings.end_axis) + 1
    if start >= end:
        raise step.misfit("its end_axis comes before its axis. Correct one of them.")
    flat = (*shape[:start], math.prod(shape[start:end]), *shape[end:])
    return step.node("Flatten", [step.x], flat, axis=1) if start == 1 and len(flat) == 2 else step.reshape(step.x, flat)


def reshape(step: Step) -> ir.Value:
    settings, shape = step.spec.reshape_param, step.shape()
    start = settings.axis if settings.axis >= 0 else len(shape) + settings.axis + 1
    end = len(shape) if settings.num_axes == -1 else start + settings.num_axes
    dims = list(settings.shape.dim)
    misfit = step.misfit(
        f"its bottom, {describe(shape)}, cannot be reshaped to {dims[:32]} from axis {settings.axis}. "
        "Check the input shape; dim: 0 copies a size, and one dim: -1 takes the rest."
    )
    if not 0 <= start <= end <= len(shape) or len(dims) > 32 or 0 in dims[len(shape) - start :]:
        raise misfit
    if dims.count(-1) > 1 or not all(-1 <= dim < 2**31 for dim in dims):
        raise misfit
    target = [*shape[:start], *(dim or shape[axis] for axis, dim in enumerate(dims, start)), *shape[end:]]
    _free_written_batch(step, target)
    count, known = math.prod(shape), abs(math.prod(target))
    if -1 in target and _divides(known, count):
        target[target.index(-1)] = count // known
    if math.prod(target) != count:
        raise misfit
    return step.reshape(step.x, target)


def _free_written_batch(step: Step, target: list[int]) -> None:
    """Converters write `dim: 1` where they mean the batch. Read a multiple of the file's batch size that way."""
    if not target or target[0] < 0 or any(map(is_free, target)) or not any(map(is_free, step.shape()[:1])):
        return
    for batch in step.conversion.file_batches:
        if target[0] % batch == 0:
            target[0] = target[0] // batch * BATCH
            step.conversion.freed_a_batch |= target[0] != step.shape()[0]
            return
    raise step.misfit("it depends on the batch size.")


def tile(step: Step) -> ir.Value:
    settings, shape = step.spec.tile_param, step.shape()
    axis = step.axis(settings.axis)
    if settings.tiles < 1:
        raise step.layer.error("tiles is missing or less than 1. Give the number of copies.")
    step.mixes([shape[axis]])
    repeats = step.integers(_replaced((1,) * len(shape), axis, settings.tiles))
    return step.node("Tile", [step.x, repeats], _replaced(shape, axis, shape[axis] * settings.tiles))


def crop(step: Step) -> ir.Value:
    settings, shape, reference = step.spec.crop_param, step.shape(), step.shape(step.bottoms[1])
    first = step.axis(settings.axis)
    axes = range(first, len(shape))
    aligned = None if step.spec.HasField("crop_param") else aligning_offsets(*map(step.alignment, step.bottoms))
    offsets = list(settings.offset) or _unstated_offsets(step, aligned)
    offsets *= len(axes) if len(offsets) == 1 else 1
    if len(offsets) != len(axes):
        raise step.layer.error(f"give one offset, or one for each of the {len(axes)} axes that it crops.")
    ends = [offset + size for offset, size in zip(offsets, reference[first:], strict=False)]
    if len(reference) != len(shape) or any(end > size for end, size in zip(ends, shape[first:], strict=True)):
        raise step.misfit(
            f"{describe(shape)} cannot be cropped to {describe(reference)} at offsets {offsets}. "
            "Check the offsets and the input shape."
        )
    cuts = [(offsets[i], ends[i], axis) for i, axis in enumerate(axes) if reference[axis] != shape[axis]]
    step.fixed([shape[axis] for _, _, axis in cuts])
    bounds = [step.integers(column) for column in zip(*cuts, strict=True)]
    y = step.node("Slice" if cuts else "Identity", [step.x, *bounds], shape[:first] + reference[first:])
    return step.align(y, Axis.cropped, zip(aligned or ([0] * first + offsets)[2:]))


def _unstated_offsets(step: Step, aligned: list[int] | None) -> list[int]:
    if step.layer.block.field == "layers":  # only the forks have a Crop in the old format
        if aligned is None:
            raise step.layer.error("its bottoms cannot be lined up. Give it a crop_param with an offset.")
        return aligned
    if aligned and any(aligned):
        fields = " ".join(f"offset: {offset}" for offset in (aligned[:1] if len(set(aligned)) == 1 else aligned))
        step.note(
            "A Crop with no parameters starts at 0, as in Caffe 1.0, but the FCN and HED forks align it. If the net "
            f"was made for those, {step.spec.top[0]!r} is shifted until you add `crop_param {{ {fields} }}` to "
            "its layer"
        )
    return [0]


def permute(step: Step) -> ir.Value:
    order, shape = list(step.spec.permute_param.order), step.shape()
    if len(set(order)) < len(order) or max(order, default=0) >= len(shape):
        raise step.misfit(f"order is {order[:32]}. Name axes of {describe(shape)}, each at most once.")
    order += [axis for axis in range(len(shape)) if axis not in order]
    return step.node("Transpose", [step.x], tuple(shape[axis] for axis in order), perm=order)


def shuffle_channel(step: Step) -> ir.Value:
    groups, channels = step.spec.shuffle_channel_param.group, step.shape()[step.axis(1)]
    batch, _, *sizes = step.shape()
    if not groups or not _divides(groups, channels):
        raise step.misfit(f"group is {groups}. It must divide the channels of {describe(step.shape())}.")
    grouped = step.reshape(step.x, (batch, groups, channels // groups, *sizes))
    order = [0, 2, 1, *range(3, 3 + len(sizes))]
    swapped = step.node("Transpose", [grouped], (batch, channels // groups, groups, *sizes), perm=order)
    return step.reshape(swapped, step.shape())


def batch_reindex(step: Step) -> ir.Value:
    rows = step.bottoms[1]
    step.mixes([step.shape()[step.axis(0)]])
    if len(step.shape(rows)) != 1:
        raise step.misfit(f"its second bottom has shape {describe(step.shape(rows))}. Give it one axis.")
    indices = step.node("Cast", [rows], to=ir.DataType.INT64.value)
    return step.node("Gather", [step.x, indices], step.shape(rows) + step.shape()[1:], axis=0)


def reduction(step: Step) -> ir.Value:
    settings, shape = step.spec.reduction_param, step.shape()
    first = step.axis(settings.axis)
    step.mixes(shape[first:])
    operators = {"SUM": "ReduceSum", "ASUM": "ReduceL1", "SUMSQ": "ReduceSumSquare", "MEAN": "ReduceMean"}
    inputs = [step.x, step.integers(range(first, len(shape)))]
    y = step.node(operators[schema.choice(settings, "operation")], inputs, shape[:first], keepdims=0)
    return step.affine(y, settings.coeff)


def argmax(step: Step) -> ir.Value:
    settings, x, shape = step.spec.argmax_param, step.x, step.shape()
    has_axis, k = settings.HasField("axis"), settings.top_k
    axis = step.axis(settings.axis) if has_axis else 2
    if not has_axis:
        x = step.reshape(x, (shape[step.axis(0)], 1, math.prod(shape[1:])))
    size = step.shape(x)[axis]
    step.fixed([size])
    if not 1 <= k <= size:
        raise step.misfit(f"top_k is {k}. Give 1 to {size}.")
    values, indices = step.nodes("TopK", [x, step.integers([k])], [_replaced(step.shape(x), axis, k)] * 2, axis=axis)
    if has_axis and settings.out_max_val:
        return values
    y = step.node("Cast", [indices], to=ir.DataType.FLOAT.value)
    if has_axis:
        return y
    if settings.out_max_val:
        y = step.node("Concat", [y, values], (shape[0], 2, k), axis=1)
    return step.reshape(y, step.shape(y) + (1,) * (len(shape) - 3))


def constant(step: Step, shape: Shape, value: float, batched: ir.Value | None) -> ir.Value:
    """A constant DummyData top, with as many samples as `batched` if that is given."""
    step.check_size(shape)
    sizes = step.integers(shape if batched is None else shape[1:])
    if batched is not None:
        sizes = step.node("Concat", [step.node("Shape", [batched], (1,), end=1), sizes], (len(shape),), axis=0)
        shape = (BATCH, *shape[1:])
    return step.node("ConstantOfShape", [sizes], shape, value=ir.tensor(np.array([value], np.float32)))


def _replaced(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _divides(divisor: int, size: int) -> bool:
    """Whether it does at every batch size."""
    if is_free(divisor):
        return size % divisor == 0
    return all(part % divisor == 0 for part in divmod(size, BATCH))

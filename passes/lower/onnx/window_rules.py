"""Lowering rules for the operators that slide over spatial dimensions."""

import dataclasses
from typing import Any

import numpy as np
import onnx_ir as ir

from comet_graph.ir.editing import Editor, KernelNode
from comet_graph.ir.generic.attributes import keywords
from comet_graph.ir.queries import operands, optional_operand, rank, sizes
from comet_graph.runtime.operators.windows import Window, split_padding, window

# The resample kernel's attributes: their names in ONNX, and their defaults
_RESAMPLING = {
    "mode": ("mode", "nearest"),
    "coordinates": ("coordinate_transformation_mode", "half_pixel"),
    "rounding": ("nearest_mode", "round_prefer_floor"),
    "cubic": ("cubic_coeff_a", -0.75),
    "antialias": ("antialias", 0),
    "exclude_outside": ("exclude_outside", 0),
}


def _window(editor: Editor, node: ir.Node) -> Window | None:
    """None if the padding depends on a free dimension."""
    found, x = keywords(node), operands(node)[0]
    kernel = editor.shape(operands(node)[1], 2) if node.op_type == "Conv" else found["kernel_shape"]
    if not kernel or not 3 <= rank(x) <= 5:
        return None
    auto_pad, strides = found.get("auto_pad", "NOTSET"), found.get("strides")
    if auto_pad.startswith("SAME") and max(strides or [1]) > 1 and editor.shape(x, 2) is None:
        return None
    example = [a + b for a, b in sizes(x)[2:]]
    shape = window(example, kernel, strides, found.get("dilations"), found.get("pads"), auto_pad)
    return shape if min(shape.pads) >= 0 else None


def _geometry(shape: Window) -> dict:
    return {"stride": shape.strides, "padding": shape.pads, "dilation": shape.dilations}


def conv(editor: Editor, node: ir.Node) -> KernelNode | None:
    shape = _window(editor, node)
    if shape is None:
        return None
    return KernelNode("conv", node.inputs, _geometry(shape) | {"groups": keywords(node).get("group", 1)})


def conv_transpose(editor: Editor, node: ir.Node) -> KernelNode | None:
    """The kernel crops both ends of an axis alike, but for its output_padding. A slice crops the rest."""
    shape, y = _cropping(editor, node), node.outputs[0]
    if shape is None:
        return None
    even, extra, cuts = [], [], []
    for axis, (begin, end, stride) in enumerate(zip(shape.begins, shape.ends, shape.strides, strict=True), 2):
        even.append(begin if begin - end < stride else max(end, 0))
        extra.append(max(even[-1] - end, 0))
        if extra[-1] >= stride:
            return None
        cut: dict[str, Any] = {"axis": axis, "start": begin - even[-1], "stop": min(even[-1] - end, 0) or None}
        cuts += [cut] if cut["start"] or cut["stop"] else []
    attributes = {"padding": even * 2, "groups": keywords(node).get("group", 1), "output_padding": extra}
    kernel, uncut = KernelNode("conv_transpose", node.inputs, _geometry(shape) | attributes), list(sizes(y))
    for cut in cuts:
        uncut[cut["axis"]] = (0, uncut[cut["axis"]][1] + cut["start"] - (cut["stop"] or 0))
    for cut in cuts:
        kernel = KernelNode(
            "slice", [editor.insert(node, kernel.name, kernel.inputs, uncut, y, **kernel.attributes)], cut
        )
        uncut[cut["axis"]] = sizes(y)[cut["axis"]]
    return kernel


def _cropping(editor: Editor, node: ir.Node) -> Window | None:
    """What a transposed convolution crops from its full result. An output_padding makes the ends less, or negative."""
    found, (x, weight) = keywords(node), operands(node)[:2]
    kernel, auto_pad = editor.shape(weight, 2), found.get("auto_pad", "NOTSET")
    if not kernel or not 3 <= rank(x) <= 5 or ("output_shape" in found and editor.shape(x, 2) is None):
        return None
    pads = None if auto_pad == "VALID" else found.get("pads")
    shape = window([], kernel, found.get("strides"), found.get("dilations"), pads, "NOTSET")
    lengths = zip(sizes(x)[2:], sizes(node.outputs[0])[2:], shape.strides, shape.spans, strict=True)
    totals = [(before - 1) * stride + span - after for (_, before), (_, after), stride, span in lengths]
    begins = shape.begins
    if "output_shape" in found or auto_pad.startswith("SAME"):
        extra = found.get("output_padding", [0] * len(kernel))
        begins = split_padding([max(total + more, 0) for total, more in zip(totals, extra, strict=True)], auto_pad)[0]
    ends = [total - begin for total, begin in zip(totals, begins, strict=True)]
    return dataclasses.replace(shape, begins=begins, ends=ends) if min(begins) >= 0 else None


def max_pool(editor: Editor, node: ir.Node) -> KernelNode | None:
    shape, ceil_mode = _window(editor, node), keywords(node).get("ceil_mode", 0)
    if shape is None:
        return None
    if ceil_mode and not shape.suits_torch_pooling:
        # The kernel pads first, and would then keep a last window that starts in the padding.
        limits = zip(shape.ends, shape.strides, shape.spans, strict=True)
        if any(end and end + stride > span for end, stride, span in limits):
            return None
    return KernelNode("max_pool", node.inputs, {"kernel": shape.kernel, "ceil_mode": ceil_mode} | _geometry(shape))


def avg_pool(editor: Editor, node: ir.Node) -> KernelNode | None:
    shape, found, x = _window(editor, node), keywords(node), operands(node)[0]
    if shape is None or not shape.suits_torch_pooling or shape.spans != shape.kernel:
        return None
    if rank(x) == 5 and any(size < k for (_, size), k in zip(sizes(x)[2:], shape.kernel, strict=True)):
        return None  # torch's 3-D pooling ignores the padding in its size check
    flags = {name: found.get(name, 0) for name in ("ceil_mode", "count_include_pad")}
    return KernelNode("avg_pool", [x], {"kernel": shape.kernel, "stride": shape.strides, "padding": shape.pads} | flags)


def resize(editor: Editor, node: ir.Node) -> KernelNode | None:
    x, y = operands(node)[0], node.outputs[0]
    if not 3 <= rank(x) <= 5 or sizes(x)[:2] != sizes(y)[:2]:
        return None
    scales = _scales(editor, node)
    if scales is not None and scales[:2] != [1, 1]:
        return None
    return (scales and _interpolate(editor, node, scales)) or _resample(editor, node, scales)


def _resample(editor: Editor, node: ir.Node, scales: list[float] | None) -> KernelNode | None:
    found, x, target = keywords(node), operands(node)[0], optional_operand(node, 3)
    attributes = {ours: found.get(theirs, default) for ours, (theirs, default) in _RESAMPLING.items()}
    if attributes["coordinates"] == "tf_crop_and_resize":
        return None
    if target is None or sizes(target) == ((0, 0),):
        return KernelNode("resample", [x], attributes | {"scales": scales[2:]}) if scales else None
    spatial = list(range(2, rank(x)))
    axes = [axis % rank(x) for axis in found.get("axes", range(rank(x)))]
    if found.get("keep_aspect_ratio_policy", "stretch") != "stretch" or editor.depends_on_data(target):
        return None
    if not set(spatial) <= set(axes) or not editor.size(node.outputs[0], 1):
        return None
    # A kernel's geometry follows from its inputs' shapes, so the sizes arrive as those of an empty tensor.
    places = editor.new_constant(f"{target.name}/places", np.array([0, 0, *map(axes.index, spatial)], np.int64))
    kept = editor.new_constant(f"{target.name}/kept", np.array([axis > 1 for axis in range(rank(x))], np.int64))
    vector = [(0, rank(x))]
    wanted = editor.insert(node, "Gather", [target, places], vector, target)
    wanted = editor.insert(node, "Mul", [wanted, kept], vector, target)
    empty = editor.insert(node, "ConstantOfShape", [wanted], [(0, 0), (0, 0), *sizes(node.outputs[0])[2:]], x)
    return KernelNode("resample", [x, empty], attributes)


def _interpolate(editor: Editor, node: ir.Node, scales: list[float]) -> KernelNode | None:
    """The modes that torch has, which are the faster."""
    found, x = keywords(node), operands(node)[0]
    if found.get("antialias") or found.get("exclude_outside") or found.get("cubic_coeff_a", -0.75) != -0.75:
        return None
    # Whole factors are those for which torch and ONNX agree on sizes and positions at every input size.
    mode, coordinates = found.get("mode", "nearest"), found.get("coordinate_transformation_mode", "half_pixel")
    size = None
    if not all(scale >= 1 and scale.is_integer() for scale in scales):
        size = None if mode == "nearest" else _exact_size(editor, node, scales)
        if size is None:
            return None
    is_centred = coordinates in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
    if mode == "nearest":
        rounding = found.get("nearest_mode", "round_prefer_floor")
        floors = coordinates in ("asymmetric", "tf_half_pixel_for_nn") and rounding == "floor"
        name = "nearest" if floors or (is_centred and rounding.startswith("round")) else None
    elif is_centred or coordinates == "align_corners":
        names = {
            ("linear", 3): "linear",
            ("linear", 4): "bilinear",
            ("linear", 5): "trilinear",
            ("cubic", 4): "bicubic",
        }
        name = names.get((mode, rank(x)))
    else:
        name = None
    attributes = {"scales": scales[2:], "mode": name, "align_corners": int(coordinates == "align_corners")}
    return KernelNode("resize", [x], attributes | {"size": size}) if name else None


def _exact_size(editor: Editor, node: ir.Node, scales: list[float]) -> list[int] | None:
    """They also agree on interpolating between fixed sizes, where neither has anything to round."""
    before, after = editor.shape(operands(node)[0], 2), editor.shape(node.outputs[0], 2)
    if before is None or after is None or min(after) < 2:
        return None
    return after if [new / old for new, old in zip(after, before, strict=True)] == scales[2:] else None


def _scales(editor: Editor, node: ir.Node) -> list[float] | None:
    """The factor of every axis, if it is the same in every run."""
    found, x, y = keywords(node), operands(node)[0], node.outputs[0]
    given = editor.constant(optional_operand(node, 2))
    if given is not None and given.numel():
        by_axis = {axis % rank(x): s for axis, s in zip(found.get("axes", range(rank(x))), given.tolist(), strict=True)}
        return [by_axis.get(axis, 1.0) for axis in range(rank(x))]
    before, after = editor.shape(x, 1), editor.shape(y, 1)
    if before is None or after is None or sizes(x)[0] != sizes(y)[0]:
        return None
    if optional_operand(node, 3) is None or editor.depends_on_data(operands(node)[-1]):
        return None
    if found.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    return [1.0] + [new / old for new, old in zip(after, before, strict=True)]

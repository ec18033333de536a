"""Lowering rules for the operators that slide over spatial dimensions."""

import onnx_ir as ir

from comet_graph.ir.editing import Editor, KernelNode
from comet_graph.ir.generic.attributes import keywords
from comet_graph.ir.queries import operands, optional_operand, rank, sizes
from comet_graph.runtime.operators.windows import Window, window


def _window(editor: Editor, node: ir.Node) -> Window | None:
    """None if the padding depends on a free dimension."""
    found, x = keywords(node), operands(node)[0]
    kernel = editor.shape(operands(node)[1], 2) if node.op_type.startswith("Conv") else found["kernel_shape"]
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
    shape, found = _window(editor, node), keywords(node)
    if shape is None or "output_shape" in found or found.get("auto_pad", "").startswith("SAME"):
        return None
    # Cropping less at the end than at the beginning is what output_padding does.
    given = found.get("output_padding", [0] * len(shape.kernel))
    extra = [more + begin - end for more, begin, end in zip(given, shape.begins, shape.ends, strict=True)]
    if not all(0 <= more < stride for more, stride in zip(extra, shape.strides, strict=True)):
        return None
    attributes = {"padding": shape.begins * 2, "groups": found.get("group", 1), "output_padding": extra}
    return KernelNode("conv_transpose", node.inputs, _geometry(shape) | attributes)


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
    found, x = keywords(node), operands(node)[0]
    scales = _scales(editor, node)
    if scales is None or scales[:2] != [1, 1] or not 3 <= rank(x) <= 5:
        return None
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

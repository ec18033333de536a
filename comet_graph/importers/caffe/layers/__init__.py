"""The layer types that become ONNX nodes. docs/caffe.md's table is generated from this one."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from comet_graph.importers.caffe.conversion import Step
from comet_graph.importers.caffe.layers import elementwise, normalization, pooling, priors, resizing, shapes, weighted

_MANY = 2**31


class LayerType(NamedTuple):
    convert: Callable[[Step], ir.Value | list[ir.Value]]
    becomes: str
    remarks: str = ""
    bottoms: range = range(1, 2)


_ONE_OR_TWO, _TWO, _SEVERAL = range(1, 3), range(2, 3), range(1, _MANY)

LAYER_TYPES = {
    "AbsVal": LayerType(elementwise.same_as("Abs"), "Abs"),
    "ArgMax": LayerType(shapes.argmax, "TopK", "Ties may break differently"),
    "Axpy": LayerType(elementwise.axpy, "Mul, Add", "From SENet's fork", range(3, 4)),
    "BatchNorm": LayerType(normalization.batch_norm, "BatchNormalization", "Absorbs the Scale that follows it"),
    "BatchReindex": LayerType(shapes.batch_reindex, "Gather", bottoms=_TWO),
    "Bias": LayerType(weighted.bias, "Add", "Learned, or from a second bottom", _ONE_OR_TWO),
    "BNLL": LayerType(elementwise.same_as("Softplus"), "Softplus"),
    "Clip": LayerType(elementwise.clip, "Clip"),
    "Concat": LayerType(shapes.concat, "Concat", bottoms=_SEVERAL),
    "Convolution": LayerType(weighted.convolution, "Conv", "1-D to 3-D, with channels on axis 1", _SEVERAL),
    "ConvolutionDepthwise": LayerType(weighted.convolution, "Conv", "As DepthwiseConvolution", _SEVERAL),
    "Crop": LayerType(shapes.crop, "Slice", "See [forks](#forks) for one with no parameters", _TWO),
    "Deconvolution": LayerType(weighted.deconvolution, "ConvTranspose", "As Convolution", _SEVERAL),
    "DepthwiseConvolution": LayerType(
        weighted.convolution, "Conv", "From MobileNet's forks; `group` defaults to the channels", _SEVERAL
    ),
    "Dropout": LayerType(elementwise.dropout, "Dropout", "Also `scale_train`, from Faster R-CNN's fork"),
    "Eltwise": LayerType(elementwise.eltwise, "Add, Sub, Mul or Max", bottoms=range(2, _MANY)),
    "ELU": LayerType(elementwise.elu, "Elu"),
    "Embed": LayerType(weighted.embed, "Gather", "Indices are floats, as in Caffe"),
    "Exp": LayerType(elementwise.exp, "Exp"),
    "Flatten": LayerType(shapes.flatten, "Flatten or Reshape"),
    "Im2col": LayerType(weighted.im2col, "Conv"),
    "InnerProduct": LayerType(weighted.inner_product, "Gemm or MatMul"),
    "Interp": LayerType(resizing.interp, "Resize", "From DeepLab's and PSPNet's forks", _ONE_OR_TWO),
    "Log": LayerType(elementwise.log, "Log"),
    "LRN": LayerType(normalization.lrn, "LRN, or AveragePool and Pow", "Across or within channels"),
    "MVN": LayerType(normalization.mvn, "ReduceMean, Sub, Div"),
    "Normalize": LayerType(weighted.normalize, "ReduceMean, Pow, Mul", "From SSD's fork"),
    "Parameter": LayerType(weighted.parameter, "a parameter", bottoms=range(1)),
    "Permute": LayerType(shapes.permute, "Transpose", "From SSD's fork"),
    "Pooling": LayerType(
        pooling.pooling, "MaxPool or AveragePool", "`round_mode`, `ceil_mode` and a mask top; no `STOCHASTIC`"
    ),
    "Power": LayerType(elementwise.power, "Mul, Add, Pow"),
    "PReLU": LayerType(weighted.prelu, "PRelu"),
    "PriorBox": LayerType(priors.prior_box, "a constant", "From SSD's fork; one set for the whole batch", _ONE_OR_TWO),
    "Reduction": LayerType(shapes.reduction, "ReduceSum and its kin"),
    "ReLU": LayerType(elementwise.relu, "Relu or LeakyRelu"),
    "ReLU6": LayerType(elementwise.relu6, "Clip", "From MobileNet's forks"),
    "Reshape": LayerType(shapes.reshape, "Reshape"),
    "Scale": LayerType(weighted.scale, "Mul, Add", "Learned, or from a second bottom", _ONE_OR_TWO),
    "ShuffleChannel": LayerType(shapes.shuffle_channel, "Reshape, Transpose", "From ShuffleNet's fork"),
    "Sigmoid": LayerType(elementwise.same_as("Sigmoid"), "Sigmoid"),
    "Slice": LayerType(shapes.slice_, "Split"),
    "Softmax": LayerType(elementwise.softmax, "Softmax"),
    "Split": LayerType(shapes.split, "Identity"),
    "SPP": LayerType(pooling.spatial_pyramid, "pooling, Concat"),
    "Swish": LayerType(elementwise.swish, "Sigmoid, Mul"),
    "TanH": LayerType(elementwise.same_as("Tanh"), "Tanh"),
    "Threshold": LayerType(elementwise.threshold, "Greater"),
    "Tile": LayerType(shapes.tile, "Tile"),
    "Upsample": LayerType(resizing.upsample, "Resize or ScatterElements", "See [forks](#forks)", _ONE_OR_TWO),
}


def markdown_table() -> str:
    rows = [f"| {name} | {kind.becomes} | {kind.remarks} |" for name, kind in LAYER_TYPES.items()]
    return "\n".join(["| Layer | Becomes | Remarks |", "|---|---|---|", *rows])

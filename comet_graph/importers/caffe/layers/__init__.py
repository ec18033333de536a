"""The layer types that become ONNX nodes."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from comet_graph.importers.caffe.conversion import Step
from comet_graph.importers.caffe.layers import elementwise, normalization, pooling, priors, resizing, shapes, weighted

_MANY = 2**31


class LayerType(NamedTuple):
    convert: Callable[[Step], ir.Value | list[ir.Value]]
    bottoms: range = range(1, 2)


_ONE_OR_TWO, _TWO, _SEVERAL = range(1, 3), range(2, 3), range(1, _MANY)

LAYER_TYPES = {
    "AbsVal": LayerType(elementwise.same_as("Abs")),
    "ArgMax": LayerType(shapes.argmax),
    "Axpy": LayerType(elementwise.axpy, range(3, 4)),
    "BatchNorm": LayerType(normalization.batch_norm),
    "BatchReindex": LayerType(shapes.batch_reindex, _TWO),
    "Bias": LayerType(weighted.bias, _ONE_OR_TWO),
    "BNLL": LayerType(elementwise.same_as("Softplus")),
    "Clip": LayerType(elementwise.clip),
    "Concat": LayerType(shapes.concat, _SEVERAL),
    "Convolution": LayerType(weighted.convolution, _SEVERAL),
    "ConvolutionDepthwise": LayerType(weighted.convolution, _SEVERAL),
    "Crop": LayerType(shapes.crop, _TWO),
    "Deconvolution": LayerType(weighted.deconvolution, _SEVERAL),
    "DepthwiseConvolution": LayerType(weighted.convolution, _SEVERAL),
    "Dropout": LayerType(elementwise.dropout),
    "Eltwise": LayerType(elementwise.eltwise, range(2, _MANY)),
    "ELU": LayerType(elementwise.elu),
    "Embed": LayerType(weighted.embed),
    "Exp": LayerType(elementwise.exp),
    "Flatten": LayerType(shapes.flatten),
    "Im2col": LayerType(weighted.im2col),
    "InnerProduct": LayerType(weighted.inner_product),
    "Interp": LayerType(resizing.interp, _ONE_OR_TWO),
    "Log": LayerType(elementwise.log),
    "LRN": LayerType(normalization.lrn),
    "MVN": LayerType(normalization.mvn),
    "Normalize": LayerType(weighted.normalize),
    "Parameter": LayerType(weighted.parameter, range(1)),
    "Permute": LayerType(shapes.permute),
    "Pooling": LayerType(pooling.pooling),
    "Power": LayerType(elementwise.power),
    "PReLU": LayerType(weighted.prelu),
    "PriorBox": LayerType(priors.prior_box, _ONE_OR_TWO),
    "Reduction": LayerType(shapes.reduction),
    "ReLU": LayerType(elementwise.relu),
    "ReLU6": LayerType(elementwise.relu6),
    "Reshape": LayerType(shapes.reshape),
    "Scale": LayerType(weighted.scale, _ONE_OR_TWO),
    "ShuffleChannel": LayerType(shapes.shuffle_channel),
    "Sigmoid": LayerType(elementwise.same_as("Sigmoid")),
    "Slice": LayerType(shapes.slice_),
    "Softmax": LayerType(elementwise.softmax),
    "Split": LayerType(shapes.split),
    "SPP": LayerType(pooling.spatial_pyramid),
    "Swish": LayerType(elementwise.swish),
    "TanH": LayerType(elementwise.same_as("Tanh")),
    "Threshold": LayerType(elementwise.threshold),
    "Tile": LayerType(shapes.tile),
    "Upsample": LayerType(resizing.upsample, _ONE_OR_TWO),
}

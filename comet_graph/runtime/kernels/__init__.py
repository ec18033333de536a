"""Region kernels: operators with an explicit backward that run on a slice of the batch.

Generated models name these and their attributes, so entries may be added but never renamed.
"""

from collections.abc import Callable

from comet_graph.runtime.kernels import batch_norm, combining, gates, pooling, smooth, weighted
from comet_graph.runtime.kernels.base import Kernel

KERNELS: dict[str, Callable[..., Kernel]] = {
    "add": combining.Add,
    "attention": combining.Attention,
    "avg_pool": pooling.AvgPool,
    "batch_norm": batch_norm.BatchNorm,
    "clip": gates.Clip,
    "concat": combining.Concat,
    "conv": weighted.Conv,
    "conv_transpose": weighted.Conv,
    "drop_path": gates.DropPath,
    "dropout": gates.Dropout,
    "elu": smooth.Elu,
    "gelu": smooth.Gelu,
    "group_norm": smooth.GroupNorm,
    "hardsigmoid": smooth.HardSigmoid,
    "hardswish": smooth.HardSwish,
    "layer_norm": smooth.LayerNorm,
    "leaky_relu": gates.LeakyRelu,
    "linear": weighted.Linear,
    "lrn": smooth.LocalResponseNorm,
    "matmul": combining.MatMul,
    "max_pool": pooling.MaxPool,
    "mean": pooling.Mean,
    "mish": smooth.Mish,
    "mul": combining.Mul,
    "prelu": gates.PRelu,
    "relu": gates.Relu,
    "resize": pooling.Resize,
    "rms_norm": smooth.RmsNorm,
    "sigmoid": smooth.Sigmoid,
    "silu": smooth.Silu,
    "softmax": smooth.Softmax,
    "softplus": smooth.Softplus,
    "sub": combining.Sub,
    "tanh": smooth.Tanh,
    "transpose": combining.Transpose,
}

"""Small models for the tests of plan, verify, bench and study."""

import numpy as np
import onnx
from lowering_helpers import parse

RESIDUAL = """g (float[N,3,16,16] x) => (float[N,5] y) {
    c1 = Conv <pads=[1,1,1,1]> (x, w1)
    n1 = BatchNormalization (c1, scale, shift, mean, var)
    r1 = Relu (n1)
    p = MaxPool <kernel_shape=[2,2], strides=[2,2]> (r1)
    c2 = Conv <pads=[1,1,1,1]> (p, w2)
    r2 = Relu (c2)
    c3 = Conv <pads=[1,1,1,1]> (r2, w3)
    sum = Add (c3, p)
    r3 = Relu (sum)
    pooled = GlobalAveragePool (r3)
    flat = Flatten (pooled)
    y = Gemm <transB=1> (flat, w4)
}"""


def residual(path, renamed=None):
    """Writes a BatchNorm stem and one residual block. `renamed` maps values' names to others."""
    vectors = dict.fromkeys(("scale", "shift", "mean", "var"), (8,))
    model = parse(RESIDUAL, w1=(8, 3, 3, 3), w2=(8, 8, 3, 3), w3=(8, 8, 3, 3), w4=(5, 8), **vectors)
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        values = np.abs(values) + 0.5 if tensor.name in ("scale", "var") else values * 0.15
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, (renamed or {}).get(tensor.name, tensor.name)))
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [(renamed or {}).get(name, name) for name in names]
    return saved(model, path)


def saved(model, path):
    onnx.save(model, path)
    return path


def pictures(path, count=40):
    """Smooth pictures with labels, as an .npz file."""
    random = np.random.default_rng(0)
    x = random.normal(size=(count, 3, 16, 16)).cumsum(2).cumsum(3) / 8
    np.savez(path, x=x.astype("f"), y=np.arange(count) % 5)
    return path

"""Records Caffe's own answers for nets.txt in answers.npz. Run it in this folder with a Python that has pycaffe.

The committed answers come from BVLC Caffe 1.0 (conda-forge's `caffe` package, which needs Python 3.6).
"""

import tempfile
from pathlib import Path

import caffe
import numpy as np


def record(header, layers, folder):
    name, shape, *marks = header.split()
    source = f'layer {{ name: "data" type: "Input" top: "data" input_param {{ shape {{ dim: [{shape}] }} }} }}\n'
    text = ("" if "forward" in marks else "force_backward: true\n") + source + layers
    (folder / "net.prototxt").write_text(text)
    net = caffe.Net(str(folder / "net.prototxt"), caffe.TEST)
    random = np.random.RandomState(0)
    for layer in net.layers:
        for blob in layer.blobs:
            blob.data[...] = random.uniform(0.5 if layer.type == "BatchNorm" else -1, 2, blob.data.shape)
    net.save(str(folder / "net.caffemodel"))

    data, out = net.blobs["data"], net.blobs["out"]
    data.data[...] = random.standard_normal(data.data.shape)
    found = {"weights": np.fromfile(str(folder / "net.caffemodel"), np.uint8), "data": data.data.copy()}
    net._forward(0, len(net.layers) - 1)
    found["out"] = out.data.copy()
    if "forward" not in marks:
        out.diff[...] = random.standard_normal(out.data.shape)
        found["dout"] = out.diff.copy()
        net._backward(len(net.layers) - 1, 0)
        found["din"] = data.diff.copy()
    return {f"{name}:{key}": array for key, array in found.items()}


answers = {}
with tempfile.TemporaryDirectory() as folder:
    for case in Path("nets.txt").read_text().split("\n## ")[1:]:
        answers.update(record(*case.split("\n", 1), Path(folder)))
np.savez_compressed("answers.npz", **answers)

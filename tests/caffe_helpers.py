"""Shared by the Caffe tests: nets from text, onnxruntime as the runner, and a writer of weight files."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from comet_graph.importers import caffe

DATA = Path(__file__).parent / "data"


def source(shape):
    return f'layer {{ name: "data" type: "Input" top: "data" input_param {{ shape {{ dim: {list(shape)} }} }} }}\n'


def layer(kind, name, bottoms="data", fields="", top=None):
    wiring = "".join(f'bottom: "{bottom}" ' for bottom in bottoms.split())
    return f'layer {{ name: "{name}" type: "{kind}" {wiring}top: "{top or name}" {fields} }}\n'


def linear(name, bottom="data", outputs=3, fields="", filler='weight_filler { type: "xavier" }'):
    return layer("InnerProduct", name, bottom, f"{fields} inner_product_param {{ num_output: {outputs} {filler} }}")


def write(folder, content, name="net.prototxt"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_text(folder, text, **options):
    return caffe.read(write(folder, text), **options)


def run(model, *inputs):
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return session.run(None, {value.name: x for value, x in zip(model.graph.inputs, inputs, strict=True)})


def array(model, name):
    return model.graph.initializers[name].const_value.numpy()


def names(values):
    return [value.name for value in values]


def recorded_nets():
    """Each net of nets.txt by name: its prototxt and its marks."""
    nets = {}
    for case in (DATA / "caffe-layers" / "nets.txt").read_text().split("\n## ")[1:]:
        header, layers = case.split("\n", 1)
        name, shape, *marks = header.split()
        nets[name] = (source(map(int, shape.split(","))) + layers, marks)
    return nets


# Protobuf's wire format, written out so that these files don't depend on the importer's schema.


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, payload):
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def blob(numbers, legacy=False):
    numbers = np.asarray(numbers)
    data = _field(8, numbers.tobytes()) if numbers.dtype == np.float64 else _field(5, numbers.astype("<f4").tobytes())
    if not legacy:
        return _field(7, _field(1, b"".join(map(_varint, numbers.shape)))) + data
    sizes = (1,) * (4 - numbers.ndim) + numbers.shape
    return b"".join(_varint(axis << 3) + _varint(size) for axis, size in enumerate(sizes, 1)) + data


def caffemodel(layers, version=2):
    name_field, blob_field = {2: (1, 7), 1: (4, 6), 0: (1, 50)}[version]
    data = b""
    for name, arrays in layers.items():
        body = _field(name_field, name.encode()) + b"".join(_field(blob_field, blob(a, version < 2)) for a in arrays)
        data += _field(100, body) if version == 2 else _field(2, body if version == 1 else _field(1, body))
    return data

"""Small ONNX graphs from text, and onnxruntime's answers for them."""

import warnings

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch

from comet_graph.ir import annotations
from comet_graph.passes.pipeline import prepare


def parse(text, opset=17, producer="test", **weights):
    """A weight given as a tuple is a seeded random tensor of that shape. '__' in its name stands for a dot."""
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}, "local" : 1]>\n{text}')
    proto.producer_name = producer
    rng = np.random.default_rng(0)
    for name, given in weights.items():
        array = rng.standard_normal(given).astype(np.float32) if isinstance(given, tuple) else np.asarray(given)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name.replace("__", ".")))
    for node in proto.graph.node:
        node.input[:] = [name.replace("__", ".") for name in node.input]
        node.output[:] = [name.replace("__", ".") for name in node.output]
    return proto


def prepared(proto, **options):
    model = prepare(ir.from_proto(onnx.load_from_string(proto.SerializeToString())), **options)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    return model


def run(model, *inputs):
    proto = ir.to_proto(model) if isinstance(model, ir.Model) else model
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, {spec.name: x for spec, x in zip(session.get_inputs(), inputs, strict=True)})


def random(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def ones(*shape):
    return np.ones(shape, np.float32)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def roles(model):
    """The role of every floating-point initializer."""
    values = model.graph.initializers.items()
    return {name: annotations.role(value) for name, value in values if value.dtype.is_floating_point()}


def parameters(model):
    return {name for name, role in roles(model).items() if role == "parameter"}


def operators(model):
    return [node.op_type for node in model.graph]


def export(module, inputs, path, style):
    """`style` is the exporter ('script' or 'dynamo'), with '-default' for its folding default settings."""
    settings = {
        "script": {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False},
        "script-default": {"dynamo": False},
        "dynamo": {"dynamo": True, "optimize": False},
        "dynamo-default": {"dynamo": True},
    }
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, inputs, path, verbose=False, **settings[style])
    return path

"""Run prepared and lowered graphs node by node. The kernels are restated here in plain PyTorch."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
import torch.nn.functional as F

from comet_graph.ir import annotations, generic
from comet_graph.ir.queries import attributes_of
from comet_graph.passes.pipeline import lower, prepare
from comet_graph.runtime import operators


def spatial(name, x):
    return getattr(F, f"{name}{x.ndim - 2}d")


def pad(x, padding, value=0.0):
    pairs = list(zip(padding[: x.ndim - 2], padding[x.ndim - 2 :], strict=True))
    return F.pad(x, [n for pair in reversed(pairs) for n in pair], value=value)


def conv(x, w, b=None, *, stride, padding, dilation, groups):
    return spatial("conv", x)(pad(x, padding), w, b, stride, 0, dilation, groups)


def conv_transpose(x, w, b=None, *, stride, padding, dilation, groups, output_padding):
    return spatial("conv_transpose", x)(x, w, b, stride, padding[: x.ndim - 2], output_padding, groups, dilation)


def max_pool(x, *, kernel, stride, padding, dilation, ceil_mode):
    half = padding[: len(kernel)]
    if padding != half * 2 or any(2 * p > k for p, k in zip(half, kernel, strict=True)):
        x, half = pad(x, padding, -torch.inf), 0
    return spatial("max_pool", x)(x, kernel, stride, half, dilation, bool(ceil_mode))


def avg_pool(x, *, kernel, stride, padding, ceil_mode, count_include_pad):
    assert padding == padding[: len(kernel)] * 2
    return spatial("avg_pool", x)(x, kernel, stride, padding[: len(kernel)], bool(ceil_mode), bool(count_include_pad))


def attention(q, k, v, mask=None, *, scale, causal, dropout):
    assert q.ndim == 4 and (mask is None or not mask.requires_grad)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=bool(causal), scale=scale)


def resize(x, *, scales, mode, align_corners, size=None):
    return F.interpolate(x, size, None if size else scales, mode, None if mode == "nearest" else bool(align_corners))


def pad_all(x, *, padding, mode="constant", value=None):
    amounts = [padding[axis + side] for axis in reversed(range(x.ndim)) for side in (0, x.ndim)]
    return F.pad(x, amounts if mode == "constant" else amounts[:-4], mode, value)


def rotary(x, cos, sin, *, interleaved=0):
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return x * cos + torch.stack([-b, a], axis).flatten(-2) * sin


def linear_cross_entropy(x, w, b, labels, weight=None, *, transposed, **options):
    logits = F.linear(x, w.T if transposed else w, b).flatten(0, -2)
    loss = F.cross_entropy(logits, labels.flatten(), weight, **options)
    return loss.view(x.shape[:-1]) if loss.ndim else loss


def resample(x, like=None, *, coordinates, rounding, cubic, scales=None, **options):
    target = [torch.tensor(scales), None] if scales else [None, torch.tensor(like.shape[2:])]
    options |= {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding, "cubic_coeff_a": cubic}
    return operators.Resize(x, None, *target, axes=range(2, x.ndim), **options)


KERNELS = {
    **{function.__name__: function for function in (conv, conv_transpose, max_pool, avg_pool, attention, resize)},
    **{name: getattr(F, name) for name in ("relu", "sigmoid", "tanh", "silu", "hardswish", "softplus", "mish", "gelu")},
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "matmul", "softmax")},
    "pad": pad_all,
    "resample": resample,
    "rotary": rotary,
    "linear_cross_entropy": linear_cross_entropy,
    "reshape": lambda x, *, shape: x.reshape([x.shape[int(n)] if isinstance(n, str) else n for n in shape]),
    "slice": lambda x, *, axis, start, stop=None: x[(slice(None),) * axis + (slice(start, stop),)],
    "cast": lambda x, *, dtype: x.to(getattr(torch, dtype)),
    "affine": lambda x, *, scale, shift: x * scale + shift,
    "linear": lambda x, w, b=None, *, transposed: F.linear(x, w.T if transposed else w, b),
    "batch_norm": lambda x, w, b, mean, var, *, eps, momentum, frozen: F.batch_norm(x, mean, var, w, b, eps=eps),
    "layer_norm": lambda x, w=None, b=None, *, dims, eps: F.layer_norm(x, x.shape[-dims:], w, b, eps),
    "rms_norm": lambda x, w=None, *, dims, eps: F.rms_norm(x, x.shape[-dims:], w, eps),
    "group_norm": lambda x, w=None, b=None, *, groups, eps: F.group_norm(x, groups, w, b, eps),
    "lrn": F.local_response_norm,
    "leaky_relu": lambda x, *, alpha: F.leaky_relu(x, alpha),
    "elu": F.elu,
    "hardsigmoid": lambda x, *, alpha, beta: (alpha * x + beta).clamp(0, 1),
    "clip": lambda x, *, low, high: x.clamp(low, high),
    "prelu": lambda x, slope: torch.where(x > 0, x, slope * x),
    "mean": lambda x, *, axes, keepdims: x.mean(axes, bool(keepdims)),
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "transpose": lambda x, *, perm: x.permute(perm),
    "dropout": lambda x, *, ratio: x,
    "drop_path": lambda x, *, ratio, rescale: x,
}


def run(model, inputs):
    """The outputs, then the gradients of the inputs and the parameters."""
    graph = model.graph
    values = {value: torch.tensor(value.const_value.numpy()) for value in graph.initializers.values()}
    values.update({value: x.clone() for value, x in zip(graph.inputs, inputs, strict=True)})
    leaves = {
        value.name: x.requires_grad_()
        for value, x in values.items()
        if annotations.role(value) == "parameter" or (value.is_graph_input() and x.is_floating_point())
    }
    for node in graph:
        arguments = [values.get(value) if value is None else values[value] for value in node.inputs]
        if node.domain == annotations.KERNEL_DOMAIN:
            results = [KERNELS[node.op_type](*arguments, **attributes_of(node))]
        else:
            results = generic.evaluate(node, arguments)
        values.update(zip(node.outputs, results, strict=True))
    outputs = [values[value] for value in graph.outputs]
    sum((y * torch.arange(y.numel()).reshape(y.shape).cos()).sum() for y in outputs).backward()
    return [y.detach() for y in outputs], {name: x.grad for name, x in leaves.items()}


def parse(text, opset=18, **weights):
    """A model from ONNX's text syntax, with seeded weights of the given shapes."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    random = np.random.default_rng(0)
    for name, shape in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(size=shape).astype("f"), name))
    return model


def run_onnxruntime(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    feeds = {info.name: x.numpy() for info, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.tensor(y) for y in session.run(None, feeds)]


def lowered(proto, *inputs):
    """Lower a model, check its values against onnxruntime and its gradients against the unfused graph."""
    prepared = prepare(ir.from_proto(proto))
    before = ir.to_proto(prepared).SerializeToString()
    result = lower(prepared)
    assert ir.to_proto(prepared).SerializeToString() == before
    torch.manual_seed(0)
    inputs = inputs or [torch.randn(annotations.shape_at(value, 3)) for value in prepared.graph.inputs]
    outputs, gradients = run(result, inputs)
    torch.testing.assert_close(outputs, run_onnxruntime(ir.to_proto(prepared), inputs), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(gradients, run(prepared, inputs)[1], rtol=1e-3, atol=1e-3)
    assert [value.name for value in result.graph.outputs] == [value.name for value in prepared.graph.outputs]
    for node in result.graph:
        assert any(value.uses() or value.is_graph_output() for value in node.outputs), f"{node.name} is dead"
    return result


def names(model):
    return " ".join(node.op_type for node in model.graph)

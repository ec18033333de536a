"""Regions written by hand, step by step beside the PyTorch call that each step must equal."""

import random

import torch
import torch.nn.functional as F
from region_cases import Twin
from region_cases import force_tiles as force_tiles

from comet_graph.runtime import v1 as rt


class Chain:
    """One region in float64. The caller gets every value that no step reads."""

    def __init__(self, seed):
        self.draw, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.inputs, self.shared, self.values, self.steps = [], [], {}, []

    def given(self, tensor, shared=False):
        name = f"x{len(self.values)}"
        (self.shared if shared else self.inputs).append(name)
        self.values[name] = tensor
        return name

    def normal(self, *shape, shared=False, trained=True):
        tensor = torch.randn(shape, generator=self.generator, dtype=torch.float64)
        return self.given(tensor.requires_grad_(trained), shared)

    def weight(self, *shape):
        return self.normal(*shape, shared=True)

    def shape(self, name):
        return self.values[name].shape

    def add(self, kernel, inputs, function, /, **attributes):
        name = f"{kernel}{len(self.steps)}"
        self.values[name] = function(*(self.values.get(x) for x in inputs))
        self.steps.append(rt.Step(name, kernel, inputs, **attributes))
        return name

    def check(self, action="keep", tolerance=1e-8):
        """Every inner value gets `action`. Returns how many tiles each sample had."""
        edges = {step.output: rt.Edge(action, bound=1e-5, pinned=True) for step in self.steps}
        return self._compare(edges, self.values, 1e-8, tolerance)

    def check_fused(self):
        """In float32 and channels-last, on a settled step, with a code in its norm's terms for each norm's input."""
        edges = {step.output: rt.Edge("compress", bound=1e-5, pinned=True) for step in self.steps}
        edges |= {
            step.inputs[0]: rt.Edge("compress", "std", 1e-5, True) for step in self.steps if "norm" in step.kernel
        }
        narrow = {name: self.values[name].float() for name in (*self.inputs, *self.shared)}
        narrow |= {name: narrow[name].movedim(1, -1).contiguous().movedim(-1, 1) for name in self.inputs}
        return self._compare(edges, narrow, 1e-4, 2e-3)

    def _compare(self, actions, given, forward_tolerance, tolerance):
        read = {x for step in self.steps for x in step.inputs}
        outputs = [step.output for step in self.steps if step.output not in read]
        region = rt.Region(self.inputs, self.shared, outputs, self.steps)

        class Model(rt.Network):
            inputs = tuple(rt.Input(name, None) for name in region.arguments)
            edges, weight_roles, constants = actions, {}, {}
            policy = rt.Policy("fixed")

            def compute(self, tape, w, *tensors):
                return tape.run(region, *tensors)

        net = Model({})
        if given is not self.values:
            net._comet.noise.stop()
        found = net(*(given[name] for name in region.arguments))
        found, wanted = found if isinstance(found, tuple) else (found,), [self.values[name] for name in outputs]
        close = {"rtol": forward_tolerance, "atol": forward_tolerance, "equal_nan": True}
        torch.testing.assert_close([y.double() for y in found], wanted, **close)
        grads = [torch.randn(y.shape, generator=self.generator, dtype=y.dtype) for y in wanted]
        leaves = [self.values[name] for name in region.arguments if name in read and self.values[name].requires_grad]
        ours, plain = (torch.autograd.grad(ys, leaves, grads, retain_graph=True) for ys in (found, wanted))
        scale = max(float(grad.abs().max()) for grad in plain)
        torch.testing.assert_close(ours, plain, rtol=0, atol=tolerance * scale + 1e-12)
        return next(iter(region.tilings.values())).tiles_per_sample


def _each(chain, x, *choices):
    return [chain.draw.choice(choices) for _ in chain.shape(x)[2:]]


def _torch_order(begins, ends):
    return [amount for pair in zip(begins[::-1], ends[::-1], strict=True) for amount in pair]


def _layer(name, x):
    return getattr(F, name.format(x.dim() - 2))


def conv(chain, x):
    size, stride, dilation = _each(chain, x, 1, 2, 3, 4), _each(chain, x, 1, 1, 2, 3), _each(chain, x, 1, 1, 2)
    begins, ends = ([chain.draw.randrange(k + 1) for k in size] for _ in range(2))
    groups = chain.draw.choice([1, 2])

    def function(x, w, b):
        return _layer("conv{}d", x)(F.pad(x, _torch_order(begins, ends)), w, b, stride, 0, dilation, groups)

    weights = [chain.weight(2, chain.shape(x)[1] // groups, *size), chain.weight(2)]
    geometry = {"stride": stride, "padding": begins + ends, "dilation": dilation, "groups": groups}
    return chain.add("conv", [x, *weights], function, **geometry)


def conv_transpose(chain, x):
    size, stride, dilation = _each(chain, x, 1, 2, 3, 4), _each(chain, x, 1, 2, 3), _each(chain, x, 1, 1, 2)
    padding, extra = [chain.draw.randrange(k) for k in size], [chain.draw.randrange(s) for s in stride]

    def function(x, w, b):
        return _layer("conv_transpose{}d", x)(x, w, b, stride, padding, extra, 1, dilation)

    weights = [chain.weight(chain.shape(x)[1], 2, *size), chain.weight(2)]
    geometry = {"stride": stride, "padding": padding * 2, "dilation": dilation, "output_padding": extra}
    return chain.add("conv_transpose", [x, *weights], function, groups=1, **geometry)


def max_pool(chain, x):
    size, stride, dilation = _each(chain, x, 2, 3), _each(chain, x, 1, 2, 3), _each(chain, x, 1, 1, 2)
    ceil, begins = chain.draw.randrange(2), _each(chain, x, 0, 1)
    ends = begins if ceil else _each(chain, x, 0, 1)

    def function(x):
        padded = x if ceil else F.pad(x, _torch_order(begins, ends), value=-torch.inf)
        return _layer("max_pool{}d", x)(padded, size, stride, begins if ceil else 0, dilation, bool(ceil))

    geometry = {"kernel": size, "stride": stride, "padding": begins + ends, "dilation": dilation}
    return chain.add("max_pool", [x], function, ceil_mode=ceil, **geometry)


def avg_pool(chain, x):
    size, stride, padding = _each(chain, x, 2, 3), _each(chain, x, 1, 2, 3), _each(chain, x, 0, 1)
    ceil, counted = chain.draw.randrange(2), chain.draw.randrange(2)

    def function(x):
        return _layer("avg_pool{}d", x)(x, size, stride, padding, bool(ceil), bool(counted))

    geometry = {"kernel": size, "stride": stride, "padding": padding * 2}
    return chain.add("avg_pool", [x], function, ceil_mode=ceil, count_include_pad=counted, **geometry)


def resize(chain, x):
    smooth = {3: ["linear"], 4: ["bilinear", "bicubic"], 5: ["trilinear"]}[len(chain.shape(x))]
    mode = chain.draw.choice(["nearest", "nearest-exact", "area", *smooth, *smooth])
    corners = chain.draw.random() < 0.5 if mode in smooth else None
    scales = _each(chain, x, 0.5, 0.7, 1.0, 1.5, 2.0, 2.0)
    size = chain.draw.choice([None, [int(n * s) + 1 for n, s in zip(chain.shape(x)[2:], scales, strict=True)]])

    def function(x):
        return F.interpolate(x, size, None if size else scales, mode, corners)

    return chain.add("resize", [x], function, scales=scales, mode=mode, align_corners=int(bool(corners)), size=size)


def pad(chain, x):
    mode = chain.draw.choice(["constant", "reflect", "replicate", "circular"])
    begins, ends = _each(chain, x, 0, 1, 3), _each(chain, x, 0, 2, 3)
    value = 0.5 * (mode == "constant")

    def function(x):
        return F.pad(x, _torch_order(begins, ends), mode, value)

    return chain.add("pad", [x], function, padding=[0, 0, *begins, 0, 0, *ends], mode=mode, value=value)


def crop(chain, x):
    axis, start, stop = chain.draw.randrange(2, len(chain.shape(x))), *chain.draw.choice([(1, None), (2, -1), (0, -2)])
    index = (slice(None),) * axis + (slice(start, stop),)
    return chain.add("slice", [x], lambda x: x[index], axis=axis, start=start, stop=stop)


def residual(chain, x):
    """Two readers of one value, which reach differently far."""
    rank, channels, dilation = len(chain.shape(x)) - 2, chain.shape(x)[1], chain.draw.choice([1, 2])

    def function(x, w):
        return _layer("conv{}d", x)(x, w, padding=dilation, dilation=dilation)

    geometry = {"stride": [1] * rank, "padding": [dilation] * 2 * rank, "dilation": [dilation] * rank, "groups": 1}
    branch = chain.add("conv", [x, chain.weight(channels, channels, *[3] * rank)], function, **geometry)
    if chain.draw.random() < 0.5:
        return chain.add("add", [branch, x], torch.add)
    return chain.add("concat", [x, branch], lambda *parts: torch.cat(parts, 1), axis=1)


def activation(chain, x):
    if chain.draw.random() < 0.5:
        return chain.add("leaky_relu", [x], lambda x: F.leaky_relu(x, 0.25), alpha=0.25)
    return chain.add("silu", [x], F.silu)


def norm(chain, x):
    channels = chain.shape(x)[1]
    affine = [chain.weight(channels), chain.weight(channels)]
    if groups := chain.draw.choice([0, 1, channels]):
        return chain.add(
            "tiled_group_norm", [x, *affine], lambda x, w, b: F.group_norm(x, groups, w, b), groups=groups, eps=1e-5
        )
    return chain.add(
        "batch_norm", [x, *affine], lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
        eps=1e-5, momentum=0.1, frozen=0,
    )  # fmt: skip


WINDOWED = [conv, conv_transpose, max_pool, avg_pool, resize, pad, crop, residual]


def image(chain):
    sizes = [chain.draw.randrange(23, 40), *(chain.draw.randrange(7, 10) for _ in range(chain.draw.randrange(3)))]
    return chain.normal(chain.draw.choice([1, 1, 2]), 2, *sizes)


def random_unet(seed):
    """An ONNX graph and its plain twin, with odd sizes, skip connections and a choice of norm."""
    draw = random.Random(seed)
    rank = draw.choice([1, 2, 2, 3])
    twin = Twin((2, draw.choice([29, 33, 37]), *[5] * (rank - 1)), seed)

    def instance_norm(x):
        affine = [twin.weight(twin.examples[x].shape[1], shift=shift, scale=0.3) for shift in (1.0, 0.0)]
        return twin.add("InstanceNormalization", [x, *affine], lambda _, x, w, b: F.instance_norm(x, weight=w, bias=b))

    def leaky(x):
        return twin.unary("LeakyRelu", x, lambda x: F.leaky_relu(x, 0.125), alpha=0.125)

    normalise = draw.choice([twin.norm, instance_norm, lambda x: x])
    activate = draw.choice([twin.relu, leaky, lambda x: twin.unary("Gelu", x, F.gelu)])

    def layer(x, channels, **options):
        return activate(normalise(twin.conv(x, channels, **options)))

    def bottleneck(x):
        wide = normalise(twin.conv(layer(x, 2, size=1), twin.examples[x].shape[1], 1))
        return activate(twin.binary("Add", wide, x))

    def enlarged(x, sizes):
        if draw.random() < 0.5:
            weight, function = twin.weight(8, 4, *[3] * rank, scale=0.3), _layer("conv_transpose{}d", twin.examples[x])
            geometry = {"strides": [2] * rank, "pads": [1] * 2 * rank}
            return twin.add("ConvTranspose", [x, weight], lambda _, x, w: function(x, w, None, 2, 1), **geometry)
        mode, corners = {1: "linear", 2: "bilinear", 3: "trilinear"}[rank], "align_corners"
        options = {"mode": "linear", "coordinate_transformation_mode": corners, "axes": list(range(2, 2 + rank))}
        inputs = [x, "", "", twin.constant(list(sizes))]
        return twin.add("Resize", inputs, lambda _, x, *__: F.interpolate(x, sizes, None, mode, True), **options)

    x, skips = twin.pool(layer("x", 8), 3, 1) if draw.random() < 0.5 else layer("x", 8), []
    for _ in range(draw.choice([1, 2])):
        skips.append(x)
        x = layer(twin.pool(x), 8) if draw.random() < 0.5 else layer(x, 8, stride=2)
        x = bottleneck(x) if draw.random() < 0.5 else x
    for skip in reversed(skips):
        joined = [enlarged(x, twin.examples[skip].shape[2:]), skip]
        x = layer(twin.add("Concat", joined, lambda _, *parts: torch.cat(parts, 1), axis=1), 8)
    twin.outputs.append(twin.conv(x, 3, 1, bias=True))
    return twin

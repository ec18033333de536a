"""Each rule against the call that it lowers, over random arguments, types, layouts and sizes of values."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from captured_cases import check
from region_cases import tiny_slices  # noqa: F401

from comet_graph.passes.lower.captured import rules

ROUNDS = int(os.environ.get("COMET_TEST_ROUNDS", "6"))
CASES = {}


class Draw(random.Random):
    dtype = torch.float32

    def pick(self, *choices):
        return self.choice(choices)

    def flag(self):
        return self.random() < 0.5

    def each(self, count, low, high):
        return self.randint(low, high) if self.flag() else tuple(self.randint(low, high) for _ in range(count))

    def weight(self, *shape):
        return torch.randn(shape, dtype=self.dtype).requires_grad_(self.random() < 0.8)

    def tensor(self, *shape, scales=(1,)):
        order = self.sample(range(len(shape)), len(shape)) if self.flag() else range(len(shape))
        x = torch.empty_permuted(shape, list(order), dtype=self.dtype).normal_()
        return x.mul_(self.choice(scales)).requires_grad_()

    def image(self, count, channels=4, **options):
        return self.tensor(self.pick(1, 2, 3), channels, *(self.randint(7, 11) for _ in range(count)), **options)

    def extreme(self):
        x = self.image(self.pick(0, 1, 2), scales=(1e-20, 1, 3, 100, 1e6))
        x.data[0, :3] = torch.tensor([0.0, 6, -3]).view(3, *[1] * (x.dim() - 2))  # where derivatives jump
        return x


def case(*kernels):
    def register(make):
        CASES[make.__name__] = make, set(kernels)

    return register


def call(function, *args, **kwargs):
    """A function of the tensors among these arguments, followed by those tensors."""
    places = [i for i, x in enumerate(args) if torch.is_tensor(x)]
    rest = [None if i in places else x for i, x in enumerate(args)]

    def run(*tensors):
        given = dict(zip(places, tensors, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(rest)), **kwargs)

    return run, *(args[i] for i in places)


def _activation(name, kernel, **choices):
    def make(d):
        function = getattr(F, name) if hasattr(F, name) else getattr(torch, name)
        return call(function, d.extreme(), **{key: d.choice(values) for key, values in choices.items()})

    CASES[name] = make, {kernel}


for _name in ("relu", "silu", "mish", "hardswish", "sigmoid", "tanh"):
    _activation(_name, _name)
for _name in ("selu", "hardsigmoid", "logsigmoid", "softsign", "tanhshrink", "erf", "square"):
    _activation(_name, "function")
_activation("celu", "function", alpha=(0.3, 2.0))
_activation("softplus", "function", beta=(1, 0.5, 4), threshold=(20, 2))
_activation("elu", "elu", alpha=(1.0, 0.2))
_activation("gelu", "gelu", approximate=("none", "tanh"))
_activation("leaky_relu", "leaky_relu", negative_slope=(0, 0.01, -0.5, 1, 3))
_activation("hardtanh", "clip", min_val=(-3, 0.0), max_val=(0.5, 6))
_activation("relu6", "clip")


@case("prelu")
def prelu(d):
    return call(F.prelu, d.extreme(), d.weight(d.pick(1, 4)))


@case("softmax")
def softmax(d):
    x = d.image(1, scales=(1, 1e4))
    x.data[0, 0, 0] = -math.inf
    return call(d.pick(F.softmax, torch.softmax), x, d.randint(-3, 2), dtype=d.pick(None, None, torch.float64))


@case("add", "affine")
def sums(d):
    x = d.tensor(3, 3, 5)
    other = d.pick(
        2, -0.5, d.weight(), d.weight(5), d.weight(3, 1), d.weight(1, 3, 5), d.tensor(3, 3, 5), x.detach() > 0
    )
    if torch.is_tensor(other) and other.is_floating_point() and d.flag():
        other = other.detach().to(d.pick(torch.float64, torch.bfloat16))
    pair = d.sample([x, other], 2)
    if torch.is_tensor(pair[0]) and d.flag():
        return call(d.pick(torch.add, torch.sub), *pair, alpha=d.pick(1, -1, 2.5))
    return call(d.pick(lambda a, b: a + b, lambda a, b: a - b), *pair)


@case("mul")
def products(d):
    other = d.pick(0, 1e20, d.weight(), d.weight(3), d.weight(3, 1, 1), d.weight(2, 3, 3, 3), d.tensor(3, 3, 3))
    return call(lambda a, b: a * b, *d.sample([d.tensor(3, d.pick(1, 3), 3), other], 2))


@case("divide")
def quotients(d):
    return call(torch.div, d.extreme(), d.pick(3, -1e-9, 0.7, 0), **d.pick({}, {}, {}, {"rounding_mode": "floor"}))


@case("affine", "function")
def negated_powers(d):
    exponent = d.pick(2, 2.0, 3)
    return lambda x: -(x**exponent), d.image(1)


@case("mul")
def addcmul(d):
    tensors = d.sample([d.tensor(2, 3, 4), d.weight(4), d.tensor(2, 1, 4)], 3)
    return call(torch.addcmul, *tensors, value=d.pick(1, 1, 2))


@case("cast")
def conversions(d):
    convert = d.pick(
        torch.Tensor.double, torch.Tensor.float, torch.Tensor.contiguous, torch.clone,
        lambda x: x.to(torch.bfloat16), lambda x: x.to(memory_format=torch.channels_last),
        lambda x: x.to("cpu", copy=True),
    )  # fmt: skip
    return lambda x: (convert(y := x * 2), y), d.image(2)


@case("dropout")
def dropout(d):
    return call(F.dropout, d.image(d.pick(0, 2)), d.pick(0, 0.1, 0.5, 0.9, 1), d.pick(True, True, False))


@case("mul")
def channel_dropout(d):
    count = d.randint(1, 3)
    return call(getattr(F, f"dropout{count}d"), d.image(count), d.pick(0.3, 0.5, 1), d.pick(True, True, False))


@case("conv")
def conv(d):
    count, groups, padding = d.randint(1, 3), d.pick(1, 2, 4), d.pick("same", "valid", None, None)
    weight = d.weight(8, 4 // groups, *(d.randint(1, 4) for _ in range(count)))
    geometry = (1, padding) if padding else (d.each(count, 1, 3), d.each(count, 0, 4))
    x = d.image(count) if d.random() < 0.9 else d.image(count)[0]
    return call(
        getattr(F, f"conv{count}d"), x, weight, d.pick(None, d.weight(8)), *geometry, d.each(count, 1, 2), groups
    )


@case("conv_transpose")
def conv_transpose(d):
    count, groups = d.randint(1, 3), d.pick(1, 2)
    tensors = (
        d.image(count),
        d.weight(4, 3, *(d.randint(1, 4) for _ in range(count))),
        d.pick(None, d.weight(3 * groups)),
    )
    geometry = d.each(count, 1, 3), d.each(count, 0, 2), d.pick(0, 0, 1), groups, d.each(count, 1, 2)
    return call(getattr(F, f"conv_transpose{count}d"), *tensors, *geometry)


@case("linear")
def linear(d):
    x, bias = d.tensor(*d.pick((), (3,), (1, 9), (2, 3, 4)), 6), d.pick(None, d.weight(5), d.weight(5), d.weight(1))
    return call(F.linear, x, d.weight(5, 6), bias)


@case("linear")
def addmm(d):
    options = d.pick({}, {}, {"beta": 0.5}, {"alpha": 2})
    return call(torch.addmm, d.weight(*d.pick((5,), (5,), (3, 5))), d.tensor(3, 6), d.weight(6, 5), **options)


@case("matmul")
def matmul(d):
    return call(torch.matmul, d.tensor(2, 3, 7, 6), d.tensor(*d.pick((), (2, 3), (2, 3), (3,), (1, 3)), 6, 5))


@case("batch_norm")
def batch_norm(d):
    statistics = d.pick([None, None], [torch.randn(4, dtype=d.dtype), torch.rand(4, dtype=d.dtype) + 0.1])
    affine, training = [d.pick(None, d.weight(4)) for _ in range(2)], statistics[0] is None or d.flag()
    x = d.image(d.randint(1, 3), scales=(1e-6, 1, 1e6))
    return call(F.batch_norm, x, *statistics, *affine, training, d.pick(0.0, 0.1, 1.0), d.pick(1e-5, 0.1))


@case("tiled_group_norm")
def instance_norm(d):
    statistics = d.pick([None, None], [None, None], [torch.randn(4, dtype=d.dtype), torch.rand(4, dtype=d.dtype) + 0.1])
    affine, own = d.pick([None, None], [d.weight(4), d.weight(4)]), statistics[0] is None or d.flag()
    return call(F.instance_norm, d.image(d.randint(1, 3), scales=(1, 1e6)), *statistics, *affine, own, 0.3, 1e-3)


@case("tiled_group_norm")
def group_norm(d):
    affine = d.pick([None, None], [d.weight(8), None], [d.weight(8), d.weight(8)])
    return call(F.group_norm, d.image(d.randint(0, 3), 8, scales=(1, 1e6)), d.pick(1, 2), *affine, d.pick(1e-5, 0.1))


@case("layer_norm")
def layer_norm(d):
    x = d.image(2, scales=(1e-6, 1, 1e6))
    shape = x.shape[-d.randint(1, 4) :]
    return call(F.layer_norm, x, shape, *(d.pick(None, d.weight(*shape)) for _ in range(2)), d.pick(1e-5, 0.1))


@case("rms_norm")
def rms_norm(d):
    x = d.image(2, scales=(1e-6, 1, 1e6))
    shape = x.shape[-d.randint(1, 4) :]
    return call(F.rms_norm, x, shape, d.pick(None, d.weight(*shape)), d.pick(None, 0.1))


@case("lrn")
def local_response_norm(d):
    return call(F.local_response_norm, d.image(d.randint(1, 3)), d.randint(1, 4), 0.3, d.pick(0.75, 2), d.pick(1, 2.0))


@case("max_pool")
def max_pool(d):
    count = d.randint(1, 3)
    geometry = d.each(count, 2, 3), d.pick(None, d.each(count, 1, 3)), d.each(count, 0, 1), d.pick(1, 1, 2)
    return call(getattr(F, f"max_pool{count}d"), d.image(count), *geometry, ceil_mode=d.flag())


@case("avg_pool")
def avg_pool(d):
    count = d.randint(1, 3)
    geometry = d.each(count, 2, 3), d.each(count, 1, 3), d.each(count, 0, 1), d.flag(), d.flag()
    return call(getattr(F, f"avg_pool{count}d"), d.image(count), *geometry, *[d.pick(None, None, 2)] * (count > 1))


@case()
def adaptive_pool(d):
    count = d.randint(1, 3)
    pool = getattr(F, f"adaptive_{d.pick('avg', 'max')}_pool{count}d")
    return call(pool, d.tensor(2, 3, *[6] * count), d.pick(1, 1, d.each(count, 1, 6)))


@case("mean")
def mean(d):
    return call(torch.mean, d.image(2), d.pick(1, -1, (2, 3), [-1, 1], 0, None), keepdim=d.flag())


@case("resize")
def interpolate(d):
    count = d.randint(1, 3)
    smooth = [("linear",), ("bilinear", "bicubic"), ("trilinear",)][count - 1]
    options = {"mode": d.pick("nearest", "nearest-exact", "area", *smooth, *smooth)}
    if options["mode"] in smooth:
        options |= {"align_corners": d.pick(None, True, False), "antialias": count == 2 and d.random() < 0.2}
    factor = {
        "scale_factor": d.pick(2, 0.5, 1.7, (2.0, 3.0, 1.0)[:count]),
        "recompute_scale_factor": d.pick(None, True),
    }
    return call(F.interpolate, d.image(count), **options, **d.pick(factor, {"size": d.each(count, 1, 20)}))


@case("attention")
def attention(d):
    rows, heads, queries, keys = d.pick(1, 2), d.pick(4, 2, 1), d.pick(7, 9), d.pick(7, 9)
    shape = (*d.pick((), (1, 1), (rows, 1), (4,), (rows, 4)), d.pick(1, queries), keys)
    mask = d.pick(None, None, torch.rand(shape) > 0.7, d.weight(*shape), torch.full(shape, -1e9, dtype=d.dtype).triu(1))
    tensors = d.tensor(rows, 4, queries, 8), d.tensor(rows, heads, keys, 8), d.tensor(rows, heads, keys, d.pick(8, 3))
    options = {"scale": d.pick(None, 0.1, -1.0), "enable_gqa": heads == 2 or d.flag()}
    return call(F.scaled_dot_product_attention, *tensors, mask, d.pick(0, 0, 0.3), mask is None and d.flag(), **options)


@case("reshape")
def reshapes(d):
    change = d.pick(
        lambda x: x.flatten(2), lambda x: x.reshape(2, -1), lambda x: x.reshape(-1, 6),
        lambda x: x.unflatten(1, (2, 2)),
        lambda x: x.unsqueeze(-2), lambda x: x.squeeze(), lambda x: x.reshape(2, 6, 4), lambda x: x.expand(2, 4, 3, 6),
    )  # fmt: skip
    return lambda x: change(x.tanh()).sigmoid(), d.tensor(2, 4, 1, 6)


@case("transpose")
def transposes(d):
    order, a, b = [0, *d.sample([1, -2, 3], 3)], d.randint(-3, 3), d.randint(1, 3)
    change = d.pick(
        lambda x: x.permute(*order), lambda x: torch.permute(x, order), lambda x: x.transpose(a, b),
        lambda x: x.movedim(a, b), lambda x: x.mT,
    )  # fmt: skip
    return lambda x: change(x.tanh()).sigmoid(), d.image(2)


@case("slice")
def indices(d):
    choices = (slice(None), slice(1, None), slice(-3, -1), slice(None, 99), slice(None, None, 2), 0, -1, None)
    index = (d.pick(slice(None), slice(None), ..., 0), *(d.choice(choices) for _ in range(d.randint(1, 2))))
    return lambda x: x.tanh()[index].sigmoid(), d.image(2)


@case("slice")
def pieces(d):
    axis = d.pick(1, -1, 2, 0)
    split = d.pick(
        lambda x: x.split(2, axis), lambda x: torch.split(x, [1, x.shape[axis] - 1], dim=axis),
        lambda x: x.chunk(3, axis), lambda x: x.unbind(axis), lambda x: [x.narrow(axis, -2, 2), x.select(axis, -1)],
    )  # fmt: skip
    return lambda x: [piece.sigmoid() for piece in split(x.tanh())], d.tensor(2, 4, 5, 3)


@case("concat")
def cat(d):
    axis, others = (
        d.randint(-2, 2),
        [d.tensor(2, 3, 4), d.weight(2, 3, 4), torch.randn(2, 3, 4).double(), torch.empty(0)],
    )
    return lambda *xs: torch.cat(xs, axis), *d.sample([d.tensor(2, 3, 4), *d.sample(others, 2)], 3)


@case("pad")
def pad(d):
    count, mode = d.randint(1, 3), d.pick("constant", "constant", "reflect", "replicate", "circular")
    amounts = [d.randint(-1, 3) for _ in range(2 * (d.randint(1, count + 1) if mode == "constant" else count))]
    return call(F.pad, d.image(count), amounts, mode, d.pick(None, -2.5) if mode == "constant" else None)


@case("pixel_shuffle")
def pixel_shuffle(d):
    return call(F.pixel_shuffle, d.image(2, 36), d.randint(1, 3))


@case("linear_cross_entropy")
def vocabulary_loss(d):
    options = {
        "ignore_index": d.pick(-100, 3),
        "reduction": d.pick("mean", "sum", "none"),
        "label_smoothing": d.pick(0.0, 0.2),
    }
    labels, shifts, returns = torch.randint(20, (2, 9)), d.flag(), d.flag()
    labels[:, : d.pick(0, 3, 9)] = options["ignore_index"]
    classes = d.pick(None, torch.rand(20, dtype=d.dtype))

    def loss(x, weight, bias, labels, classes):
        returned = F.linear(x, weight, bias)
        logits = returned.to(d.dtype)
        if shifts:
            logits, labels = logits[..., :-1, :].contiguous(), labels[:, 1:]
        return F.cross_entropy(logits.reshape(-1, 20), labels.flatten(), classes, **options), [returned] * returns

    return call(loss, d.tensor(2, 9, 6, scales=(1, 30)), d.weight(20, 6), d.pick(None, d.weight(20)), labels, classes)


class Attending(torch.nn.Module):
    def __init__(self, d):
        super().__init__()
        options = {"dropout": d.pick(0.0, 0.0, 0.3), "bias": d.flag(), "add_zero_attn": d.random() < 0.1}
        self.layer = torch.nn.MultiheadAttention(8, 2, batch_first=d.flag(), dtype=d.dtype, **options)
        self.is_self, self.weighs = d.flag(), d.random() < 0.2
        causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
        self.mask = d.pick(None, None, causal, torch.randn(10, 5, 5, dtype=d.dtype))
        self.padding = (
            d.pick(None, torch.arange(5) > torch.arange(5)[:, None])
            if self.mask is None or self.mask is causal
            else None
        )
        self.is_causal = self.mask is causal and d.flag()

    def forward(self, x, other):
        x = x.tanh()
        key = x if self.is_self else other
        return self.layer(x, key, key, self.padding, self.weighs, self.mask, is_causal=self.is_causal)[0].sigmoid()


@case("attention")
def multi_head_attention(d):
    return Attending(d), d.tensor(5, 5, 8), d.tensor(5, 5, 8)


@pytest.mark.usefixtures("tiny_slices")
@pytest.mark.parametrize("name", CASES)
def test_a_lowered_call_is_the_original(name):
    make, wanted = CASES[name]
    seen = set()
    for seed in range(ROUNDS):
        draw = Draw(f"{name} {seed}")
        torch.manual_seed(seed)
        draw.dtype = torch.float64 if seed % 6 == 4 else torch.float32
        function, *inputs = make(draw)
        try:
            result = function(*(x.detach().clone().requires_grad_(x.requires_grad) for x in inputs))
        except (RuntimeError, IndexError):
            continue  # PyTorch refuses these arguments
        if torch.is_tensor(result) and not result.requires_grad:
            continue
        print("seed", seed)
        is_narrow = any(x.dtype == torch.bfloat16 for x in inputs)
        options = {"autocast": torch.bfloat16 if seed % 6 == 5 else None, "dynamic": seed % 6 == 3}
        seen.update(check(function, *inputs, tolerance=0.02 if is_narrow else 1e-4, **options).kernels)
    assert wanted <= seen


def test_every_rule_belongs_to_a_call_of_pytorchs():
    spaces = (torch, F, torch.Tensor, torch._C._nn)
    unknown = [name for name in rules._RULES if not any(hasattr(space, name) for space in spaces)]
    assert sorted(unknown) == ["", "getattr", "getitem", "packed_linear", "vocabulary_loss"]

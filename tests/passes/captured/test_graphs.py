"""Whole captured graphs: writes, aliases, modes, draws, patterns, names and symbolic sizes."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from captured_cases import Planned, assert_same, check, observe
from region_cases import tiny_slices  # noqa: F401
from torch import nn

pytestmark = pytest.mark.usefixtures("tiny_slices")


class Layers(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def image():
    return torch.randn(2, 4, 6, 6, requires_grad=True)


def residual(s, x):
    out = s.norm(s.a(x))
    out += x
    F.relu(out, inplace=True)
    return s.b(out)


def test_a_write_that_nothing_else_sees_stays_in_its_region():
    planned = check(Layers(residual), image())
    assert planned.kernels == ["conv", "batch_norm", "add", "relu", "conv"]


def write_through_a_view(s, x):
    y = s.a(x)
    y[:, :2].mul_(3)
    return s.b(y)


def view_sees_a_later_write(s, x):
    y = s.a(x)
    view = y.transpose(2, 3)
    y.relu_()
    return s.b(view), y


def write_after_a_read(s, x):
    y = s.a(x)
    z = s.b((y * 2).tanh())
    y[:, 0] = 1
    return z, s.b(y)


def filled_buffer(s, x):
    canvas = x.new_zeros(2, 4, 6, 6)
    canvas[:, :, 1:] = s.a(x)[:, :, 1:]
    return s.b(canvas)


def write_without_gradient(s, x):
    y = s.a(x)
    with torch.no_grad():
        y.mul_(2)
    return s.b(y)


def write_through_detach(s, x):
    y = s.a(x)
    y.detach().clamp_(min=0)
    return s.b(y)


def write_to_a_copy(s, x):
    y = s.a(x)
    return y.clone().relu_(), (y * 1).add_(1), y


def write_to_an_alias(s, x):
    y = s.a(x)
    F.dropout(y, training=False).float().mul_(2)
    return y


def write_of_another_type(s, x):
    y = s.a(x)
    y += x.double()
    return y.mul_(x > 0)


def write_to_a_weight(s, x):
    y = s.a(x)
    with torch.no_grad():
        s.b.weight.mul_(0.5)
    return s.b(y)


def shape_changed_in_place(s, x):
    y = s.a(x).tanh() * 2
    z = y + 1
    y.unsqueeze_(1).transpose_(1, 2)
    return y * 3, z


def result_into_out(s, x):
    y = s.a(x).detach() + 1
    z = s.b(y.tanh())
    torch.add(z.detach(), 1, out=y)
    return s.b(y) + z


def views_escape(s, x):
    y = s.a(x).relu()
    return y.flatten(2), y[:, 1:3], s.b(y), y.view(-1), x


def norm_called_twice(s, x):
    first, second = s.norm(s.b(s.b(s.a(x)).relu())), s.norm(x * 3)
    return first + second * s.norm.running_var.clone().view(-1, 1, 1)


def statistics_read_first(s, x):
    return s.a(s.a(s.a(s.a(x)))) - s.norm.running_mean.view(-1, 1, 1), s.norm(x + 1)


def results_unused(s, x):
    s.norm(s.a(x))
    F.dropout(s.b(x), 0.5)
    return s.a(x)


def draws_in_order(s, x):
    late = F.dropout(s.norm(s.a(s.b(x))), 0.5)
    noise = torch.rand_like(s.a(x))
    return late + F.dropout(x, 0.2) * noise, F.dropout2d(s.b(x)), F.dropout(s.a(x).transpose(1, 2))


def block_without_gradient(s, x):
    y = s.a(x)
    with torch.no_grad():
        target, z = s.b(y).sigmoid(), y.relu()
    return s.b(y) * target, F.max_pool2d(z, 2)


def block_with_autocast(s, x):
    y = s.a(x)
    with torch.autocast("cpu", torch.bfloat16):
        z = F.layer_norm(s.b(x), (6,)).softmax(1)
    return s.b(y), z > 2, z.detach() * 0


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def custom_function(s, x):
    return s.b(Reversed.apply(s.a(x).relu()))


def under_vmap(s, x):
    return torch.vmap(lambda row: (row * 2).tanh())(s.a(x))


def norm_of_a_transposed_value(s, x):
    return F.dropout(s.norm(s.a(x).transpose(2, 3)).relu())


@pytest.mark.parametrize(
    "function",
    [
        write_through_a_view, view_sees_a_later_write, write_after_a_read, filled_buffer, write_without_gradient,
        write_through_detach, write_to_a_copy, write_to_an_alias, write_of_another_type, write_to_a_weight,
        shape_changed_in_place, result_into_out, views_escape, norm_called_twice, statistics_read_first, results_unused,
        draws_in_order, block_without_gradient, block_with_autocast, custom_function, under_vmap,
        norm_of_a_transposed_value,
    ],
)  # fmt: skip
def test_a_graph_does_what_its_code_does(function):
    check(Layers(function), image())


def test_an_inner_result_has_its_whole_gradient():
    def both(s, x):
        features = s.a(x).relu()
        return features, s.b(features).sum()

    module, x = Layers(both), image()
    found = [torch.autograd.grad(score, features) for features, score in (module(x), Planned(module)(x))]
    torch.testing.assert_close(*found)


def untrained(layer, x):
    with torch.no_grad():
        return layer(x)


STEPS = [
    lambda s, a, b: s.a(a), lambda s, a, b: s.norm(a), lambda s, a, b: a.relu(), lambda s, a, b: a + b,
    lambda s, a, b: a * b, lambda s, a, b: a.add_(b), lambda s, a, b: a.mul_(0.5), lambda s, a, b: F.leaky_relu_(a),
    lambda s, a, b: a.transpose(2, 3), lambda s, a, b: a.contiguous(), lambda s, a, b: a.clone(),
    lambda s, a, b: a.flatten(2).reshape(a.shape), lambda s, a, b: F.dropout(a, 0.3), lambda s, a, b: a.detach(),
    lambda s, a, b: torch.cat([a[:, :1], b[:, 1:]], 1), lambda s, a, b: a.flip(1) + torch.rand_like(b),
    lambda s, a, b: (a[:, 1].zero_(), a)[1], lambda s, a, b: untrained(s.b, a), lambda s, a, b: a.sin(),
    lambda s, a, b: F.group_norm(a, 2), lambda s, a, b: F.max_pool2d(a, 3, 1, 1), lambda s, a, b: a.softmax(1),
    lambda s, a, b: F.interpolate(F.avg_pool2d(a, 2), scale_factor=2), lambda s, a, b: a @ b,
]  # fmt: skip


@pytest.mark.parametrize("seed", range(int(os.environ.get("COMET_TEST_ROUNDS", "12"))))
def test_random_programs(seed):
    draw = random.Random(seed)

    def run(s, x):
        values = [s.b(x)]
        for step, a, b in program:
            values.append(step(s, values[a], values[b]))
        return values[-1] + values[-2], values[len(values) // 2]

    program = []
    for _ in range(12):
        count = len(program) + 1
        program.append((draw.choice(STEPS), max(draw.randrange(count), draw.randrange(count)), draw.randrange(count)))
        try:
            sum(y.sum() for y in Layers(run)(image())).backward()
        except RuntimeError:  # plain PyTorch refuses that write
            program.pop()
    print([(STEPS.index(step), a, b) for step, a, b in program])
    check(Layers(run), image(), tolerance=1e-3)


def rms_norm(x, weight):
    wide = x.to(torch.float32)
    return weight * (x * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def tanh_gelu(x, weight):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def erf_gelu(x, weight):
    return x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))


def swish(x, weight):
    return torch.sigmoid(x) * x


def rotary(x, weight):
    return x * weight.cos() + torch.cat((-x[..., 3:], x[..., :3]), dim=-1) * weight.sin()


def flat_rows(x, weight):
    return torch.addmm(weight, x.view(-1, x.size(-1)), torch.outer(weight, weight)).view(*x.shape[:-1], 6)


def repeated_heads(x, weight):
    shared = x.detach().flip(1)[:, :2].clone()
    keys, values = (shared[:, :, None].expand(2, 2, 2, 6, 6).reshape(2, 4, 6, 6), shared.repeat_interleave(2, 1))
    return F.scaled_dot_product_attention(x, keys, values)


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (rms_norm, "rms_norm"), (tanh_gelu, "gelu"), (erf_gelu, "gelu"), (swish, "silu"), (rotary, "rotary"),
        (flat_rows, "linear"), (repeated_heads, "attention"),
    ],
)  # fmt: skip
def test_a_written_out_layer_is_one_kernel(function, kernel):
    x = (image() * torch.tensor([1e-4, 1, 5, 300]).view(4, 1, 1) ** (kernel != "attention")).detach().requires_grad_()
    planned = check(function, x, torch.randn(6, requires_grad=True))
    assert planned.kernels == [kernel]
    assert not {"expand", "repeat_interleave", "pow"} & set(planned.opaque)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 0.5 * x * (1.0 + torch.tanh(0.8 * (x + 0.044715 * x**3))),
        lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6),
        lambda x: x * torch.rsqrt(x[:, :1, :, :].expand(2, 4, 6, 6).pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda x: x * x.cos() + torch.cat((-x[..., :3], x[..., 3:]), dim=-1) * x.sin(),
        lambda x: x * (gate := x.sigmoid()) + gate,
    ],
)
def test_a_near_miss_is_no_pattern(function):
    assert not {"gelu", "rms_norm", "rotary", "silu"} & set(check(function, image()).kernels)


def widened_once(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize("function", [rms_norm, widened_once])
@pytest.mark.parametrize(("dtype", "kernels"), [(torch.bfloat16, []), (torch.float32, ["mul"])])
def test_an_rms_norm_takes_in_its_casts(function, dtype, kernels):
    x, weight = image().detach().bfloat16().requires_grad_(), torch.randn(6, dtype=dtype, requires_grad=True)
    planned = check(function, x, weight, tolerance=0.02)
    assert planned.kernels == ["narrow_rms_norm", *kernels] and planned(x, weight).equal(function(x, weight))


def test_a_layer_under_autocast_skips_a_cast_that_it_would_undo():
    def adapter(x, first, second):
        return F.linear(F.linear(x, first).float(), second)

    weights = [torch.randn(6, 6, requires_grad=True) for _ in range(2)]
    assert check(adapter, image(), *weights, autocast=torch.bfloat16).kernels == ["linear", "linear"]


def test_an_adapter_is_scaled_where_it_is_narrow():
    def adapter(x, down, up):
        return F.linear(F.linear(x, down), up) * 0.3

    weights = [torch.randn(shape, requires_grad=True) for shape in ((2, 6), (16, 2))]
    assert check(adapter, image(), *weights).kernels == ["linear", "affine", "linear"]


def test_logits_with_another_reader_exist():
    def head(x, weight, labels):
        logits = F.linear(x, weight)
        return F.cross_entropy(logits, labels), logits

    planned = check(head, torch.randn(5, 3, requires_grad=True), torch.randn(9, 3), torch.randint(9, (5,)))
    assert planned.kernels == ["linear"] and "head" in planned.opaque


def test_one_plan_serves_every_size_and_reading_a_size_makes_no_value_whole():
    def heads(s, x):
        y = s.a(x).relu()
        y = F.interpolate(y, size=(2 * y.size(2), 2 * y.shape[3]))
        rows, _, height, width = y.shape
        y = y.flatten(2).transpose(1, 2).reshape(rows, height * width, 2, 2)
        return y.tanh().mean(-1) + y.new_ones(height * width, 1)

    module = Layers(heads)
    planned = Planned(module, dynamic=True)
    for shape in ((2, 4, 5, 7), (3, 4, 9, 6)):
        x = [torch.randn(shape, requires_grad=True)]
        assert_same(observe(planned, x, [module.a.weight]), observe(module, x, [module.a.weight]), 1e-4)
    assert len(planned.plans) == planned.opaque.count("as_plain") == 1


def test_edges_are_named_after_their_submodule():
    module = nn.ModuleDict({"body": nn.Sequential(Layers(residual), Layers(residual))})
    planned = Planned(nn.Sequential(module["body"]), policy="fixed", error_bounds={"0.1.*": 0.5, "elsewhere*": 0.1})
    planned(image())
    edges = planned.plans[0].edges
    pinned = {name: edge.pinned for name, edge in edges.items() if edge.action == "compress"}
    assert pinned.items() >= {"0.0.a/conv": False, "0.0.b/conv": False, "0.1.a/conv": True}.items()

"""Regions against plain PyTorch: random graphs, and the ways people use a module."""

import copy
import gc
import pickle

import pytest
import torch
from region_cases import (
    Twin,
    distance,
    gradients,
    loss_of,
    random_network,
    resnet,
    squeeze_excite,
    tiny_slices,  # noqa: F401
    vgg,
)

import comet_graph
from comet_graph.runtime.kernels import cpu_convolution, smooth, weighted
from comet_graph.runtime.storage.sources import Source
from comet_graph.runtime.tiles import WHOLE

pytestmark = [pytest.mark.usefixtures("tiny_slices"), pytest.mark.filterwarnings("ignore:.*folded")]


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_match_plain_pytorch(tmp_path, seed):
    twin = random_network(seed)
    training = seed % 5 != 0
    plain, x = twin.plain().train(training), twin.batch(size=7)
    frozen = [name for index, (name, _) in enumerate(plain.named_parameters()) if seed % 3 == 0 and index % 4 < 2]
    for name in frozen:
        plain.get_parameter(name).requires_grad_(False)
    x.requires_grad_(seed % 2 == 0 or bool(frozen))
    original = x.detach().clone()

    def all_gradients(net):
        x.grad = None
        return gradients(net, x) | ({"x": x.grad} if x.requires_grad else {})

    wanted = all_gradients(plain)
    fine = {"policy": "noise", "error_bounds": {"*": 1e-5}}
    # The default gets one draw of noise on tiny tensors, before any bound has adapted.
    for options, tolerance, floor in (({"policy": "lossless"}, 1e-4, 0), (fine, 5e-3, 0), ({}, 0.5, 0.5)):
        net = twin.rewrite(tmp_path, **options).train(training)
        for name in frozen:
            net.get_parameter(name).requires_grad_(False)
        assert distance(all_gradients(net), wanted, floor) < tolerance, options
        torch.testing.assert_close(net.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-4)
    assert torch.equal(x, original)
    with torch.no_grad():
        torch.testing.assert_close(net.eval()(x), plain.eval()(x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("make", [resnet, vgg, squeeze_excite])
def test_dithered_gradients_are_unbiased(tmp_path, make):
    twin = make()
    net, x = twin.rewrite(tmp_path, error_bounds={"*": 0.1}), twin.batch()
    wanted = gradients(twin.plain(), x)
    draws = [gradients(net, x) for _ in range(25)]
    mean = {name: torch.stack([draw[name] for draw in draws]).mean(0) for name in wanted}
    assert distance(mean, wanted) < 0.4 * sum(distance(draw, wanted) for draw in draws) / len(draws)


@pytest.mark.parametrize("frozen", [(), ("w1", "w2")])
def test_wide_norms_match_plain_pytorch(tmp_path, frozen):
    """From 64 channels on, BatchNorm takes other paths. The last norm's input has a second reader."""
    twin = Twin((3, 6, 6))
    stem = twin.relu(twin.norm(twin.conv("x", 64)))
    block = twin.binary("Add", twin.norm(twin.conv(stem, 64)), twin.norm(twin.conv(stem, 64, 1)))
    fork = twin.conv(twin.relu(block), 64, 1)
    twin.head(twin.binary("Add", twin.relu(twin.norm(fork)), fork))
    x = twin.batch(size=7)
    for options, tolerance in (({"policy": "lossless"}, 1e-4), ({"error_bounds": {"*": 1e-4}}, 1e-3)):
        net, plain = twin.rewrite(tmp_path, **options), twin.plain()
        for name in frozen:
            net.get_parameter(name).requires_grad_(False)
            plain.get_parameter(name).requires_grad_(False)
        assert distance(gradients(net, x), gradients(plain, x)) < tolerance


@pytest.mark.parametrize("transposed", [0, 1])
def test_linear_layers_run_as_convolutions(monkeypatch, transposed):
    monkeypatch.setattr(cpu_convolution, "HAS_WIDE_VECTORS", True)
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((100, 3, 24), (40, 24), (40,)))
    grad, wanted = torch.randn(3, 100, 40), torch.nn.functional.linear(x.transpose(0, 1), weight, bias)
    kernel = weighted.Linear(transposed)
    inputs = [x.detach().transpose(0, 1), weight.detach().t() if transposed else weight.detach(), bias.detach()]
    dx, dw, db = kernel.backward(WHOLE, grad, inputs, None, [True] * 3)
    found = (kernel.compute(inputs), dx.transpose(0, 1), dw.t() if transposed else dw, db)
    torch.testing.assert_close(
        found, (wanted, *torch.autograd.grad(wanted, (x, weight, bias), grad)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("shape", [(3, 1, 6, 6), (1, 1, 6, 6, 6), (1, 4, 6, 6, 6)])
def test_grey_images_and_lone_volumes_stay_channels_last(shape):
    rank = len(shape) - 2
    x, weight = torch.randn(shape, requires_grad=True), torch.randn(8, shape[1], *[3] * rank, requires_grad=True)
    wanted = getattr(torch.nn.functional, f"conv{rank}d")(x, weight, padding=1)
    kernel, grad = weighted.Conv([1] * rank, [1] * 2 * rank, [1] * rank, 1), torch.randn_like(wanted)
    inputs = [kernel.arrange(position, tensor.detach()) for position, tensor in enumerate((x, weight))]
    y = kernel.compute(inputs)
    assert y.stride(1) == 1 or not torch.backends.mkldnn.is_available()
    found = (y, *kernel.backward(WHOLE, grad, inputs, None, [True, True])[:2])
    torch.testing.assert_close(found, (wanted, *torch.autograd.grad(wanted, (x, weight), grad)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("groups", [1, 4, 8])
def test_group_norm_in_channels_last_with_a_large_mean(groups):
    x = (torch.randn(3, 8, 9, 9) + 1000).contiguous(memory_format=torch.channels_last)
    inputs, grad = [x, torch.randn(8), torch.randn(8)], torch.randn_like(x)
    wide = [tensor.double().contiguous().requires_grad_() for tensor in inputs]
    wanted = torch.nn.functional.group_norm(wide[0], groups, *wide[1:])
    kernel = smooth.GroupNorm(groups, 1e-5)
    found = (kernel.compute(inputs), *kernel.backward(WHOLE, grad, inputs, None, [True] * 3))
    assert found[0].stride() == found[1].stride() == x.stride()
    expected = (wanted, *torch.autograd.grad(wanted, wide, grad.double()))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3, check_dtype=False)


def test_norm_weights_that_are_zero_tiny_or_negative(tmp_path):
    twin = resnet()
    twin.weights["w1"][:] = torch.tensor([0.0, -0.0, 0.0, 1e-20, -1e-6, -1.0, 1.0, 0.0])
    twin.weights["w2"][:] = torch.tensor([0.5, 0.5, -0.5, 0.5, 0.5, 0.3, 40.0, 0.0])
    x = twin.batch()
    # A constant channel ties in every pooling window, so compare with our own exact pass, which breaks ties alike.
    net = twin.rewrite(tmp_path, error_bounds={"*": 1e-4})
    with comet_graph.exact(net):
        wanted = gradients(net, x)
    assert distance(gradients(net, x), wanted) < 3e-3


def test_retain_graph_repeats_the_gradients_and_then_frees(tmp_path):
    twin = resnet()
    net = twin.rewrite(tmp_path)
    loss = loss_of(net(twin.batch()))
    first = torch.autograd.grad(loss, list(net.parameters()), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, list(net.parameters())), first, rtol=0, atol=0)
    assert not any(isinstance(item, Source) for item in _alive())
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def _alive():
    gc.collect()
    return [item for item in gc.get_objects() if type(item).__module__ == Source.__module__]


def test_nothing_waits_for_the_garbage_collector(tmp_path):
    twin = squeeze_excite()
    net, x = twin.rewrite(tmp_path), twin.batch()
    assert not _alive()
    gc.disable()
    try:
        for _ in range(7):
            gradients(net, x)
        net(x)
        assert not [item for item in gc.get_objects() if issubclass(type(item), Source)]
    finally:
        gc.enable()


def test_two_forwards_accumulation_and_a_smaller_last_batch(tmp_path):
    twin = resnet()
    found = []
    for net in (twin.rewrite(tmp_path, error_bounds={"*": 1e-3}), twin.plain()):
        (loss_of(net(twin.batch(0))) + loss_of(net(twin.batch(1)))).backward()
        loss_of(net(twin.batch(2, size=1))).backward()
        found.append({name: p.grad for name, p in net.named_parameters()})
    assert distance(*found) < 3e-3


def test_copies_are_independent_and_continue_alike(tmp_path):
    twin = resnet()
    net = twin.rewrite(tmp_path)
    for seed in range(3):
        gradients(net, twin.batch(seed))
    copies = [copy.deepcopy(net), pickle.loads(pickle.dumps(net))]
    wanted = gradients(net, twin.batch(3))
    for other in copies:
        assert not {p.data_ptr() for p in other.parameters()} & {p.data_ptr() for p in net.parameters()}
        assert distance(gradients(other, twin.batch(3)), wanted) == 0


def test_torchs_generator_is_left_alone(tmp_path):
    twin = squeeze_excite()
    net, x, before = twin.rewrite(tmp_path), twin.batch(), torch.get_rng_state()
    loss_of(net(x)).backward()
    assert torch.equal(torch.get_rng_state(), before)


def test_double_backward_works_under_exact_and_is_refused_otherwise(tmp_path):
    twin = resnet()

    def penalty_gradients(net):
        x = twin.batch().requires_grad_()
        (dx,) = torch.autograd.grad(loss_of(net(x)), x, create_graph=True)
        dx.square().sum().backward()
        return {name: p.grad for name, p in net.named_parameters() if p.dim() == 4}

    net = twin.rewrite(tmp_path)
    with pytest.raises(comet_graph.CometError, match=r"Double backward.*comet_graph\.exact"):
        penalty_gradients(net)
    with comet_graph.exact(net):
        assert distance(penalty_gradients(net), penalty_gradients(twin.plain())) < 1e-3


def test_changes_in_place_before_backward_are_caught(tmp_path):
    twin = resnet()
    net, x = twin.rewrite(tmp_path), twin.batch()
    loss = loss_of(net(x))
    x.zero_()
    with pytest.raises(comet_graph.CometError, match="'x' was changed in place"):
        loss.backward()
    loss = loss_of(net(twin.batch()))
    with torch.no_grad():
        net.w0.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("make", [resnet, squeeze_excite])
def test_autocast_is_as_close_to_float32_as_plain_autocast(tmp_path, make):
    twin = make()
    x, distances = twin.batch(), []
    wanted = gradients(twin.plain(), x)
    for net in (twin.rewrite(tmp_path, error_bounds={"*": 1e-3}), twin.plain()):
        with torch.autocast("cpu", torch.bfloat16):
            y = net(x)
        assert y.dtype == torch.bfloat16
        loss_of(y).backward()
        distances.append(distance({name: p.grad for name, p in net.named_parameters()}, wanted))
    assert distances[0] < 2 * distances[1] + 0.02


def test_float64_and_channels_last(tmp_path):
    twin = resnet()
    x = twin.batch().double().contiguous(memory_format=torch.channels_last)
    net = twin.rewrite(tmp_path, policy="lossless").to(torch.float64, memory_format=torch.channels_last)
    found, wanted = gradients(net, x), gradients(twin.plain().double(), x)
    torch.testing.assert_close(found, wanted, rtol=1e-7, atol=1e-9)


def test_wrong_inputs_are_named(tmp_path):
    net = resnet().rewrite(tmp_path)
    with pytest.raises(comet_graph.CometError, match=r"'x' has shape \[2, 4, 12, 12\].*\[batch, 3, 12, 12\]"):
        net(torch.zeros(2, 4, 12, 12))
    with pytest.raises(comet_graph.CometError, match="got 0 inputs"):
        net()

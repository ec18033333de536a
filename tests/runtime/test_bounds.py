"""The bound manager, judged by measured gradient error."""

import io
import json
import math

import pytest
import torch
from region_cases import Twin, distance, gradients, loss_of, resnet, squeeze_excite, vgg

import comet_graph
from comet_graph.runtime.bounds.allocation import allocate
from comet_graph.runtime.bounds.findings import Term
from comet_graph.runtime.bounds.probe import Probe
from comet_graph.runtime.network import manager_of
from comet_graph.runtime.storage.bound import LOOSEST, TIGHTEST, Bound

pytestmark = pytest.mark.filterwarnings("ignore:.*folded")


def bounds(net):
    return {edge.name: edge.bound for edge in comet_graph.report(net) if edge.bound is not None}


def classify(net, twin, seed, size=16, scale=1.0):
    labels = torch.randint(5, (size,), generator=torch.Generator().manual_seed(seed))
    (scale * torch.nn.functional.cross_entropy(net(twin.batch(seed, size)), labels)).backward()


def class_gradients(net, twin, seed, **options):
    net.zero_grad()
    classify(net, twin, seed, **options)
    return {name: p.grad for name, p in net.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("share", [0.01, 0.1])
@pytest.mark.parametrize("make", [resnet, vgg, squeeze_excite])
def test_noise_policy_meets_its_share(tmp_path, make, share):
    twin = make()
    net, plain = twin.rewrite(tmp_path, noise_share=share), twin.plain()
    pairs = [(class_gradients(net, twin, seed), class_gradients(plain, twin, seed)) for seed in range(16)][6:]
    shares = []
    for name, p in plain.named_parameters():
        error = sum((lossy[name] - exact[name]).square().sum() for lossy, exact in pairs) / len(pairs)
        shares += [error / torch.stack([exact[name] for _, exact in pairs]).var(0).sum()] if p.dim() == 4 else []
    was_tightened = bool(manager_of(net).audits.limits)  # for a vector, which leaves the filters less noisy
    assert share / (20 if was_tightened else 10) < max(shares) < 2.5 * share
    predicted = max(edge.predicted_noise or 0 for edge in comet_graph.report(net))
    assert (0.5 if was_tightened else 0.95) < predicted / share < 1.05


def test_a_norm_before_a_depthwise_layer_meets_its_share(tmp_path):
    """The second norm undoes the first one's scale, so with a small β that scale's gradient is small too."""
    twin = Twin((3, 12, 12))
    x = twin.relu(twin.norm(twin.conv("x", 8)))
    twin.head(twin.conv(twin.relu(twin.norm(twin.conv(x, 8, groups=8))), 8, 1))
    twin.weights["w1"][:], twin.weights["w2"][:] = 1.0, 0.1
    shares = []
    for dither in range(3):  # eight numbers vary a lot
        torch.manual_seed(dither)
        net, plain = twin.rewrite(tmp_path), twin.plain()
        pairs = [[class_gradients(side, twin, seed)["w1"] for side in (net, plain)] for seed in range(16)][6:]
        lossy, exact = map(torch.stack, zip(*pairs, strict=True))
        shares.append((lossy - exact).square().mean(0).sum() / exact.var(0).sum())
    assert sum(shares) / 3 < 0.07


def test_allocation_favours_the_larger_edge_and_meets_every_limit():
    shares = {Term("w", "large"): 1.0, Term("w", "small"): 1.0, Term("v", "small"): 0.01}
    start = dict.fromkeys(["large", "small"], Bound(0.1))
    found = allocate(shares, {"large": 900, "small": 100}, start, set(start), 0.03)
    assert [found[name].value ** 2 for name in start] == pytest.approx([0.027, 0.003], rel=1e-3)


def test_a_hopeless_edge_leaves_room_for_the_others():
    shares = {Term("w", "hopeless"): 1e12, Term("w", "ordinary"): 1.0}
    start = dict.fromkeys(["hopeless", "ordinary"], Bound(0.1))
    found = allocate(shares, dict.fromkeys(start, 100), start, set(start), 0.03)
    assert found["hopeless"].value == pytest.approx(TIGHTEST)
    assert found["ordinary"].value > 0.1


def test_loss_scale_and_overflow_leave_the_bounds_alone(tmp_path):
    twin = resnet()
    clean, unscaled, scaled = (twin.rewrite(tmp_path) for _ in range(3))
    for net in [unscaled, scaled] * 3:
        class_gradients(net, twin, 0, scale=math.inf)
    assert set(bounds(scaled).values()) == {0.1}
    for seed in range(5):
        for net in (clean, unscaled, scaled):
            class_gradients(net, twin, seed, scale=2.0**16 if net is scaled else 1.0)
    assert bounds(scaled) == pytest.approx(bounds(unscaled), rel=0.01)
    assert bounds(scaled) == pytest.approx(bounds(clean), rel=0.25)  # the extra steps change the dither


@pytest.mark.parametrize("policy", ["noise", "comet"])
@pytest.mark.parametrize("case", ["repeated", "zeros", "single", "no gradient", "frozen"])
def test_bounds_stay_usable(tmp_path, policy, case):
    twin = vgg() if case == "zeros" else resnet()
    if case == "zeros":
        twin.weights["w1"].fill_(-100)
    net = twin.rewrite(tmp_path, policy=policy, freeze=["w0", "w1", "w5"] if case == "frozen" else ())
    optimizer = torch.optim.SGD(net.parameters(), 0.0, momentum=0.9)
    comet_graph.attach(net, optimizer)
    for step in range(6):
        seed, scale = step * (case != "repeated"), float(case != "no gradient")
        found = class_gradients(net, twin, seed, size=1 if case == "single" else 8, scale=scale)
        optimizer.step()
    assert all(grad.isfinite().all() for grad in found.values())
    assert all(1e-5 < bound < 10 for bound in bounds(net).values())
    if policy == "noise":
        assert all(0.008 < bound <= LOOSEST for bound in bounds(net).values())


@pytest.mark.parametrize("policy", ["noise", "comet", "fixed"])
def test_a_users_bound_is_never_moved(tmp_path, policy):
    twin = vgg()
    net = twin.rewrite(tmp_path, policy=policy, error_bounds={"relu1": 0.02})
    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
    comet_graph.attach(net, optimizer)
    for seed in range(4):
        class_gradients(net, twin, seed)
        optimizer.step()
    found = bounds(net)
    assert found.pop("relu1") == 0.02
    assert (set(found.values()) == {0.1}) == (policy == "fixed")


def test_probes_become_rare(tmp_path, monkeypatch):
    twin, probed = vgg((3, 4, 4)), []
    net, findings = twin.rewrite(tmp_path), Probe.findings
    monkeypatch.setattr(Probe, "findings", lambda probe: probed.append(manager_of(net).steps) or findings(probe))
    for seed in range(40):
        class_gradients(net, twin, seed, size=2)
    assert probed == [0, 1, 2, 3, 4, 16, 17, 18, 32, 33, 34]


def comet_share(net, twin, optimizer, momentum, scale=1.0, parts=1):
    """The median convolution's gradient error over its mean absolute momentum."""
    comet_graph.attach(net, optimizer)
    for step in range(8):
        net.zero_grad()
        for part in range(parts):
            classify(net, twin, step * parts + part, 16 // parts, scale / parts)
        for p in net.parameters():
            p.grad /= scale
        optimizer.step()
    with comet_graph.exact(net):
        exact = class_gradients(net, twin, 99)
    lossy = class_gradients(net, twin, 99)
    weights = [(name, p) for name, p in net.named_parameters() if p.dim() == 4][1:]
    return float(
        torch.stack([(lossy[name] - exact[name]).std() / momentum(p).abs().mean() for name, p in weights]).median()
    )


@pytest.mark.parametrize("options", [{}, {"scale": 1024.0}, {"parts": 4}])
@pytest.mark.parametrize("key", ["momentum_buffer", "exp_avg"])
def test_comet_policy_aims_at_its_share_of_the_momentum(tmp_path, key, options):
    twin = resnet()
    net = twin.rewrite(tmp_path, policy="comet")
    sgd = key == "momentum_buffer"
    optimizer = torch.optim.SGD(net.parameters(), 1e-3, 0.9) if sgd else torch.optim.Adam(net.parameters(), 1e-4)
    # The rule's constant was fitted on ImageNet layers, so on a toy it holds only to a factor of several.
    assert 0.003 < comet_share(net, twin, optimizer, lambda p: optimizer.state[p][key], **options) < 0.1


def test_comet_policy_keeps_its_own_average_without_momentum(tmp_path):
    twin, found = resnet(), []
    for momentum in (0.0, 0.9):
        net = twin.rewrite(tmp_path, policy="comet")
        optimizer = torch.optim.SGD(net.parameters(), 0.0, momentum)
        comet_graph.attach(net, optimizer)
        for seed in range(8):
            class_gradients(net, twin, seed)
            optimizer.step()
        found.append(bounds(net))
    assert found[0] == pytest.approx(found[1], rel=1e-3)


def test_comet_interval_halves_when_a_bound_jumps_and_then_resets(tmp_path):
    twin = vgg((3, 6, 6))
    net = twin.rewrite(tmp_path, policy="comet", update_interval=8)
    optimizer = torch.optim.SGD(net.parameters(), 0.0, 0.5)
    comet_graph.attach(net, optimizer)
    for step in range(1, 37):
        class_gradients(net, twin, 0, scale=10.0 if step == 16 else 1.0 if step < 16 else 0.1)
        for p in net.parameters() if step == 16 else ():
            optimizer.state[p]["momentum_buffer"] *= 500
        optimizer.step()
    steps = [moment.step for moment in comet_graph.report(net).edges[0].history]
    assert steps[:6] == [1, 2, 4, 8, 16, 20]
    assert manager_of(net).comet.interval == 8


def test_a_forgotten_attach_is_pointed_out(tmp_path):
    twin = vgg()
    with pytest.warns(comet_graph.CometWarning, match=r"comet_graph\.attach\(net, optimizer\)"):
        loss_of(twin.rewrite(tmp_path, policy="comet")(twin.batch())).backward()


@pytest.mark.parametrize("steps", [2, 6])
def test_state_rides_in_the_state_dict_without_keys(tmp_path, steps):
    twin = resnet()
    net, resumed, buffer = twin.rewrite(tmp_path), twin.rewrite(tmp_path), io.BytesIO()
    for seed in range(steps):
        gradients(net, twin.batch(seed))
    torch.save(net.state_dict(), buffer)
    state = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    twin.plain().load_state_dict(state)
    resumed.load_state_dict(state)
    for seed in range(steps, steps + 2):
        assert distance(gradients(resumed, twin.batch(seed)), gradients(net, twin.batch(seed))) == 0
    assert json.dumps(comet_graph.compression_state(resumed)) == json.dumps(comet_graph.compression_state(net))
    with pytest.raises(comet_graph.CometError, match="version 99"):
        comet_graph.restore_compression(net, {"version": 99})

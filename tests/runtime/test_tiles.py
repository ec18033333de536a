"""Regions that are cut inside a sample give what plain PyTorch gives."""

import pytest
import tile_cases
import torch
import torch.nn.functional as F
from tile_cases import WINDOWED, Chain, force_tiles, image

from comet_graph import codec


@pytest.mark.parametrize("move", WINDOWED)
def test_each_windowed_kernel(monkeypatch, move):
    tiled = 0
    for seed in range(40):
        chain = Chain(seed)
        force_tiles(monkeypatch, chain.draw.choice([4, 7, 40]))
        move(chain, tile_cases.activation(chain, image(chain)))
        tiled += chain.check() > 1
    assert tiled >= 20


@pytest.mark.parametrize(("action", "tolerance"), [("keep", 1e-8), ("compress", 2e-3), ("recompute", 1e-8)])
@pytest.mark.parametrize("block", range(4))
def test_random_chains_with_a_live_norm(monkeypatch, block, action, tolerance):
    tiled = 0
    for seed in range(20 * block, 20 * block + 20):
        chain = Chain(seed)
        force_tiles(monkeypatch, chain.draw.choice([4, 7, 12]))
        x, norm_at = image(chain), chain.draw.randrange(5)
        for place in range(4):
            x = tile_cases.norm(chain, x) if place == norm_at else x
            moves = WINDOWED if min(chain.shape(x)[2:]) >= 7 else [tile_cases.residual]
            x = chain.draw.choice([*moves, tile_cases.activation])(chain, x)
        tiled += chain.check(action, tolerance) > 1
    assert tiled >= 10


def test_random_chains_through_the_fused_kernels(monkeypatch):
    """They take only float32, and a norm's input in channels-last."""
    calls, real = [], codec.norm_gradient
    monkeypatch.setattr(codec, "norm_gradient", lambda *arguments: (calls.append(seed), real(*arguments)))
    for seed in range(30):
        chain = Chain(seed)
        force_tiles(monkeypatch, chain.draw.choice([4, 7, 12]))
        x = tile_cases.norm(chain, tile_cases.conv(chain, image(chain)) if seed % 2 else image(chain))
        for _ in range(2):
            moves = WINDOWED if min(chain.shape(x)[2:]) >= 7 else [tile_cases.residual]
            x = chain.draw.choice([*moves, tile_cases.activation])(chain, x)
        chain.check_fused()
    assert len(set(calls)) >= 20


@pytest.mark.parametrize("mask", [None, "bool", "added", "keys"])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(("heads", "keys"), [(4, 19), (2, 19), (1, 23)])
def test_attention_over_tiles_of_queries(monkeypatch, mask, causal, heads, keys):
    force_tiles(monkeypatch, 5)
    chain = Chain(keys + heads)
    angles = [chain.normal(1, 1, 19, 6, shared=True, trained=False) for _ in range(2)]
    x = chain.add("linear", [chain.normal(1, 19, 8), chain.weight(24, 8)], F.linear, transposed=0)
    x = chain.add("reshape", [x], lambda x: x.unflatten(2, (4, 6)), shape=["0", "1", 4, -1])
    x = chain.add("transpose", [x], lambda x: x.transpose(1, 2), perm=[0, 2, 1, 3])
    x = chain.add("rotary", [x, *angles], lambda x, c, s: x * c + torch.cat([-x[..., 3:], x[..., :3]], -1) * s)
    inputs = [x, chain.normal(1, heads, keys, 6), chain.normal(1, heads, keys, 5)]
    seen = torch.rand(1, 1, 1 if mask == "keys" else 19, keys, generator=chain.generator) < 0.7
    seen[..., 0] = True
    if mask:
        inputs.append(chain.given(seen.double().log() if mask == "added" else seen))

    def attend(q, k, v, _=None):
        allowed = (seen if mask else True) & torch.ones(19, keys, dtype=torch.bool).tril(0 if causal else keys)
        k, v = (each.repeat_interleave(4 // heads, 1) for each in (k, v))
        return (q @ k.mT * 0.3).masked_fill(~allowed, -torch.inf).softmax(-1) @ v

    x = chain.add("attention", inputs, attend, scale=0.3, causal=causal, dropout=0.0)
    chain.add("layer_norm", [x, chain.weight(5)], lambda x, w: F.layer_norm(x, [5], w), dims=1, eps=1e-5)
    assert chain.check() == 5


@pytest.mark.parametrize("seed", range(24))
def test_vocabulary_loss_takes_every_argument(monkeypatch, seed):
    force_tiles(monkeypatch, 4)
    chain = Chain(seed)
    draw, transposed = chain.draw, seed % 2
    options = {
        "reduction": ["mean", "sum", "none"][seed % 3],
        "ignore_index": draw.choice([-100, 3]),
        "label_smoothing": draw.choice([0.0, 0.2]),
    }
    labels = torch.randint(11, (2, 27), generator=chain.generator)
    labels[0, 5:20] = options["ignore_index"]
    kind = {"shared": True, "trained": seed % 4 < 2}  # a frozen layer is taken in blocks of classes
    weight, bias = chain.normal(*((6, 11) if transposed else (11, 6)), **kind), chain.normal(11, **kind)
    inputs = [chain.normal(2, 27, 6), weight, draw.choice([bias, None]), chain.given(labels)]
    if draw.random() < 0.5:
        inputs.append(chain.given(torch.rand(11, generator=chain.generator, dtype=torch.float64), shared=True))

    def loss(hidden, weight, bias, labels, class_weights=None):
        logits = F.linear(hidden, weight.t() if transposed else weight, bias)
        return F.cross_entropy(logits.transpose(1, 2), labels, class_weights, **options)

    chain.add("linear_cross_entropy", inputs, loss, transposed=transposed, **options)
    chain.check()

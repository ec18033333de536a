"""Random modules made of the parts on which an error model goes wrong, with data and losses to match.

`python tests/random_modules.py FIRST LAST` tries a range of seeds, and prints those that fail.
"""

import copy
import random
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import comet_graph

WIDTH = 32
MOST_SHARE = 0.15  # the target is 0.03, and a few batches measure no more closely
WARM_STEPS, JUDGED_STEPS, LONG_RUN = 6, 8, 100


class Part(nn.Module):
    """A function on [batch, tokens, WIDTH], with the layers that it may use."""

    def __init__(self, function, sharpness):
        super().__init__()
        self.function, self.sharpness = function, sharpness
        self.a, self.b, self.c = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.conv, self.norm = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False), nn.LayerNorm(WIDTH)
        self.batch_norm, self.group_norm = nn.BatchNorm2d(WIDTH), nn.GroupNorm(4, WIDTH)
        self.frozen_norm = nn.BatchNorm2d(WIDTH).eval()
        self.instance_norm = nn.InstanceNorm2d(WIDTH, affine=True, track_running_stats=True)

    def forward(self, x, padding):
        return self.function(self, x, padding)


def _as_image(function):
    return lambda s, x, _: function(s, x.mT.unflatten(2, (4, -1)).contiguous()).flatten(2).mT


def _decayed_attention(s, x, _):
    decay = F.logsigmoid(s.c(s.norm(x)) + 2).cumsum(1).clamp(min=-30)
    return ((s.a(x) * decay.exp()) @ (s.b(x) * (-decay).exp()).mT).tril() @ x / x.shape[1]


def _masked_scores(s, x, padding):
    return (s.a(x) @ s.b(x).mT * (s.sharpness / 6)).masked_fill(padding[:, None], torch.finfo(x.dtype).min)


def _fused_attention(s, x, padding):
    q, k, v = (layer(s.norm(x)).unflatten(2, (2, -1)).transpose(1, 2) for layer in (s.a, s.b, s.c))
    return x + F.scaled_dot_product_attention(q * s.sharpness, k, v, ~padding[:, None, None]).transpose(1, 2).flatten(2)


def _kernel_attention(s, x, _):
    q, k = F.elu(s.a(x) * s.sharpness) + 1, F.elu(s.b(x)) + 1
    return q @ (k.mT @ x) / (q @ k.sum(1)[..., None] + 1e-6)


def _solved(s, x, _):
    z = s.a(x).tanh()
    return torch.linalg.solve(z.mT @ z + 0.01 * torch.eye(WIDTH, dtype=x.dtype), s.b(x).mT).mT


def _hooked(s, x, _):
    h = s.a(x)
    h.register_hook(lambda grad: 0.5 * grad.view(-1).view(grad.shape))
    return s.b(F.gelu(h))


def _broken(s, x, _):
    h = s.a(x) * s.b(x).sigmoid()
    torch._dynamo.graph_break()
    return s.c(h * h.tanh())


PARTS = {
    "relu": lambda s, x, _: s.b(s.a(x).relu()),
    "gelu": lambda s, x, _: x + s.b(F.gelu(s.a(s.norm(x)) * s.sharpness)),
    "gated": lambda s, x, _: x + s.c(F.silu(s.a(x)) * s.b(x)),
    "norm": lambda s, x, _: s.norm(s.a(x)),
    "norm without a bias before it": lambda s, x, _: s.b(s.norm(F.linear(x, s.a.weight))),
    "dropout": lambda s, x, _: s.b(F.dropout(s.a(x).tanh(), 0.2)),
    "batch norm": _as_image(lambda s, x: s.batch_norm(s.conv(x)).relu()),
    "frozen norm": _as_image(lambda s, x: s.conv(s.frozen_norm(x).relu())),
    "group norm": _as_image(lambda s, x: F.silu(s.group_norm(s.conv(x)))),
    "instance norm": _as_image(lambda s, x: s.conv(s.instance_norm(s.conv(x)).relu())),
    "log of a softmax": lambda s, x, _: s.b(((s.a(x) * s.sharpness).softmax(-1) + 1e-12).log()),
    "log of a gate": lambda s, x, _: s.b((1 + 1e-6 - (s.a(x) * s.sharpness).sigmoid()).log()),
    "log of a product": lambda s, x, _: s.c(((s.a(x) * s.b(x)).square() + 1e-2).log()),
    "quotient": lambda s, x, _: s.a(x) / (F.softplus(s.b(x) * s.sharpness) + 1e-2),
    "unit length": lambda s, x, _: F.normalize(s.a(x) * s.b(x).sigmoid(), dim=-1),
    "written-out norm": lambda s, x, _: (h := s.a(x)) * (h.square().mean(1, keepdim=True) + 1e-6).pow(-0.5),
    "cumulative product": lambda s, x, _: (s.a(x) + 3).sigmoid().cumprod(1) * s.b(x),
    "decayed attention": _decayed_attention,
    "masked softmax": lambda s, x, padding: _masked_scores(s, x, padding).softmax(-1) @ s.c(x),
    "masked sigmoid": lambda s, x, padding: _masked_scores(s, x, padding).sigmoid() @ s.c(x) / 4,
    "fused attention": _fused_attention,
    "kernel attention": _kernel_attention,
    "solve": _solved,
    "checkpoint": lambda s, x, _: checkpoint(lambda h: s.b(F.gelu(s.a(h))), x, use_reentrant=False),
    "hook": _hooked,
    "graph break": _broken,
}
HEADS = {  # the module's last call, and the caller's loss
    "regression": (lambda y: y, lambda y, target: F.mse_loss(y, target)),
    "logits": (lambda y: y, lambda y, target: F.cross_entropy(y.mT, target.argmax(2))),
    "softmax": (lambda y: y.softmax(-1), lambda y, target: F.nll_loss(y.clamp(min=1e-8).log().mT, target.argmax(2))),
    "sigmoid": (torch.sigmoid, lambda y, target: F.binary_cross_entropy(y, (target > 0).to(y.dtype))),
    "tanh": (torch.tanh, lambda y, target: (target * y + (1 + 1e-6 - y.square()).log()).mean()),
    "variance": (F.softplus, lambda y, target: F.gaussian_nll_loss(0 * y, target, y, eps=1e-3)),
    "cosine": (lambda y: y, lambda y, target: F.cosine_similarity(y, target, -1).mean()),
    "product": (lambda y: y * y.roll(1, 2), lambda y, target: (y.square() + 1e-2).log().mul(target).mean()),
}
DATA = {  # a batch, from normal values and whether the bounds have settled
    "steady": lambda x, late: x,
    "sentinel": lambda x, late: x.index_put(tuple(torch.zeros(3, 1).long()), torch.tensor(-9999.0)) if late else x,
    "quieter": lambda x, late: x * (1 if late else 30),
    "louder": lambda x, late: x * (3 if late else 0.1),
    "quiet rows": lambda x, late: x * torch.where(torch.rand(*x.shape[:2], 1) < 0.1 * late, 0.01, 1.0),
    "huge feature": lambda x, late: x * torch.where(torch.arange(WIDTH) == 3, 30.0, 1.0),
    "offset": lambda x, late: x + 3,
}


class Composed(nn.Module):
    def __init__(self, parts, last, sharpness):
        super().__init__()
        self.first, self.head = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.parts, self.last, self.sharpness = nn.ModuleList(parts), last, sharpness

    def forward(self, x, padding):
        x = self.first(x)
        for part in self.parts:
            x = part(x, padding)
        return self.last(self.head(x) * self.sharpness)


class Case:
    def __init__(self, seed):
        draw = random.Random(seed)
        names = draw.choices(list(PARTS), k=draw.randint(1, 3))
        head, data = draw.choice(list(HEADS)), draw.choice(list(DATA))
        self.seed, self.shape = seed, draw.choice([(8, 16, WIDTH), (1, 128, WIDTH), (4, 64, WIDTH)])
        sharpness = [draw.choice([1, 1, 4, 16]) for _ in range(len(names) + 1)]
        torch.manual_seed(seed)
        parts = [Part(PARTS[name], factor) for name, factor in zip(names, sharpness, strict=False)]
        self.module, self.loss, self.data = Composed(parts, HEADS[head][0], sharpness[-1]), HEADS[head][1], DATA[data]
        self.description = f"seed {seed}: {names}, {head} head, {data} data of {self.shape}, sharpness {sharpness}"

    def gradients(self, net, step):
        torch.manual_seed(1000 * self.seed + step)
        x, target = self.data(torch.randn(self.shape), step >= WARM_STEPS), torch.randn(self.shape)
        padding = torch.arange(self.shape[1]) >= torch.randint(self.shape[1] // 2, self.shape[1], (len(x), 1))
        net.zero_grad()
        dtype = net.first.weight.dtype
        self.loss(net(x.to(dtype), padding), target.to(dtype)).backward()
        return {name: w.grad.double() for name, w in net.named_parameters() if w.grad is not None and w.dim() > 1}

    def judged(self, net, steps):
        """By weight, the gradients of the steps after the bounds have settled."""
        found = [self.gradients(net, step) for step in range(WARM_STEPS + steps)][WARM_STEPS:]
        return {name: torch.stack([grads[name] for grads in found]) for name in found[0]}

    def faults(self, steps=JUDGED_STEPS):
        """The weights over the limit, apart from those that rounding alone moves a good way towards it."""
        try:
            exact = self.judged(self.module, steps)
        except RuntimeError:  # a singular matrix, or NaN in a loss
            return {}
        if not all(grads.isfinite().all() for grads in exact.values()):
            return {}
        # No one batch shows a variance, so the first steps on other data are judged by the gradient's size as well.
        is_early = torch.arange(steps) < 2
        units = {name: x.var(0).sum() + is_early * x.square().flatten(1).sum(1) + 1e-60 for name, x in exact.items()}

        def shares(net):
            found = self.judged(net, steps)
            errors = {name: (x - exact[name]).square().flatten(1).sum(1) for name, x in found.items()}
            return {name: float((error / units[name]).mean()) for name, error in errors.items()}

        torch.manual_seed(self.seed)
        found = shares(comet_graph.wrap(copy.deepcopy(self.module)))
        over = {name: share for name, share in found.items() if not share < MOST_SHARE}
        squares = [exact[name].square().flatten(1).sum(1) for name in over]
        if steps < LONG_RUN and squares and all(x.max() > 1e6 * x.min() for x in squares):
            return self.faults(LONG_RUN)  # a few batches miss the rare loud ones that make up such a variance
        rounding = shares(copy.deepcopy(self.module).double()) if over else {}
        return {name: share for name, share in over.items() if rounding[name] < MOST_SHARE / 10}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    seeds = range(*map(int, sys.argv[1:])) if len(sys.argv) == 3 else list(map(int, sys.argv[1:]))
    for case in map(Case, seeds):
        torch._dynamo.reset()
        try:
            faults = {name: float(f"{share:.2g}") for name, share in case.faults().items()}
        except Exception as error:
            faults = repr(error)
        if faults:
            print(case.description, faults, flush=True)
    print(f"tried {len(seeds)} seeds")

"""A module and its wrapped twin, side by side."""

import copy
import gc
import random

import numpy as np
import pytest
import torch
from gradient_error import distance as distance
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import comet_graph
from comet_graph.wrapping.stand_in import session_of


class Around(nn.Module):
    """`function(self, first(x), *rest)`, with a second layer for it to use."""

    def __init__(self, function, width=8, **attributes):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(width, width), nn.Linear(width, width), function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, *rest):
        return self.function(self, self.first(x), *rest)


def convolutions():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 3, 3))


def decoder(**settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | settings, num_attention_heads=2)).train()


def tokens(batch=2, length=12, vocabulary=64):
    ids = torch.randint(3, vocabulary, (batch, length))
    return {"input_ids": ids, "labels": ids.clone()}


def call(net, inputs, seed=1):
    for reseed in (torch.manual_seed, random.seed, np.random.seed):
        reseed(seed)
    if isinstance(inputs, dict):
        return net(**inputs)
    return net(*inputs) if isinstance(inputs, tuple) else net(inputs)


def loss_of(output):
    if isinstance(output, dict) and "loss" in output:
        return output["loss"]
    flowing = [y for y in tree_leaves(output) if torch.is_tensor(y) and y.requires_grad]
    return sum((y * torch.arange(y.numel()).cos().view(y.shape)).sum() for y in flowing)


def gradients(net, inputs):
    net.zero_grad()
    loss_of(call(net, inputs)).backward()
    return {name: weight.grad.clone() for name, weight in net.named_parameters() if weight.grad is not None}


def assert_same_as_plain(module, *calls, change=None, loss=lambda net, output: loss_of(output)):
    """Outputs, gradients, buffers, inputs and the next random number. `change` happens to both after the first call."""
    plain = copy.deepcopy(module)
    net = comet_graph.wrap(module, copy.deepcopy(calls[0]), policy="lossless")
    for index, inputs in enumerate(calls):
        seen = []
        for runner, owner in ((net, module), (plain, plain)):
            if index == 1 and change:
                change(owner)
            owner.zero_grad()
            given = copy.deepcopy(inputs)
            output = call(runner, given)
            loss(runner, output).backward()
            grads = {name: weight.grad for name, weight in owner.named_parameters()}
            seen.append((output, grads, dict(owner.named_buffers()), given, torch.rand(1), random.random()))
        assert_close(*seen, rtol=1e-3, atol=1e-4)
    return net, plain


def memory(net, inputs):
    """Bytes that one step holds for backward, and its peak, by PyTorch's allocator."""
    net.zero_grad(set_to_none=False)
    gc.collect()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        output = call(net, inputs)
        loss = output["loss"] if isinstance(output, dict) else output.sum()
        del output
        with torch.profiler.record_function("backward begins"):
            loss.backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    levels = np.cumsum([event.nbytes() * (event.name() == "[memory]") for event in events])
    return int(levels[[event.name() for event in events].index("backward begins")]), int(levels.max())


def captures(net):
    return len({graph for graph, _ in session_of(net).planner.programs})

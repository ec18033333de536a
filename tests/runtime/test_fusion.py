"""A list whose pointwise lines were joined gives what the separate calls give, and writes nothing else."""

# ruff: noqa: F811  (the `device` fixture)
import random

import pytest
import torch
from cuda_places import device  # noqa: F401
from torch.testing import assert_close

from comet_graph import codec, native
from comet_graph.codec import backends, cpu
from comet_graph.codec.chain import Chain, Link, Program, walk_of
from comet_graph.codec.pointwise import _agrees
from comet_graph.runtime.steps import fusion
from comet_graph.runtime.steps.launches import Launches
from comet_graph.runtime.steps.recorder import Recorder

TYPES = (torch.float32, torch.bfloat16, torch.float16)


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(fusion, "_LEAST_ELEMENTS", 1)


def listed(function, *arguments):
    launches, arguments = Launches(None), [x.detach() for x in arguments]
    for position, x in enumerate(arguments):
        launches.bind(x, f"x{position}")
    recorder = Recorder(launches)
    with recorder.recording():
        results = function(*arguments)
    recorder.finish("step", [f"x{position}" for position in range(len(arguments))], results)
    assert recorder.is_complete and launches.is_sound()
    return launches


def random_arguments(seed, values_seed, place="cpu"):
    """Of mixed types: dense, permuted, cut out of a larger tensor, and one to broadcast."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(values_seed)
    shape = draw.choice([(3, 5, 64), (2, 3, 38), (4, 4, 32)])

    def values(*sizes):
        x = 2 * torch.randn(sizes, generator=generator)
        x.view(-1)[:3] = torch.tensor([torch.inf, torch.nan, 0.0])
        return x.to(place, draw.choice(TYPES[: 1 + seed % 3]))

    turned = values(shape[1], shape[0], shape[2]).transpose(0, 1)
    return [values(*shape), values(*shape), turned, values(*shape[:2], shape[2] + 3)[..., 3:], values(shape[2])]


def random_step(seed, kinds):
    def step(*arguments):
        draw, values = random.Random(seed), list(arguments[:4])
        bits, half = codec.pack_mask(arguments[0]), arguments[0].shape[2] // 2
        for _ in range(12):
            a, b = draw.choice(values[-2:]), draw.choice(values)
            match draw.choice(kinds):
                case "binary":
                    values.append(draw.choice([torch.add, torch.sub, torch.mul])(a, draw.choice([b, arguments[4]])))
                case "in place":
                    draw.choice([a.add_, a.mul_, a.copy_])(b)
                case "halves":
                    start = draw.choice([0, 1, half])
                    low, other = a.narrow(2, 0, half), b.narrow(2, start, half)
                    low.copy_(low * other)
                    a.narrow(2, half, half).add_(other * 0.3)
                case "cast":
                    values.append(a.to(draw.choice(TYPES)))
                case "mask":
                    values.append(codec.apply_mask(bits, a, scale=1 / 0.9))
                case "activation":
                    values += [native.activate(a, "silu"), native.activation_gradient(a.clone(), a, "gelu")]
                case "other":
                    values.append(torch.add(a, b, alpha=2) if draw.random() < 0.5 else a.detach())
        return [values[-1], draw.choice(values)]

    return step


def count_chains_of(seed, kinds, place="cpu"):
    step = random_step(seed, kinds)
    launches = listed(step, *random_arguments(seed, 0, place))
    ours, theirs = (random_arguments(seed, 1, place) for _ in range(2))
    assert_close([launches.run(*ours), ours], [step(*theirs), theirs], rtol=0, atol=0, equal_nan=True)
    return launches.source.count("fused_")


KINDS = ["binary", "binary", "binary", "in place", "halves", "cast", "mask", "other"]


def test_random_steps():
    assert sum(count_chains_of(seed, [*KINDS, "activation"]) for seed in range(150)) > 150


def test_random_steps_through_the_cuda_kernel(device):
    assert sum(count_chains_of(seed, KINDS, device) for seed in (1, 2, 5)) > 3


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh"])
def test_the_cuda_kernels_activations(device, kind):
    x, grad = (4 * torch.randn(1000, device=device) for _ in range(2))
    links = Link(kind, (0,), torch.float32), Link(f"{kind}_gradient", (1, 0), torch.float32)
    chain = Chain(Program((torch.float32,) * 2, links, (2, 3)), walk_of([1000], [[1]] * 4), (0.0, 0.0))
    found, wide = [torch.empty_like(x), torch.empty_like(x)], x.double()
    backends.backend_for(x).run_chain(chain, x, grad, *found)
    assert_close(
        found, [native.activate(wide, kind).float(), native.activation_gradient(grad.double(), wide, kind).float()]
    )


def test_arguments_that_shared_their_memory_once_are_still_two():
    x, other = torch.randn(2, 4, 32)
    launches = listed(lambda a, b: a[:2] * b[:2] + b[:2], x, x)
    assert "fused_mul_add" in launches.source and torch.equal(launches.run(x, other), (x * other + other)[:2])


def test_results_take_the_place_of_inputs_that_end_but_never_of_arguments():
    def step(a, b):
        product = a @ b
        total = product + a
        return total * a, total * b

    arguments = torch.randn(2, 32, 32).unbind()
    launches, before = listed(step, *arguments), [x.clone() for x in arguments]
    assert launches.source.count("empty_strided") == 1
    assert_close([launches.run(*arguments), arguments], [step(*before), before], rtol=0, atol=0)


def test_the_trial_of_a_kernel_notices_one_other_bit():
    def run_chain(chain, *tensors):
        cpu.run_chain(chain, *tensors)
        tensors[-1][7] *= 1 + 2**-23

    links = Link("mask", (0, 2), torch.bfloat16), Link("add", (1, 3), torch.float32)
    program, place = Program((torch.bfloat16, torch.float32, torch.bool), links, (3, 4)), torch.device("cpu")
    assert _agrees(program, place, cpu.run_chain) and not _agrees(program, place, run_chain)

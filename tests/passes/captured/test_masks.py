"""Masks that are spelt out from positions, padding and segments: the same attention, and no square tensor."""

import math

import pytest
import torch
import torch.nn.functional as F
from captured_cases import Planned, assert_same, check, observe
from region_cases import tiny_slices  # noqa: F401

from comet_graph.ir import annotations
from comet_graph.ir.plan import step_of
from comet_graph.runtime.kernels import attention

LENGTH = 19


@pytest.fixture(autouse=True, params=["as on a CPU", "as on a GPU"])
def calls(request, monkeypatch, tiny_slices):  # noqa: F811
    """The number of keys and the mask of each fused call that the kernel makes."""
    seen, attend = [], attention.Attention._attend

    def watched(self, query, key, value, mask, causal):
        seen.append((key.shape[-2], mask))
        return attend(self, query, key, value, mask, causal)

    monkeypatch.setattr(attention.Attention, "_attend", watched)
    monkeypatch.setitem(attention._LEAST_QUERIES, "cpu", 3)
    monkeypatch.setattr(attention, "has_data", lambda x: request.param == "as on a CPU")
    return seen


def inputs(rows=5, length=LENGTH):
    torch.manual_seed(0)
    ids = torch.randint(1, 4, (rows, length)).sort()[0]
    ids[0, :5], ids[1, -4:] = 0, 0  # padding on either side
    return torch.randn(rows, 2, length, 4, requires_grad=True), ids


def attending(make, **options):
    def attend(x, ids):
        assert x.shape[1::2] == (2, 4)  # so that these sizes stay fixed
        places = torch.arange(x.shape[2], device=x.device)
        mask = make(places[:, None], places, ids, x.shape[2])
        return F.scaled_dot_product_attention(x, x[:, :1] * 2, x[:, 1:].tanh(), mask, enable_gqa=True, **options)

    return attend


def causal(q, k, ids, n):
    """As `transformers` has it when there may be several documents in a row."""
    places, rows = k.expand(len(ids), -1), torch.arange(len(ids))[:, None, None, None]
    documents = (torch.diff(places, prepend=places[:, :1] - 1) != 1).cumsum(-1)
    mask = q.new_ones((), dtype=torch.bool) & (places[rows, k] <= places[rows, q])
    return (mask & (documents[rows, q] == documents[rows, k])).expand(len(ids), -1, n, n)


def filled(q, k, ids, n):
    return torch.zeros(n, n).masked_fill_(torch.ones(n, n, dtype=torch.bool).triu_(1), -math.inf)


def padded(q, k, ids, n):
    return (k <= q)[None, None] & ids.bool()[:, None, None]


def packed(q, k, ids, n):
    return ((ids[:, :, None] == ids[:, None, :]) & torch.ones(n, n).tril().bool()).unsqueeze(1)


def window(q, k, ids, n):
    return torch.where((q - k).abs() <= 2, 0.0, -math.inf)


def least_float(q, k, ids, n):
    return (1.0 - padded(q, k, ids, n).float()) * torch.finfo(torch.float32).min


MASKS = [
    causal, filled, padded, packed, window, least_float,
    lambda q, k, ids, n: (k <= q + 1).expand(len(ids), 1, n, n),
    lambda q, k, ids, n: ~((k > q) | (k < q - 3)) | (k < 2) | ((q + k) % 7 == 0),
    lambda q, k, ids, n: torch.logical_and(q // 4 == k // 4, ids[:, None, None]),
    lambda q, k, ids, n: ((q >= 0) & (ids > 0)[:, None, None]).expand(-1, 1, n, n),
    lambda q, k, ids, n: torch.full((n, n), -math.inf).triu(1) - (q - k) * torch.tensor([0.5, 0.1])[:, None, None],
]  # fmt: skip


def has_square(planned, length=LENGTH):
    shapes = [annotations.shape_at(node.outputs[0], 1) or () for node in planned.plans[-1].model.graph]
    return any(shape.count(length) > 1 for shape in shapes)


@pytest.mark.parametrize("make", MASKS)
def test_a_mask_never_exists_whole(make, calls):
    assert not has_square(check(attending(make), *inputs()))
    assert all(mask is None or mask.shape[-2] <= 3 for _, mask in calls)


@pytest.mark.parametrize("make", [padded, packed])
def test_a_tile_of_one_sample_finds_its_place_in_the_mask(make):
    x, ids = inputs()
    assert not has_square(check(attending(make), x[1:2], ids[1:2]))


@pytest.mark.parametrize("make", [causal, filled, packed])
def test_one_plan_serves_every_size(make, calls):
    planned = Planned(attend := attending(make), dynamic=True)
    for given in (inputs(), inputs(6, 11)):
        assert_same(observe(planned, given), observe(attend, given), 1e-4)
    assert len(planned.plans) == 1 and not has_square(planned)
    assert all(mask is None for _, mask in calls) == (make is not packed)


def test_a_causal_mask_of_a_fixed_size_is_known_to_the_plan():
    (node,) = (node for node in check(attending(causal), *inputs()).plans[0].model.graph if node.op_type == "attention")
    assert step_of(node).attributes["causal"] and len(node.inputs) == 3


def test_keys_outside_a_window_are_skipped(calls):
    check(attending(window), *inputs())
    assert max(keys for keys, _ in calls) == 3 + 4


@pytest.mark.parametrize(("make", "rows", "device"), [(padded, 5, "cpu"), (causal, 1, "cpu"), (window, 5, "cuda")])
def test_dropout_draws_what_it_would_with_the_whole_mask(make, rows, device, monkeypatch):
    monkeypatch.setattr(attention, "_LEAST_WITH_SCORES", 4)
    planned = check(attending(make, dropout_p=0.3), *(each[:rows] for each in inputs()), device=device)
    (step,) = (step for region in planned.plans[0].regions for step in region.steps if step.kernel == "attention")
    assert not has_square(planned) and step.prototype.indivisible == (device != "cpu")


@pytest.mark.parametrize("rows", [1, 5])
def test_written_out_attention_makes_its_mask_in_tiles(rows):
    def attend(x, ids):
        places = torch.arange(LENGTH)
        scores = (x @ x.mT).tanh().masked_fill(torch.ones(LENGTH, LENGTH).triu(1) == 1, -math.inf)
        return (scores + least_float(places[:, None], places, ids, LENGTH)).softmax(-1) @ x

    planned = check(attend, *(each[-rows:] for each in inputs()))
    opaque = [unit.nodes[0].outputs[0] for unit in planned.plans[0].units if unit.region is None]
    assert all((annotations.shape_at(y, 1) or ()).count(LENGTH) < 2 for y in opaque)


def test_a_mask_that_comes_from_activations_is_a_term():
    def attend(x, ids):
        near = (x @ x.mT) > 0
        return F.scaled_dot_product_attention(x, x, x, near & (ids > 0)[:, None, None])

    check(attend, *inputs())


def test_a_term_that_changes_after_the_mask_is_made_changes_nothing():
    def make(q, k, ids, n):
        real = ids > 0
        mask = (k <= q) & real[:, None, None]
        real[:, 3] = False
        return mask

    check(attending(make), *inputs())

"""The trial that chooses each edge's coder."""

import pytest
import torch

from comet_graph import codec
from comet_graph.runtime.bounds.best_fit import Trials


@pytest.mark.parametrize("seed", [None, 1])
def test_lorenzo_is_tried_only_without_dither(seed):
    field = torch.linspace(0, 100, 2**14)
    trials = Trials(field.device)
    trials.run("field", field, codec.Grid(0.01, seed=seed), decodes=1)
    sizes = trials.sizes["field"]
    assert set(codec.CODERS) - sizes.keys() == (set() if seed is None else {"lorenzo"})
    assert trials.choose({"field": 0}) == {"field": min(sizes, key=sizes.get)} != {"field": "blocks"}
